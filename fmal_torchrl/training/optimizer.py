"""The optimiser of one task."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.models.agent import Agent

_MOMENTUM = 0.9
# Muon's updates are scaled to this root mean square, which is about that of Adam's, so that their rates compare.
_UPDATE_SIZE = 0.2


class AgentOptimizer(torch.optim.Adam):
    """Adam. With ``config.muon_lr``, Muon steps the weights of the CNN and the hidden layer in its place.

    ``torch.optim.Muon`` always computes in bf16, which on a CPU without it takes as long as the rest of an update.
    """

    def __init__(self, agent: Agent, config: PPOConfig, others: Sequence[Tensor] = ()) -> None:
        super().__init__(agent.parameters(), lr=config.lr, eps=1e-5, fused=True)
        if others:
            self.add_param_group({"params": list(others)})
        inner = [weight for layer in (agent.cnn, agent.hidden) for weight in layer.parameters() if weight.ndim > 1]
        self._momenta = {weight: torch.zeros_like(weight) for weight in inner} if config.muon_lr else {}
        self._config, self._muon_lr, self._precision = config, config.muon_lr, agent.cnn.precision

    def anneal(self, steps: int) -> None:
        """Set the rates for the update that follows this many steps of a task."""
        left = 1 - steps / self._config.anneal_steps if self._config.anneal_steps else 1
        self._muon_lr = left * self._config.muon_lr
        for group in self.param_groups:
            group["lr"] = left * self._config.lr

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for weight, momentum in self._momenta.items():
            if weight.grad is not None:
                ahead = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM).flatten(1)
                size = _UPDATE_SIZE * max(ahead.shape) ** 0.5
                weight.sub_(_orthogonalised(ahead, self._precision).reshape(weight.shape), alpha=self._muon_lr * size)
                weight.grad = None  # So Adam passes it over.
        super().step()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"muon": list(self._momenta.values())} if self._momenta else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = copy.deepcopy(state_dict)
        for momentum, saved in zip(self._momenta.values(), state_dict.pop("muon", []), strict=True):
            momentum.copy_(saved)
        groups = state_dict["param_groups"]
        groups += super().state_dict()["param_groups"][len(groups) :]  # Up to format 2, only the agent was trained.
        super().load_state_dict(state_dict)
        for parameter, moments in self.state.items():  # Fused Adam needs them in the weights' layout.
            moments |= {key: torch.empty_like(parameter).copy_(moments[key]) for key in ("exp_avg", "exp_avg_sq")}


def _orthogonalised(matrix: Tensor, precision: torch.dtype) -> Tensor:
    """``matrix`` with its singular values brought near one, by five rounds of Muon's odd polynomial."""
    matrix = (matrix / matrix.norm().clamp(min=1e-7)).to(precision)
    for _ in range(5):
        square = matrix @ matrix.T
        matrix = matrix.addmm(square.addmm(square, square, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix
