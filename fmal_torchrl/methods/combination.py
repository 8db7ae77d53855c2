"""The parts of a method working as one."""

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.objectives import LossModule

from fmal_torchrl.core.modules import weight_bytes
from fmal_torchrl.core.options import flatten
from fmal_torchrl.core.user_code import identity
from fmal_torchrl.memory.compression import LEAST_FOR_AVIF
from fmal_torchrl.methods.attributes import Attributes
from fmal_torchrl.methods.base import MakeEnv, Method, Run
from fmal_torchrl.methods.budget import count_stores, divide_budget, holds_policy, replays
from fmal_torchrl.methods.names import FINISHING, find_parts, is_built_in, name_of
from fmal_torchrl.methods.own_options import deciding_settings, declared
from fmal_torchrl.methods.parameters import new_parameters
from fmal_torchrl.methods.redefined import DEFINITIONS, carry_over, marks, renamed, trained_on
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.objectives.composed import ComposedLoss


def overrides(kinds: Iterable[type[Method]], hook: str) -> bool:
    return any(getattr(kind, hook) is not getattr(Method, hook) for kind in kinds)


class Combination:
    """Has the steps of a :class:`Method`, and runs each part's in turn."""

    def __init__(self, config: Any, agent: Agent, tasks: int) -> None:
        self._config, self._agent, self._actor, self._kinds = config, agent, agent.actor(), find_parts(config.method)
        kinds, values = self._kinds.values(), flatten(config)
        self.stores_states, self.stores = replays(kinds), count_stores(kinds)
        self.concludes, self.recalls = overrides(kinds, "conclude"), overrides(kinds, "recall")
        self.starts_fresh = any(kind.starts_fresh for kind in kinds)
        self._definitions = {name: mark for name, mark in DEFINITIONS.items() if name in self._kinds}
        self._always_had_avif = True  # Up to release 0.6.0, compressed frames could only be WebP.
        self.memory, share, held = divide_budget(config, kinds, agent, tasks)
        self.parts: dict[str, Method] = {}
        for name, own in declared(self._kinds).items():
            options, view = {option: values[key] for option, (key, _) in own.items()}, copy.copy(config)
            view.custom = config.custom | options
            room = held if self._kinds[name].holds_policy else share
            self.parts[name] = self._kinds[name](Run(view, agent, self._actor, tasks, self.memory, room, options))
        self._made_at_first = self._objects(copies=True)

    def network_for(self, task: str, trained: Sequence[str]) -> int:
        return min((part.network_for(task, trained) for part in self.parts.values()), default=len(trained))

    def recall(self, count: int) -> Agent | None:
        return next(filter(None, (part.recall(count) for part in self.parts.values())), None)

    def evaluated(self) -> Agent:
        named = (part.evaluated() for part in self.parts.values())
        return next((agent for agent in named if agent is not self._agent), self._agent)

    def begin_task(self, task: str) -> None:
        for part in self.parts.values():
            part.begin_task(task)

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        for part in self.parts.values():
            rl_loss = part.loss(rl_loss, task)
            if overrides([type(part)], "minibatch_terms"):
                rl_loss = WithMinibatchTerms(rl_loss, part.minibatch_terms)
        return rl_loss

    def trained_parameters(self, loss: LossModule) -> list[nn.Parameter]:
        """Those of the parts and of ``loss`` that are not the agent's."""
        found = [each for part in self.parts.values() for each in part.trained_parameters()]
        found += new_parameters({"loss": loss}, self._agent)
        agents = set(self._agent.parameters())
        return [each for each in dict.fromkeys(found) if each.requires_grad and each not in agents]

    def before_step(self) -> None:
        for part in self.parts.values():
            part.before_step()

    def after_step(self) -> None:
        for part in self.parts.values():
            part.after_step()

    def observe(self, rollout: TensorDictBase) -> None:
        for part in self.parts.values():
            part.observe(rollout)
        self._definitions = trained_on(self._definitions, self.parts)

    def conclude(self, actor: TensorDictModuleBase, task: str, make_env: MakeEnv) -> TensorDictModuleBase:
        for name, part in self.parts.items():
            actor = _checked(part.conclude(actor, task, make_env), f"{name}.conclude")
        concluding = [name for name, kind in self._kinds.items() if overrides([kind], "conclude")]
        self._definitions = trained_on(self._definitions, concluding)
        return actor

    def remember(self, task: str, make_env: MakeEnv) -> None:
        if self.stores_states:
            episodes = self._config.memory.episodes
            with closing(make_env(episodes)) as env:
                self.memory.record(self._actor, env, task, episodes=episodes)
        for part in self.parts.values():
            part.remember(task, make_env)

    def deliver(self, actor: TensorDictModuleBase) -> TensorDictModuleBase:
        for name, part in self.parts.items():
            actor = _checked(part.deliver(actor), f"{name}.deliver")
        return actor

    def take_logged(self) -> dict[str, float]:
        """The mean of each value that was logged since the last call. A name that two parts use gets the part's."""
        logs = {name: part.run.logged for name, part in self.parts.items()}
        means = {}
        for name, log in logs.items():
            for key, values in log.items():
                shared = sum(key in other for other in logs.values()) > 1
                means[f"{name.rpartition(':')[2]}/{key}" if shared else key] = torch.stack(values).mean().item()
        for log in logs.values():
            log.clear()
        return means

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values()) + self.memory.nbytes

    def state_dict(self) -> dict[str, Any]:
        for name, attribute in self._objects(copies=False) - self._made_at_first:
            warnings.warn(
                f"This run cannot resume or be extended unless {name}.__init__ creates the object in self.{attribute}.",
                stacklevel=1,
            )
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        history = {"definitions": dict(self._definitions), "avif": self._always_had_avif}
        return {"memory": self.memory.state_dict(), "parts": parts, **history}

    def load_state_dict(self, state_dict: Mapping[str, Any], steps: int = 0) -> None:
        # In a run with more tasks than the saved one, the fixed needs may leave fewer states.
        self.memory.load_state_dict(state_dict["memory"] | {"total": self.memory.total})
        for name, state in state_dict["parts"].items():
            self.parts[identity(name)].load_state_dict(renamed(name, state))
        self._definitions = dict.fromkeys(self._definitions, "1") | state_dict.get("definitions", {})
        self._always_had_avif = state_dict.get("avif", False)
        if "definitions" not in state_dict:
            carry_over(self.parts, self.memory, steps)

    def describe(self, sequence: Sequence[str], *, adapted: bool = True, altered: bool = False) -> dict[str, Any]:
        """The name, deciding settings and bytes of this method, or of the one that its training alone amounts to.

        ``altered`` says that remembering the last task changed the network.
        """
        kinds = {name: kind for name, kind in self._kinds.items() if adapted or name not in FINISHING}
        name, has_states, classes = name_of(kinds), replays(kinds.values()), kinds.values()
        # On their own, the other parts might have had a larger store, or have delivered a changed policy.
        changes_policy = altered or overrides(classes, "conclude") or overrides(classes, "deliver")
        beside_policy = bool(count_stores(classes)) and holds_policy(self._kinds.values())
        less_room = count_stores(classes) not in (0, self.stores) or beside_policy
        if not adapted and (changes_policy or less_room):
            name = f"{name_of(self.parts)} unadapted"
        settings = deciding_settings(self._config, kinds, self._kinds) | marks(name, self._definitions)
        if beside_policy:
            settings["consolidate.held_share"] = self._config.consolidate.held_share
        keeps_frames = "memory.frame_bytes" in settings or not is_built_in(name)
        if keeps_frames and self._config.memory.frame_bytes >= LEAST_FOR_AVIF:
            settings["memory.avif"] = self._always_had_avif or "partly"
        other_networks = 0 if self.recalls else len({self.network_for(task, sequence) for task in set(sequence)}) - 1
        kept = sum(self.parts[part].nbytes for part in kinds) + self.memory.nbytes * has_states
        kept += other_networks * weight_bytes(self._actor)
        return {
            "method": name,
            "settings": settings,
            "memory_bytes": kept,
            "told_task": overrides(classes, "network_for"),
        }

    def _objects(self, *, copies: bool) -> Counter[tuple[str, str]]:
        counts = {name: Attributes(part.run).objects(vars(part), copies=copies) for name, part in self.parts.items()}
        return Counter({(name, attribute): count for name, own in counts.items() for attribute, count in own.items()})


class WithMinibatchTerms(ComposedLoss):
    def __init__(self, rl_loss: LossModule, terms: Callable[[TensorDictBase], Mapping[str, Tensor]]) -> None:
        super().__init__(rl_loss)
        self._terms = terms

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        # An actor that is called on the batch overwrites its actions.
        return self._with_added(self.rl_loss(tensordict), self._terms(tensordict.copy()))


def _checked(policy: object, hook: str) -> TensorDictModuleBase:
    if not isinstance(policy, TensorDictModuleBase):
        raise ValueError(f"{hook} must return an actor, not {type(policy).__name__}.")
    return policy
