"""Elastic weight consolidation (Kirkpatrick et al., 2017) as a TorchRL loss module."""

from collections.abc import Iterable
from typing import Protocol

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from fmal_torchrl.objectives.weighted_loss import WeightedLoss

DEFAULT_ALPHA = 10.0


class Anchors(Protocol):
    """What the loss needs of a :class:`FisherMemory`."""

    def anchors(self, weights: Tensor, *, exclude: str | int | None) -> Iterable[tuple[Tensor, Tensor]]: ...


class EWCLoss(WeightedLoss):
    """``loss_ewc = alpha / 2 * sum F (theta - theta_old)^2`` over a memory's tasks. It reads no batch.

    Args:
        actor_network: the actor in training.
        memory: the :class:`FisherMemory` with each ``F`` and ``theta_old``. It is not part of ``state_dict()``.
        alpha: the weight of the loss. Schedule it by assigning to ``loss.alpha``.

    Attributes:
        current_task: the task in training. Set it so that a revisited task is not held to its own weights.
    """

    in_keys = []  # type: ignore[var-annotated]  # noqa: RUF012
    out_keys = ["loss_ewc"]  # noqa: RUF012

    def __init__(self, actor_network: TensorDictModuleBase, memory: Anchors, *, alpha: float = DEFAULT_ALPHA) -> None:
        super().__init__(actor_network, alpha)
        self.memory = memory
        self.current_task: str | int | None = None

    def forward(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        weights = torch.cat([parameter.flatten() for parameter in self.actor_network.parameters()])
        penalty = weights.new_zeros(())
        for fisher, anchor in self.memory.anchors(weights, exclude=self.current_task):
            penalty = penalty + (fisher * (weights - anchor).square()).sum()
        return TensorDict(loss_ewc=self.alpha * penalty / 2)
