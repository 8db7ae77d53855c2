"""Dividing ``memory.budget`` among the parts of a method."""

from collections.abc import Collection
from typing import Any

import torch
from tensordict import TensorDict

from fmal_torchrl.memory.task_memory import TaskMemory
from fmal_torchrl.methods.base import Method, require_budget
from fmal_torchrl.models.agent import Agent

type Kinds = Collection[type[Method]]


def divide_budget(config: Any, kinds: Kinds, agent: Agent, tasks: int) -> tuple[TaskMemory, int]:
    """The one memory of all parts that replay states, and the bytes that it and each part's own store may fill.

    They get equal shares of what the parts' fixed needs leave.
    """
    settings, stores, actor = config.memory, count_stores(kinds), agent.actor()
    if stores and settings.frame_bytes >= agent.spaces.frame_bytes:
        raise ValueError(f"An exact frame takes only {agent.spaces.frame_bytes} bytes. Set memory.frame_bytes=0.")
    fixed = sum(kind.fixed_bytes(actor, tasks) for kind in kinds)
    share = (settings.budget - fixed) // max(stores, 1)
    rows: dict[str, Any] = {
        "features": any(kind.stores_features for kind in kinds),
        "maps": not settings.frame_bytes or any(kind.stores_states and kind.stores_maps for kind in kinds),
        "frame_bytes": settings.frame_bytes,
    }
    state_bytes = _state_bytes(agent, TaskMemory(1, **rows)) if replays(kinds) else 1
    require_budget(config, tasks, fixed + replays(kinds) * stores * tasks * state_bytes)
    rows |= {"teacher_share": teacher_share(config, kinds), "selection": settings.selection, "seed": config.seed}
    return TaskMemory(total=max(share // state_bytes, 1), **rows), share


def replays(kinds: Kinds) -> bool:
    return any(kind.stores_states for kind in kinds)


def count_stores(kinds: Kinds) -> int:
    return replays(kinds) + sum(kind.has_own_store for kind in kinds)


def teacher_share(config: Any, kinds: Kinds) -> float:
    return config.consolidate.teacher_share if any(kind.stores_teachers for kind in kinds) else 0.0


def blank_state(agent: Agent) -> TensorDict:
    return TensorDict({"pixels": agent.example()[0], "action": torch.zeros(1).long()}, [1])


def _state_bytes(agent: Agent, memory: TaskMemory) -> int:
    memory.add_task(agent.actor(), blank_state(agent), "blank")
    return memory.nbytes
