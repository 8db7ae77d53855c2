"""What the losses with one schedulable weight share."""

from typing import Any

from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import LossModule

from fmal_torchrl.core.checks import real_number
from fmal_torchrl.core.modules import device_of


class WeightedLoss(LossModule):
    """A loss of an actor, weighted by ``alpha``."""

    alpha: Tensor
    functional = False
    _schedulable_buffers = frozenset({"alpha"})

    def __init__(self, actor_network: TensorDictModuleBase, alpha: float) -> None:
        super().__init__()
        self.actor_network = actor_network
        self.register_coeff_buffer("alpha", real_number("alpha", alpha), device=device_of(actor_network))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "alpha" and not isinstance(value, Tensor):
            value = real_number(name, value)
        super().__setattr__(name, value)
