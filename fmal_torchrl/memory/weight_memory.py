"""What the weight penalties keep of a task."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from fmal_torchrl.core.checks import real_number
from fmal_torchrl.core.modules import device_of, flat, plain_modes
from fmal_torchrl.memory.importance import diagonal_fisher
from fmal_torchrl.memory.storage import TaskName


class WeightMemory:
    """An actor's old weights, with the importance of each.

    Args:
        decay: only the newest weights are kept, and each new importance is added to this times the sum so far.
            With None, each task has weights and importances of its own.
    """

    def __init__(self, decay: float | None = 1.0) -> None:
        self.decay = None if decay is None else real_number("decay", decay, 0, 1)
        self._tasks: dict[TaskName | None, tuple[Tensor, Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return sum(importance.nbytes + anchor.nbytes for importance, anchor in self._tasks.values())

    def keep(self, actor: TensorDictModuleBase, importance: Tensor | float, task: TaskName | None = None) -> None:
        """Keep the actor's weights, with a flat vector of importances or one number for all."""
        if self.decay is None and task is None:
            raise ValueError("A memory without decay keeps each task apart, so name the task.")
        with plain_modes(device_of(actor)):
            anchor = flat(actor.parameters()).detach()
            importance = torch.as_tensor(importance, device=anchor.device).detach()
            if importance.shape not in ((), anchor.shape):
                raise ValueError(f"The actor has {len(anchor)} weights, and importance {list(importance.shape)}.")
            if self.decay is not None:
                task, importance = None, importance + sum(self.decay * old for old, _ in self.anchors(anchor))
            self._tasks[task] = (importance.clamp(min=0), anchor)  # A negative one would push a weight away for ever.

    def anchors(self, weights: Tensor, *, exclude: TaskName | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Each importance and its weights, on the device of ``weights``. A sum cannot leave out a task."""
        for task, (importance, anchor) in self._tasks.items():
            if anchor.shape != weights.shape:
                raise ValueError(f"The memory is of an actor with {len(anchor)} weights, not {len(weights)}.")
            self._tasks[task] = pair = (importance.to(weights.device), anchor.to(weights.device))
            if task is None or task != exclude:
                yield pair

    def state_dict(self) -> dict[str, Any]:
        return {"decay": self.decay, "tasks": dict(self._tasks)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.decay, self._tasks = state_dict["decay"], dict(state_dict["tasks"])


class FisherMemory(WeightMemory):
    """The actor's weights after each task, with their diagonal Fisher.

    Args:
        decay: if given, online EWC (Schwarz et al., 2018). Only the newest weights are kept. Each new Fisher is
            scaled to a norm of one, so that all tasks count alike, and added to ``decay`` times the sum so far.
    """

    def __init__(self, decay: float | None = None) -> None:
        super().__init__(decay)

    def add_task(self, actor: TensorDictModuleBase, states: TensorDictBase, task: TaskName) -> None:
        """Keep the actor's weights, and their Fisher on states with actions that the actor sampled."""
        fisher = diagonal_fisher(actor, states)
        self.keep(actor, fisher if self.decay is None else _of_unit_norm(fisher), task)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"version": 2}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if "version" not in state_dict and None in self._tasks:  # Version 1 summed unscaled Fishers.
            self._tasks[None] = (_of_unit_norm(self._tasks[None][0]), self._tasks[None][1])


def _of_unit_norm(fisher: Tensor) -> Tensor:
    norm = fisher.cpu().double().norm().item()  # The squares of a sure policy's Fisher vanish in float32.
    return fisher / norm if norm else fisher
