"""The quadratic penalty that EWC, L2, SI and MAS share, as TorchRL loss modules."""

from collections.abc import Iterable
from typing import Protocol

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from fmal_torchrl.core.modules import flat
from fmal_torchrl.objectives.weighted_loss import WeightedLoss

DEFAULT_EWC_ALPHA = 10.0


class Anchors(Protocol):
    """What the loss needs of a :class:`WeightMemory`."""

    def anchors(self, weights: Tensor, *, exclude: str | int | None) -> Iterable[tuple[Tensor, Tensor]]: ...


class WeightPenaltyLoss(WeightedLoss):
    """``loss_NAME = alpha * sum Omega (theta - theta_old)^2`` over a memory's anchors. It reads no batch.

    Args:
        actor_network: the actor in training.
        memory: the :class:`WeightMemory` with each ``Omega`` and ``theta_old``. It is not part of ``state_dict()``.
        alpha: the weight of the loss. Schedule it by assigning to ``loss.alpha``.
        name: tells its entry from that of another penalty.

    Attributes:
        current_task: the task in training. Set it so that a revisited task is not held to its own weights.
    """

    in_keys = []  # type: ignore[var-annotated]  # noqa: RUF012
    _factor = 1.0

    def __init__(
        self, actor_network: TensorDictModuleBase, memory: Anchors, *, alpha: float, name: str = "penalty"
    ) -> None:
        super().__init__(actor_network, alpha)
        self.memory, self._key = memory, f"loss_{name}"
        self.current_task: str | int | None = None

    @property
    def out_keys(self) -> list[str]:
        return [self._key]

    def forward(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        return TensorDict({self._key: self.at(flat(self.actor_network.parameters()))})

    def at(self, weights: Tensor) -> Tensor:
        """The loss of an actor with these flat weights."""
        penalty = weights.new_zeros(())
        for importance, anchor in self.memory.anchors(weights, exclude=self.current_task):
            penalty = penalty + (importance * (weights - anchor).square()).sum()
        return self._factor * self.alpha * penalty


class EWCLoss(WeightPenaltyLoss):
    """``loss_ewc``: half that penalty, on a :class:`FisherMemory` (Kirkpatrick et al., 2017).

    The default ``alpha`` suits a memory without ``decay``.
    """

    _factor = 0.5

    def __init__(
        self, actor_network: TensorDictModuleBase, memory: Anchors, *, alpha: float = DEFAULT_EWC_ALPHA
    ) -> None:
        super().__init__(actor_network, memory, alpha=alpha, name="ewc")
