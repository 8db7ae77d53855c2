"""The optimiser of one task."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.fitting.muon import MuonAndAdam
from fmal_torchrl.models.agent import Agent


class AgentOptimizer(MuonAndAdam):
    """Adam. With ``config.muon_lr``, Muon steps the weights of the CNN and the hidden layer in its place."""

    def __init__(self, agent: Agent, config: PPOConfig, others: Sequence[Tensor] = ()) -> None:
        inner = [weight for layer in (agent.cnn, agent.hidden) for weight in layer.parameters() if weight.ndim > 1]
        rates = {"lr": config.lr, "muon_lr": config.muon_lr, "eps": 1e-5}
        super().__init__(agent.parameters(), inner if config.muon_lr else (), precision=agent.cnn.precision, **rates)
        if others:
            self.add_param_group({"params": list(others)})
        self._anneal_steps = config.anneal_steps

    def anneal(self, steps: int) -> None:
        """Set the rates for the update that follows this many steps of a task."""
        self.scale_rates(1 - steps / self._anneal_steps if self._anneal_steps else 1)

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
