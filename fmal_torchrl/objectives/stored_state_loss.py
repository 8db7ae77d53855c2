"""What the losses over stored states share."""

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import LossModule

from fmal_torchrl.checks import choice
from fmal_torchrl.objectives.actor import find_logits_key


class StoredStateLoss(LossModule):
    """A loss that runs an actor on stored states. Subclasses accept a ``logits`` key."""

    def __init__(self, actor_network: TensorDictModuleBase, reduction: str | None) -> None:
        super().__init__()
        self.set_keys(logits=find_logits_key(actor_network))
        self.actor_network = actor_network
        self.reduction = choice("reduction", reduction or "mean", ("mean", "sum", "none"))

    @property
    def functional(self) -> bool:
        return False

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError
