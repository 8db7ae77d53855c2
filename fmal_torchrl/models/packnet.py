"""Dividing one network's weights among tasks."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fmal_torchrl.core.checks import whole_number
from fmal_torchrl.core.modules import copy_of

MOST_TASKS = 255
_FREE = 0
_NORMS = nn.LayerNorm | nn.RMSNorm  # The others have only vectors.


class PackNet[Network: nn.Module]:
    """PackNet (Mallya and Lazebnik, 2018). Tasks are numbered from zero, in the order of their training.

    For each task: train, :meth:`prune`, train a little more, and :meth:`freeze`. Put every step of the optimiser
    between :meth:`before_step` and :meth:`after_step`. Biases and norms learn only in the first task,
    and weights that are frozen from the start are never pruned.

    Args:
        network: the actor, or any module that holds it.
        heads: its output layers. They always learn, and each task keeps a copy of them, and of all buffers.
    """

    def __init__(self, network: Network, heads: Iterable[nn.Module] = ()) -> None:
        self._network, of_heads = network, {parameter for head in heads for parameter in head.parameters()}
        if not of_heads <= set(network.parameters()):
            raise ValueError("The heads must be layers of the network.")
        self._shared = {name: each for name, each in network.named_parameters() if each not in of_heads}
        of_norms = {each for part in network.modules() if isinstance(part, _NORMS) for each in part.parameters()}
        self._owners = {
            name: torch.zeros_like(each, dtype=torch.uint8)
            for name, each in self._shared.items()
            if each.ndim > 1 and each.requires_grad and each not in of_norms
        }
        self._own: list[dict[str, Tensor]] = []
        self._pruned = False
        self._held: list[tuple[Tensor, Tensor, Tensor]] = []

    def __len__(self) -> int:
        """The number of frozen tasks."""
        return len(self._own)

    @property
    def nbytes(self) -> int:
        return self.bytes_after(len(self))

    def bytes_after(self, tasks: int) -> int:
        """A byte for each weight's owner, and each task's heads and buffers."""
        owners, own = (sum(values.nbytes for values in each.values()) for each in (self._owners, self._per_task()))
        return owners + tasks * own

    @torch.no_grad()
    def before_step(self) -> None:
        """Call it after ``backward()`` and before any clipping."""
        self._held = [(parameter, fixed, parameter.clone()) for parameter, fixed in self._fixed()]
        for parameter, fixed, _ in self._held:
            if parameter.grad is not None:
                parameter.grad.masked_fill_(fixed, 0)

    @torch.no_grad()
    def after_step(self) -> None:
        """Undoes what momentum, weight decay or Muon did to weights without a gradient."""
        while self._held:
            parameter, fixed, before = self._held.pop()
            parameter.copy_(before.where(fixed, parameter))

    @torch.no_grad()
    def prune(self, tasks_left: int) -> None:
        """In each layer, give this task the largest ``1 / (tasks_left + 1)`` of the free weights, and zero the rest."""
        tasks_left = whole_number("tasks_left", tasks_left, low=0)
        if self._pruned or len(self) == MOST_TASKS:
            raise ValueError(f"Prune once between calls of freeze(), and for at most {MOST_TASKS} tasks.")
        for name, owners in self._owners.items():
            weights, free = self._shared[name], owners == _FREE
            kept = weights[free].abs().topk(-(-int(free.sum()) // (tasks_left + 1))).indices
            owners[free] = owners[free].index_fill(0, kept, len(self) + 1)
            weights.masked_fill_(owners == _FREE, 0)
        self._pruned = True

    def freeze(self) -> None:
        """End the task. The next trains the weights that were pruned."""
        if not self._pruned:
            raise ValueError("Call prune(tasks_left) before freeze().")
        self._own.append({name: values.clone() for name, values in self._per_task().items()})
        self._pruned = False

    @torch.no_grad()
    def network_of(self, task: int) -> Network:
        """A copy of the network, in evaluation mode, that computes what it did when that task was frozen."""
        task, view = whole_number("task", task, 0, len(self) - 1), copy_of(self._network)
        view.load_state_dict(self._own[task], strict=False)
        for name, owners in self._owners.items():
            view.get_parameter(name).masked_fill_((owners == _FREE) | (owners > task + 1), 0)
        return view

    def state_dict(self) -> dict[str, Any]:
        return {"owners": dict(self._owners), "own": list(self._own), "pruned": self._pruned}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name, owners in self._owners.items():
            owners.copy_(state_dict["owners"][name])
        self._own, self._pruned = list(state_dict["own"]), state_dict["pruned"]

    def _fixed(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each parameter that may not wholly change now, and where it may not."""
        for name, parameter in self._shared.items() if len(self) or self._pruned else ():
            if name in self._owners:
                yield parameter, self._owners[name] != (len(self) + 1 if self._pruned else _FREE)
            elif len(self):
                yield parameter, torch.ones_like(parameter, dtype=torch.bool)

    def _per_task(self) -> dict[str, Tensor]:
        shared = set(self._shared.values())
        state = self._network.state_dict(keep_vars=True)
        return {name: each.detach() for name, each in state.items() if isinstance(each, Tensor) and each not in shared}
