"""How much each of an actor's weights matters to a task, as one flat vector. Frozen parameters get zero."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from fmal_torchrl.core.checks import real_number
from fmal_torchrl.core.modules import copy_of, device_of, flat, flat_gradient, plain_modes, require_keys
from fmal_torchrl.objectives.actor import actor_logits, find_logits_key
from fmal_torchrl.objectives.attention import action_indices, at_least_float32
from fmal_torchrl.objectives.weight_penalty import WeightPenaltyLoss


def diagonal_fisher(actor: TensorDictModuleBase, states: TensorDictBase) -> Tensor:
    """EWC's: the mean over states of the squared gradient of ``log pi(action | state)``.

    For the true Fisher, each ``action`` must have been sampled from this actor.
    """
    require_keys(states, [*actor.in_keys, "action"], "Pass states with the actions that the actor sampled")

    def log_prob(logits: Tensor, state: TensorDictBase) -> Tensor:
        return logits.log_softmax(1)[0, action_indices(state["action"].to(logits.device), logits)]

    return _mean_over_states(actor, states, log_prob, Tensor.square)


def output_sensitivity(actor: TensorDictModuleBase, states: TensorDictBase) -> Tensor:
    """MAS's: the mean over states of the absolute gradient of the logits' squared norm (Aljundi et al., 2018)."""

    def squared_norm(logits: Tensor, state: TensorDictBase) -> Tensor:
        return logits.masked_fill(logits.isneginf(), 0).square().sum()

    return _mean_over_states(actor, states, squared_norm, Tensor.abs)


def _mean_over_states(
    actor: TensorDictModuleBase,
    states: TensorDictBase,
    quantity: Callable[[Tensor, TensorDictBase], Tensor],
    size: Callable[[Tensor], Tensor],
) -> Tensor:
    """Each state has its own gradient, since within a batch they would cancel."""
    with plain_modes(device_of(actor)), torch.enable_grad():
        logits_key, states, actor = find_logits_key(actor), states.reshape(-1).clone(), copy_of(actor)
        totals = {parameter: at_least_float32(torch.zeros_like(parameter)) for parameter in actor.parameters()}
        trained = [parameter for parameter in totals if parameter.requires_grad]
        for state in states.split(1):
            value = quantity(at_least_float32(actor_logits(actor, state, logits_key)), state)
            gradients = torch.autograd.grad(value, trained, materialize_grads=True)
            for parameter, gradient in zip(trained, gradients, strict=True):
                totals[parameter] += size(at_least_float32(gradient))
        return flat(totals.values()) / len(states)


class PathIntegral:
    """SI's: each weight's part in lowering the task's loss, per squared distance travelled (Zenke et al., 2017).

    Call :meth:`restart` before each task, :meth:`before_step` after each ``backward()`` and before any clipping,
    and :meth:`after_step` after the optimiser's step.

    Args:
        actor: the actor in training.
        damping: is added to each squared distance.
    """

    def __init__(self, actor: TensorDictModuleBase, damping: float = 0.1) -> None:
        self._parameters, self.damping = list(actor.parameters()), real_number("damping", damping, 1e-12)
        self.restart()

    @property
    def nbytes(self) -> int:
        return self._start.nbytes + self._gain.nbytes

    def restart(self) -> None:
        self._start = self._weights()
        self._gain = torch.zeros_like(self._start)
        self._step: tuple[Tensor, Tensor] | None = None

    def before_step(self, penalty: WeightPenaltyLoss | None) -> None:
        """``penalty`` is the one that was part of the loss. Its gradient is not the task's, and is left out."""
        weights, gradient = self._weights(), flat_gradient(self._parameters)
        with torch.enable_grad():
            if penalty is not None and (value := penalty.at(weights.requires_grad_())).requires_grad:
                gradient -= torch.autograd.grad(value, weights)[0]
        self._step = weights.detach(), gradient

    def after_step(self) -> None:
        if self._step is None:
            raise ValueError("Call before_step() before each step of the optimiser, and after_step() once after it.")
        (before, gradient), self._step = self._step, None
        self._gain.addcmul_(gradient, before - self._weights())

    def importance(self) -> Tensor:
        return self._gain / ((self._weights() - self._start).square() + self.damping)

    def state_dict(self) -> dict[str, Any]:
        return {"start": self._start, "gain": self._gain}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._start, self._gain = (state_dict[key].to(self._gain, copy=True) for key in ("start", "gain"))

    def _weights(self) -> Tensor:
        return flat(self._parameters).detach()
