"""A packed network for each task, and the policy that chooses among them by the frame."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from fmal_torchrl.core.checks import whole_number
from fmal_torchrl.core.frames import take_rows, unpack_frames
from fmal_torchrl.core.modules import device_of, evaluating, plain_modes, require_keys
from fmal_torchrl.memory.packing import FITTED_STATES, pack_network, shrink_packed, sure_room, unpack_network
from fmal_torchrl.memory.router import Router, Summary, blank_summary, with_task
from fmal_torchrl.memory.storage import TaskName
from fmal_torchrl.objectives.actor import find_logits_key


class RoutedActor(TensorDictModuleBase):
    """For each state, writes what the expert of its likeliest task does."""

    def __init__(self, router: Router, experts: Sequence[TensorDictModuleBase], tasks: Sequence[TaskName]) -> None:
        super().__init__()
        self.router, self.experts, self.tasks = router.to(device_of(experts[0])), nn.ModuleList(experts), list(tasks)
        self.in_keys, self.out_keys = experts[0].in_keys, experts[0].out_keys

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        states = tensordict.select(*self.in_keys).reshape(-1)
        written = self.by_expert(states, lambda expert, rows: expert(rows).select(*self.out_keys, strict=False))
        return tensordict.update(written.reshape(tensordict.shape) if tensordict.ndim else written[0])

    def route(self, states: TensorDictBase) -> torch.Tensor:
        """For each state of a flat batch, its expert's index in :attr:`tasks`."""
        return self.router(_frames(self, states))

    def by_expert(self, states: TensorDictBase, act: Callable[[Any, TensorDictBase], TensorDictBase]) -> TensorDictBase:
        """``act(expert, rows)`` on each expert's rows of a flat batch, joined in the batch's order."""
        chosen = self.route(states)
        parts = [
            act(self.experts[index], take_rows(states, (chosen == index).nonzero()[:, 0]))
            for index in chosen.unique().tolist()
        ]
        return parts[0] if len(parts) == 1 else take_rows(TensorDict.cat(parts), chosen.argsort(stable=True).argsort())


class ExpertMemory:
    """A packed copy of the actor from after each task, and a router that tells the tasks apart by one frame.

    Args:
        budget: the bytes of all experts and the router together. Old experts are cut down as new ones arrive.
    """

    def __init__(self, budget: int) -> None:
        self.budget = whole_number("budget", budget)
        self._packed: dict[TaskName, torch.Tensor] = {}
        self._summary: Summary = {}

    @property
    def tasks(self) -> list[TaskName]:
        return list(self._packed)

    @property
    def nbytes(self) -> int:
        return _bytes(self._packed) + _bytes(self._summary)

    def add_task(self, actor: TensorDictModuleBase, states: TensorDictBase, task: TaskName) -> None:
        """Keep ``actor`` as the expert of ``task``, in place of any earlier one.

        ``states`` are of its own play, with their actions, as :func:`draw_states` gives them. Up to 2,048 are read,
        and none is kept.
        """
        find_logits_key(actor)
        require_keys(states, [*actor.in_keys, "action"], "Pass what draw_states() returns")
        states = states.reshape(-1)[:: math.ceil(states.numel() / FITTED_STATES)]
        tasks = list(dict.fromkeys([*self.tasks, task]))
        frames = _frames(actor, states)
        with plain_modes(device_of(actor)), evaluating(actor):
            summary = with_task(self._summary or blank_summary(frames), tasks.index(task), frames)
            room = (self.budget - _bytes(summary)) // len(tasks)
            packed = {name: shrink_packed(old, room) for name, old in self._packed.items()}
            packed[task] = pack_network(actor, states, room)
            fitting = {name: each for name, each in packed.items() if each is not None}
            if len(fitting) < len(tasks):
                raise ValueError(
                    f"A budget of {self.budget:,} bytes is too small for {len(tasks)} experts. Raise it to "
                    f"{sure_budget(actor, states, len(tasks)):,} or more."
                )
        self._packed, self._summary = fitting, summary

    def policy(self, actor: TensorDictModuleBase) -> RoutedActor:
        """The policy for all tasks, in evaluation mode. ``actor`` lends its layers, and none of its weights."""
        if not self._packed:
            raise ValueError("The memory holds no expert. Call add_task(actor, states, task) first.")
        with plain_modes(device_of(actor)):
            experts = [unpack_network(packed, actor) for packed in self._packed.values()]
            return RoutedActor(Router(self._summary), experts, self.tasks).eval()

    def state_dict(self) -> dict[str, Any]:
        """All but the budget, which may have grown when this is loaded."""
        return {"version": 1, "packed": dict(self._packed), "router": dict(self._summary)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._packed, self._summary = (
            {key: values.cpu() for key, values in state_dict[part].items()} for part in ("packed", "router")
        )


def sure_budget(actor: TensorDictModuleBase, states: TensorDictBase, tasks: int) -> int:
    """Bytes that hold the roughest experts of this many tasks, whatever their weights turn out to be."""
    frames = _frames(actor, states)[:1]
    blank = blank_summary(frames)
    routing = _bytes(with_task(blank, 0, frames)) - _bytes(blank)
    return _bytes(blank) + tasks * (routing + sure_room(actor, states)[0])


def _bytes(tensors: dict[Any, torch.Tensor]) -> int:
    return sum(values.nbytes for values in tensors.values())


def _frames(actor: TensorDictModuleBase, states: TensorDictBase) -> torch.Tensor:
    if not (images := [key for key in actor.in_keys if states[key].ndim == 4]):
        raise ValueError(f"The router reads an image [C, H, W], and the actor's inputs {actor.in_keys} have none.")
    return unpack_frames(states)[images[0]]
