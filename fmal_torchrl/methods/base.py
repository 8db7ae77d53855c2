"""What the training loop asks of a method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torchrl.envs import EnvBase
from torchrl.objectives import LossModule

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.memory.task_memory import TaskMemory
from fmal_torchrl.models.networks import Agent
from fmal_torchrl.modules import device_of

# Takes a number of episodes, and makes the task's environment with a fitting number of games side by side.
MakeEnv = Callable[[int], EnvBase]


@dataclass(frozen=True)
class Run:
    """What a method gets to work with."""

    config: RunConfig
    agent: Agent
    actor: TensorDictModuleBase
    tasks: int  # The number of distinct tasks.
    memory: TaskMemory  # Recorded after each task if some method sets `stores_states`.
    budget: int  # The bytes that a method with `has_own_store` may fill.


class Method:
    """Plain PPO. A subclass overrides the steps in which it does more.

    Every attribute that a subclass sets goes into checkpoints, and its tensors count towards ``memory_bytes``.
    Attributes may be tensors, numbers, text, and lists, tuples and dicts of those. An object with
    ``state_dict()`` and ``load_state_dict()`` may be one too, if ``__init__`` creates it.

    Attributes:
        options: the method's own ``custom.*`` options, with their defaults.
        reads: the options and sections of the config that decide its results, for telling variants apart.
        stores_states: it reads ``run.memory``.
        stores_features: the rows of ``run.memory`` need ``features``.
        stores_maps: they need ``attention_map``. Rows with exact frames have it anyway, for the analyses.
        stores_teachers: ``run.memory`` gives up ``consolidate.teacher_share`` of its bytes to teachers.
        has_own_store: it keeps something else that grows to fill ``run.budget``.
        plain_first_task: it learns the first task as PPO does, and so can start from another method's.
    """

    options: ClassVar[Mapping[str, float | int | bool | str]] = {}
    reads: ClassVar[tuple[str, ...]] = ()
    stores_states: ClassVar[bool] = False
    stores_features: ClassVar[bool] = False
    stores_maps: ClassVar[bool] = True
    stores_teachers: ClassVar[bool] = False
    has_own_store: ClassVar[bool] = False
    plain_first_task: ClassVar[bool] = False

    def __init__(self, run: Run) -> None:
        self.run = run

    @staticmethod
    def fixed_bytes(actor: TensorDictModuleBase, tasks: int) -> int:
        """What it will keep whatever the budget. This is taken from the budget first."""
        return 0

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        """The loss to train ``task`` with. What it adds to ``rl_loss`` must not depend on the minibatch."""
        return rl_loss

    def observe(self, rollout: TensorDictBase) -> None:
        """Sees each rollout ``[N, T]`` after its update. Copy what you keep: the next rollout overwrites it."""

    def remember(self, task: str, make_env: MakeEnv) -> None:
        """Keep something of a finished task."""

    def conclude(self, actor: TensorDictModuleBase, task: str, make_env: MakeEnv) -> TensorDictModuleBase:
        """As :meth:`deliver`, but earlier: the last task can still be played, and is not yet remembered."""
        return actor

    def deliver(self, actor: TensorDictModuleBase) -> TensorDictModuleBase:
        """The policy that the run ends with: ``actor`` itself, or a changed copy."""
        return actor

    def network_for(self, task: str, trained: Sequence[str]) -> int:
        """Which network plays and learns ``task``: the one from after this many of the ``trained`` tasks."""
        return len(trained)

    @property
    def nbytes(self) -> int:
        """The bytes that it keeps besides ``run.memory``."""
        return sum(
            value.nbytes if hasattr(value, "nbytes") else _tensor_bytes(_state_of(value))
            for value in self._kept().values()
        )

    def state_dict(self) -> dict[str, Any]:
        return {name: (_has_state(value), _state_of(value)) for name, value in self._kept().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for name, (is_object, state) in state_dict.items():
            if not is_object:
                setattr(self, name, tree_map_only(Tensor, lambda values: values.to(device_of(self.run.agent)), state))
            elif _has_state(owner := getattr(self, name, None)):
                owner.load_state_dict(state)  # type: ignore[union-attr]
            else:
                raise ValueError(f"To resume, {type(self).__name__}.__init__ must create the object self.{name}.")

    def _kept(self) -> dict[str, Any]:
        shared = (self.run, *vars(self.run).values())
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, int) or not any(value is other for other in shared)
        }


def _has_state(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _state_of(value: Any) -> Any:
    return value.state_dict() if _has_state(value) else value


def _tensor_bytes(state: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(state) if isinstance(leaf, Tensor))
