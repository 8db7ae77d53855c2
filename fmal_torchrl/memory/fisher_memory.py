"""What elastic weight consolidation keeps of a task."""

from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from fmal_torchrl.core.checks import real_number
from fmal_torchrl.core.modules import copy_of, device_of, plain_modes, require_keys
from fmal_torchrl.memory.storage import TaskName
from fmal_torchrl.objectives.actor import actor_logits, find_logits_key
from fmal_torchrl.objectives.attention import action_indices, at_least_float32


def diagonal_fisher(actor: TensorDictModuleBase, states: TensorDictBase) -> Tensor:
    """The mean over states of the squared gradient of ``log pi(action | state)``, as one flat vector.

    Each state has its own gradient: squaring a batch's would let them cancel. For the true Fisher, each
    ``action`` must have been sampled from this actor. Frozen parameters get zero.
    """
    require_keys(states, [*actor.in_keys, "action"], "Pass states with the actions that the actor sampled")
    logits_key, states, actor = find_logits_key(actor), states.reshape(-1).clone(), copy_of(actor)
    totals = {parameter: at_least_float32(torch.zeros_like(parameter)) for parameter in actor.parameters()}
    trained = [parameter for parameter in totals if parameter.requires_grad]
    for state in states.split(1):
        with torch.enable_grad():
            logits = at_least_float32(actor_logits(actor, state, logits_key))
            log_prob = logits.log_softmax(1)[0, action_indices(state["action"].to(logits.device), logits)]
        gradients = torch.autograd.grad(log_prob, trained, materialize_grads=True)
        for parameter, gradient in zip(trained, gradients, strict=True):
            totals[parameter].addcmul_(gradient, gradient)
    return torch.cat([total.flatten() for total in totals.values()]) / len(states)


class FisherMemory:
    """The actor's weights after each task, with their diagonal Fisher.

    Args:
        decay: if given, online EWC (Schwarz et al., 2018). Only the newest weights are kept, and each new
            Fisher is added to ``decay`` times the sum so far.
    """

    def __init__(self, decay: float | None = None) -> None:
        self.decay = None if decay is None else real_number("decay", decay, 0, 1)
        self._tasks: dict[TaskName | None, tuple[Tensor, Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return sum(fisher.nbytes + anchor.nbytes for fisher, anchor in self._tasks.values())

    def add_task(self, actor: TensorDictModuleBase, states: TensorDictBase, task: TaskName) -> None:
        """Keep the actor's weights, and their Fisher on states with actions that the actor sampled."""
        with plain_modes(device_of(actor)):
            fisher = diagonal_fisher(actor, states)
            anchor = torch.cat([parameter.detach().flatten() for parameter in actor.parameters()])
            if self.decay is None:
                self._tasks[task] = (fisher, anchor)
            else:
                self._tasks[None] = (fisher + sum(self.decay * old for old, _ in self.anchors(anchor)), anchor)

    def anchors(self, weights: Tensor, *, exclude: TaskName | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Each Fisher and its weights, on the device of ``weights``. An online sum cannot leave out a task."""
        for task, (fisher, anchor) in self._tasks.items():
            if anchor.shape != weights.shape:
                raise ValueError(f"The memory is of an actor with {len(anchor)} weights, not {len(weights)}.")
            self._tasks[task] = pair = (fisher.to(weights.device), anchor.to(weights.device))
            if task is None or task != exclude:
                yield pair

    def state_dict(self) -> dict[str, Any]:
        return {"decay": self.decay, "tasks": dict(self._tasks)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.decay, self._tasks = state_dict["decay"], dict(state_dict["tasks"])
