"""The parts of a method working as one, within one byte budget."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import LossModule

from fmal_torchrl.config.schema import RunConfig, flatten
from fmal_torchrl.memory.task_memory import TaskMemory
from fmal_torchrl.methods.base import MakeEnv, Method, Run
from fmal_torchrl.methods.names import FINISHING, find_parts, name_of
from fmal_torchrl.models.networks import Agent

_RECORDING = {"memory.budget", "memory.episodes", "memory.frame_bytes", "memory.selection"}


class Combination:
    """Has the steps of a :class:`Method`, and runs each part's in turn.

    Parts that replay states share one memory. It and any part's own store get equal shares of what
    the parts' fixed needs leave of ``memory.budget``.
    """

    def __init__(self, config: RunConfig, agent: Agent, tasks: int) -> None:
        classes, actor = find_parts(config.method), agent.actor()
        kinds = classes.values()
        self.stores_states, self.stores = any(kind.stores_states for kind in kinds), _count_stores(kinds)
        fixed = sum(kind.fixed_bytes(actor, tasks) for kind in kinds)
        share = (config.memory.budget - fixed) // max(self.stores, 1)
        rows: dict[str, Any] = {
            "features": any(kind.stores_features for kind in kinds),
            "maps": not config.memory.frame_bytes or any(kind.stores_states and kind.stores_maps for kind in kinds),
            "frame_bytes": config.memory.frame_bytes,
        }
        state_bytes = _state_bytes(actor, TaskMemory(1, **rows))
        least = fixed + self.stores_states * self.stores * tasks * state_bytes
        if config.memory.budget < least:
            raise ValueError(
                f"On {tasks} tasks, method={config.method} needs a memory.budget of at least {least:,} bytes, "
                f"not {config.memory.budget:,}."
            )
        total = max(share // state_bytes, 1)
        rows["teacher_share"] = teacher_share(config, kinds)
        self.memory = TaskMemory(total=total, selection=config.memory.selection, seed=config.seed, **rows)
        self._run = Run(config, agent, actor, tasks, self.memory, share)
        self.parts = {name: kind(self._run) for name, kind in classes.items()}

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        for part in self.parts.values():
            rl_loss = part.loss(rl_loss, task)
        return rl_loss

    def observe(self, rollout: TensorDictBase) -> None:
        for part in self.parts.values():
            part.observe(rollout)

    def remember(self, task: str, make_env: MakeEnv) -> None:
        if self.stores_states:
            episodes = self._run.config.memory.episodes
            with closing(make_env(episodes)) as env:
                self.memory.record(self._run.actor, env, task, episodes=episodes)
        for part in self.parts.values():
            part.remember(task, make_env)

    def conclude(self, actor: TensorDictModuleBase, task: str, make_env: MakeEnv) -> TensorDictModuleBase:
        for part in self.parts.values():
            actor = part.conclude(actor, task, make_env)
        return actor

    def deliver(self, actor: TensorDictModuleBase) -> TensorDictModuleBase:
        for part in self.parts.values():
            actor = part.deliver(actor)
        return actor

    def network_for(self, task: str, trained: Sequence[str]) -> int:
        return min((part.network_for(task, trained) for part in self.parts.values()), default=len(trained))

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        return {"memory": self.memory.state_dict(), "parts": parts}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # In a run with more tasks than the saved one, the fixed needs may leave fewer states.
        self.memory.load_state_dict(state_dict["memory"] | {"total": self.memory.total})
        for name, part in self.parts.items():
            part.load_state_dict(state_dict["parts"][name])

    def describe(self, *, adapted: bool = True) -> dict[str, Any]:
        """The name, deciding settings and bytes of this method, or of the one that its training alone amounts to."""
        parts = {name: part for name, part in self.parts.items() if adapted or name not in FINISHING}
        kinds = [type(part) for part in parts.values()]
        name, replays = name_of(parts), any(kind.stores_states for kind in kinds)
        # On their own, the other parts might have had a larger store, or have delivered a changed policy.
        changes_policy = concludes(kinds) or any(kind.deliver is not Method.deliver for kind in kinds)
        less_room = _count_stores(kinds) not in (0, self.stores) or (replays and self.memory.teacher_share)
        if not adapted and (changes_policy or less_room):
            name = f"{name_of(self.parts)} unadapted"
        settings = deciding_settings(self._run.config, kinds)
        if replays and self.memory.teacher_share:
            settings["consolidate.teacher_share"] = self.memory.teacher_share
        return {
            "method": name,
            "settings": settings,
            "memory_bytes": sum(part.nbytes for part in parts.values()) + self.memory.nbytes * replays,
        }


def deciding_settings(config: RunConfig, kinds: Iterable[type[Method]]) -> dict[str, Any]:
    """The options outside the protocol that the results of these parts depend on."""
    read = {"fresh_outputs"}
    for kind in kinds:
        read |= {*kind.reads, *(f"custom.{name}" for name in kind.options)}
        read |= _RECORDING if kind.stores_states else set()
        read |= {"memory.budget"} if kind.has_own_store else set()
    return {key: value for key, value in flatten(config).items() if {key, key.partition(".")[0]} & read}


def teacher_share(config: RunConfig, kinds: Iterable[type[Method]]) -> float:
    return config.consolidate.teacher_share if any(kind.stores_teachers for kind in kinds) else 0.0


def concludes(kinds: Iterable[type[Method]]) -> bool:
    """Whether the delivered policy depends on the memory as it was before the last task joined it."""
    return any(kind.conclude is not Method.conclude for kind in kinds)


def _count_stores(kinds: Iterable[type[Method]]) -> int:
    kinds = list(kinds)
    return any(kind.stores_states for kind in kinds) + sum(kind.has_own_store for kind in kinds)


def _state_bytes(actor: TensorDictModuleBase, memory: TaskMemory) -> int:
    blank = {"pixels": torch.zeros(1, 3, 64, 64, dtype=torch.uint8), "action": torch.zeros(1, dtype=torch.long)}
    memory.add_task(actor, TensorDict(blank, [1]), "blank")
    return memory.nbytes
