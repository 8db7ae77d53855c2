"""Dividing ``memory.budget`` among the parts of a method."""

from collections.abc import Collection
from typing import Any

import torch
from tensordict import TensorDict

from fmal_torchrl.core.modules import bytes_of
from fmal_torchrl.memory.packing import sure_room
from fmal_torchrl.memory.task_memory import TaskMemory
from fmal_torchrl.methods.base import Method, require_budget
from fmal_torchrl.models.agent import Agent

type Kinds = Collection[type[Method]]


def divide_budget(config: Any, kinds: Kinds, agent: Agent, tasks: int) -> tuple[TaskMemory, int, int]:
    """The one memory of all parts that replay states, the bytes of each part's own store, and of a held policy.

    The memory and the stores get equal shares of what the parts' fixed needs and the policy leave.
    """
    settings, stores, actor = config.memory, count_stores(kinds), agent.actor()
    if stores and settings.frame_bytes >= agent.spaces.frame_bytes:
        raise ValueError(f"An exact frame takes only {agent.spaces.frame_bytes} bytes. Set memory.frame_bytes=0.")
    fixed = sum(kind.fixed_bytes(actor, tasks) for kind in kinds)
    held = _held_room(agent, config.consolidate.held_share * (settings.budget - fixed)) if holds_policy(kinds) else 0
    fixed += held
    share = (settings.budget - fixed) // max(stores, 1)
    rows: dict[str, Any] = {
        "features": any(kind.stores_features for kind in kinds),
        "maps": not settings.frame_bytes or any(kind.stores_states and kind.stores_maps for kind in kinds),
        "frame_bytes": settings.frame_bytes,
    }
    state_bytes = _state_bytes(agent, TaskMemory(1, **rows)) if replays(kinds) else 1
    require_budget(config, tasks, fixed + replays(kinds) * stores * tasks * state_bytes)
    rows |= {"selection": settings.selection, "seed": config.seed}
    return TaskMemory(total=max(share // state_bytes, 1), **rows), share, held


def replays(kinds: Kinds) -> bool:
    return any(kind.stores_states for kind in kinds)


def count_stores(kinds: Kinds) -> int:
    return replays(kinds) + sum(kind.has_own_store for kind in kinds)


def holds_policy(kinds: Kinds) -> bool:
    return any(kind.holds_policy for kind in kinds)


def _held_room(agent: Agent, share: float) -> int:
    """The bytes of a held policy: the actor's own if its share has them, and else what a packed one can use."""
    if share >= (exact := bytes_of(actor := agent.actor())):
        return exact
    least, most = sure_room(actor, blank_state(agent))
    return min(max(int(share), least), most, exact)


def blank_state(agent: Agent) -> TensorDict:
    return TensorDict({"pixels": agent.example()[0], "action": torch.zeros(1).long()}, [1])


def _state_bytes(agent: Agent, memory: TaskMemory) -> int:
    memory.add_task(agent.actor(), blank_state(agent), "blank")
    return memory.nbytes
