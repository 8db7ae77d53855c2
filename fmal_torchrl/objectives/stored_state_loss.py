"""What the losses over stored states share."""

from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import LossModule

from fmal_torchrl.checks import choice, real_number
from fmal_torchrl.objectives.actor import device_of, find_logits_key


class StoredStateLoss(LossModule):
    """A loss, weighted by ``alpha``, that runs an actor on stored states. Subclasses accept a ``logits`` key."""

    alpha: Tensor
    _schedulable_buffers = frozenset({"alpha"})

    def __init__(self, actor_network: TensorDictModuleBase, alpha: float, reduction: str | None) -> None:
        super().__init__()
        self.set_keys(logits=find_logits_key(actor_network))
        self.actor_network = actor_network
        self.register_coeff_buffer("alpha", real_number("alpha", alpha), device=device_of(actor_network))
        self.reduction = reduction or "mean"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "alpha" and not isinstance(value, Tensor):
            value = real_number(name, value)
        elif name == "reduction":
            value = choice(name, value, ("mean", "sum", "none"))
        super().__setattr__(name, value)

    @property
    def functional(self) -> bool:
        return False
