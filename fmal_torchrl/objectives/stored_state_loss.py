"""What the losses over stored states share."""

from typing import Any

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.core.checks import choice
from fmal_torchrl.objectives.actor import find_logits_key
from fmal_torchrl.objectives.weighted_loss import WeightedLoss


class StoredStateLoss(WeightedLoss):
    """A loss that runs an actor on stored states. Subclasses accept a ``logits`` key."""

    def __init__(self, actor_network: TensorDictModuleBase, alpha: float, reduction: str | None) -> None:
        logits_key = find_logits_key(actor_network)
        super().__init__(actor_network, alpha)
        self.set_keys(logits=logits_key)
        self.reduction = reduction or "mean"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "reduction":
            value = choice(name, value, ("mean", "sum", "none"))
        super().__setattr__(name, value)
