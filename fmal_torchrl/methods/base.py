"""What the training loop asks of a method."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase
from torchrl.objectives import LossModule

from fmal_torchrl.memory.recording import draw_states
from fmal_torchrl.memory.task_memory import TaskMemory
from fmal_torchrl.methods.attributes import Attributes
from fmal_torchrl.methods.parameters import new_parameters
from fmal_torchrl.models.agent import Agent

# Takes a number of episodes, and makes the task's environment with a fitting number of games side by side.
MakeEnv = Callable[[int], EnvBase]


@dataclass(frozen=True)
class Run:
    """What a method gets to work with."""

    config: Any  # Every option of the run, as in `config.ppo.gamma`.
    agent: Agent
    actor: TensorDictModuleBase
    tasks: int  # The number of distinct tasks.
    memory: TaskMemory  # Recorded after each task if some method sets `stores_states`.
    budget: int  # The bytes that a method with `has_own_store` or `holds_policy` may fill.
    options: Mapping[str, Any]  # The values of this method's own options.
    scratch: SimpleNamespace = field(default_factory=SimpleNamespace)  # Neither saved nor counted.
    logged: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))

    def log(self, name: str, value: float | Tensor) -> None:
        """MLflow gets the mean of the values since the last update, as ``train/method/NAME``."""
        self.logged[name].append(torch.as_tensor(value).detach().float().mean())

    @property
    def trainings(self) -> int:
        """The length of the sequence, with each return to a task."""
        return self.config.cycles * len(self.config.tasks)

    def rollouts_in(self, share: float) -> int:
        """The rollouts in this share of a task, and at least one."""
        return max(1, round(share * self.config.rollouts_per_task))

    def play(self, make_env: MakeEnv, count: int, actor: TensorDictModuleBase | None = None) -> TensorDictBase:
        """States with their actions, drawn evenly from ``memory.episodes`` episodes of ``actor``, or of the run's."""
        with closing(make_env(self.config.memory.episodes)) as env:
            return draw_states(self.actor if actor is None else actor, env, count, self.config.memory.episodes)

    def require_budget(self, needed: int) -> None:
        require_budget(self.config, self.tasks, needed)


def require_budget(config: Any, tasks: int, needed: int) -> None:
    if config.memory.budget < needed:
        raise ValueError(
            f"On {tasks} tasks, method={config.method} needs a memory.budget of at least {needed:,} bytes, "
            f"not {config.memory.budget:,}."
        )


def last_training(task: str, trained: Sequence[str]) -> int:
    """How many of the ``trained`` tasks had been learned when ``task`` last was; 0 if it is not among them."""
    return max((count for count, name in enumerate(trained, 1) if name == task), default=0)


class Method:
    """Plain PPO. A subclass overrides the steps in which it does more; they are listed in the order of a run.

    Every attribute that a subclass sets goes into checkpoints, and its tensors count towards ``memory_bytes``.
    Attributes may be tensors, arrays, numbers, text, parts of the agent or copies of it, and containers of those.
    Any other object needs ``state_dict()`` and ``load_state_dict()``, and ``__init__`` must create it.

    Attributes:
        options: the method's own options, each a default or an ``option(default, meaning, low=, high=)``.
        reads: the other options and sections that decide its results, for telling variants apart.
        stores_states: it reads ``run.memory``.
        stores_features: the rows of ``run.memory`` need ``features``.
        stores_maps: they need ``attention_map``. Rows with exact frames have it anyway, for the analyses.
        holds_policy: it keeps a policy, in a ``run.budget`` that ``consolidate.held_share`` decides.
        has_own_store: it keeps something else that grows to fill ``run.budget``.
        plain_first_task: it learns the first task as PPO does, and so can start from another method's.
        starts_fresh: it begins each task with new layers, so the run redraws none for it.
    """

    options: ClassVar[Mapping[str, Any]] = {}
    reads: ClassVar[tuple[str, ...]] = ()
    stores_states: ClassVar[bool] = False
    stores_features: ClassVar[bool] = False
    stores_maps: ClassVar[bool] = True
    holds_policy: ClassVar[bool] = False
    has_own_store: ClassVar[bool] = False
    plain_first_task: ClassVar[bool] = False
    starts_fresh: ClassVar[bool] = False

    def __init__(self, run: Run) -> None:
        self.run = run

    @staticmethod
    def defaults(others: Collection[str]) -> Mapping[str, Any]:
        """Its own defaults for built-in methods' options, when it is combined with the parts of these names."""
        return {}

    @classmethod
    def fixed_bytes(cls, actor: TensorDictModuleBase, tasks: int) -> int:
        """What it will keep whatever the budget. This is taken from the budget first."""
        return 0

    def network_for(self, task: str, trained: Sequence[str]) -> int:
        """Which network plays and learns ``task``: the one from after this many of the ``trained`` tasks.

        A method that overrides this is told the task, and reports say so.
        """
        return len(trained)

    def recall(self, count: int) -> Agent | None:
        """The network from after ``count`` tasks, rebuilt from what the method keeps; None leaves it to the run.

        With this, the networks that :meth:`network_for` names only play: the newest always learns.
        """
        return None

    def evaluated(self) -> Agent:
        """The network that is evaluated, stored and handed on for delivery, if PPO trains another."""
        return self.run.agent

    def begin_task(self, task: str) -> None:
        """Runs once before a task's first rollout, after any redrawing of the output layers."""

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        """The loss to train ``task`` with. This runs after :meth:`begin_task`, and again after a resume."""
        return rl_loss

    def trained_parameters(self) -> Iterable[nn.Parameter]:
        """Those that the optimiser steps beside the agent's: by default, of attributes that are parameters or modules.

        A copy of the agent's layers is taken for a frozen teacher, unless an override names its parameters.
        """
        return new_parameters(vars(self), self.run.agent)

    def minibatch_terms(self, minibatch: TensorDictBase) -> Mapping[str, Tensor]:
        """Weighted scalars named ``loss_*``, and any diagnostics, from the whole minibatch of an optimiser step."""
        return {}

    def before_step(self) -> None:
        """May change each ``grad``. Clipping and the optimiser's step follow."""

    def after_step(self) -> None:
        """Runs after each optimiser step."""

    def observe(self, rollout: TensorDictBase) -> None:
        """Sees each rollout ``[N, T]`` after its update. Copy what you keep: the next rollout overwrites it."""

    def conclude(self, actor: TensorDictModuleBase, task: str, make_env: MakeEnv) -> TensorDictModuleBase:
        """As :meth:`deliver`, but earlier: the finished task can still be played, and is not yet remembered."""
        return actor

    def remember(self, task: str, make_env: MakeEnv) -> None:
        """Keep something of a finished task. What this does to ``run.agent`` stays."""

    def deliver(self, actor: TensorDictModuleBase) -> TensorDictModuleBase:
        """The policy for all tasks so far, after each task. ``actor`` is a copy, so training goes on unchanged."""
        return actor

    @property
    def nbytes(self) -> int:
        """The bytes that it keeps besides ``run.memory``."""
        return Attributes(self.run).nbytes(vars(self))

    def state_dict(self) -> dict[str, Any]:
        attributes = Attributes(self.run)
        return {name: {"saved": attributes.saved(value)} for name, value in vars(self).items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        attributes = Attributes(self.run)
        for name, stored in state_dict.items():
            present = getattr(self, name, None)
            state = stored["saved"] if isinstance(stored, dict) else attributes.migrated(stored, present)
            setattr(self, name, attributes.restored(state, present, f"{type(self).__name__}.{name}"))
