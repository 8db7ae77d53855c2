"""What the losses built on Eq. 6 share."""

from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import Tensor, nn

from fmal_torchrl.core.checks import real_number
from fmal_torchrl.core.frames import to_device
from fmal_torchrl.core.modules import device_of, require_keys
from fmal_torchrl.objectives.attention import attention_distance
from fmal_torchrl.objectives.features import layer_name
from fmal_torchrl.objectives.stored_state_loss import StoredStateLoss


class MapLoss(StoredStateLoss):
    """The distance between a current and a stored map. ``out_keys`` name the loss and the unweighted distance."""

    default_alpha: float
    _memory = "TaskMemory"

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        *,
        layer: nn.Module | str | None = None,
        alpha: float | None = None,
        p: float = 1,
        reduction: str | None = "mean",
    ) -> None:
        super().__init__(actor_network, self.default_alpha if alpha is None else alpha, reduction)
        self.layer = layer_name(actor_network, layer)
        self.p = real_number("p", p, low=1)

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        require_keys(tensordict, self.in_keys, f"Pass a sample of a {self._memory} recorded with this actor")
        tensordict = to_device(tensordict, device_of(self.actor_network))
        current, stored = self._maps(tensordict.reshape(-1))
        distance = attention_distance(current, stored.detach(), self.p)
        loss = self.alpha * self._reduce_loss(distance.reshape(tensordict.shape), tensordict)
        return TensorDict(dict(zip(self.out_keys_source, (loss, distance.detach().mean()), strict=True)))

    def _maps(self, rows: TensorDictBase) -> tuple[Tensor, Tensor]:
        """The current and the stored map of each row."""
        raise NotImplementedError
