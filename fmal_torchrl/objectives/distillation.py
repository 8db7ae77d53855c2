"""Behavioural cloning of stored policies."""

from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from fmal_torchrl.objectives.logit_matching import LogitMatchingLoss

DEFAULT_ALPHA = 0.1


def policy_divergence(logits: Tensor, stored_logits: Tensor) -> Tensor:
    """``KL(stored || current)`` over the last dimension, from raw logits."""
    stored = stored_logits.log_softmax(-1)
    # A masked action has no probability, so it adds nothing.
    return (stored.exp() * (stored - logits.log_softmax(-1)).masked_fill(stored.isneginf(), 0)).sum(-1)


class DistillationLoss(LogitMatchingLoss):
    """As :class:`LogitMatchingLoss`, with ``KL(stored || current)`` as the error. Returns ``loss_distill``."""

    out_keys = ["loss_distill"]  # noqa: RUF012

    def __init__(
        self, actor_network: TensorDictModuleBase, *, alpha: float = DEFAULT_ALPHA, reduction: str | None = "mean"
    ) -> None:
        super().__init__(actor_network, alpha=alpha, reduction=reduction)

    def _error(self, logits: Tensor, stored_logits: Tensor) -> Tensor:
        return policy_divergence(logits, stored_logits)
