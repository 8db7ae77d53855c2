"""The FAM loss as a TorchRL loss module."""

from dataclasses import dataclass

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import nn

from fmal_torchrl.checks import real_number
from fmal_torchrl.objectives.actor import actor_attention, device_of, require_keys
from fmal_torchrl.objectives.attention import attention_distance
from fmal_torchrl.objectives.features import layer_name
from fmal_torchrl.objectives.stored_state_loss import StoredStateLoss

DEFAULT_ALPHA = 0.003


class FeatureAttentionLoss(StoredStateLoss):
    """Holds an actor to the attention maps stored with a batch of old states (Eq. 6).

    Returns ``loss_fam``, already weighted by ``alpha``, and the unweighted mean ``fam_distance``.

    Args:
        actor_network: an actor with a CNN and discrete actions.
        layer: the module, or its name, whose output the maps are taken on. By default, the last
            feature map before the dense layers.
        alpha: the weight of the loss. Schedule it by assigning to ``loss.alpha``.
        p: the norm of Eq. 6.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``.
    """

    @dataclass
    class _AcceptedKeys:
        """``action`` and ``attention_map`` name stored entries; ``logits`` names the actor's output."""

        action: NestedKey = "action"
        attention_map: NestedKey = "attention_map"
        logits: NestedKey = "logits"

    default_keys = _AcceptedKeys
    tensor_keys: _AcceptedKeys
    out_keys = ["loss_fam", "fam_distance"]  # noqa: RUF012

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        *,
        layer: nn.Module | str | None = None,
        alpha: float = DEFAULT_ALPHA,
        p: float = 1,
        reduction: str | None = "mean",
    ) -> None:
        super().__init__(actor_network, alpha, reduction)
        self.layer = layer_name(actor_network, layer)
        self.p = real_number("p", p, low=1)

    @property
    def in_keys(self) -> list[NestedKey]:
        return [*self.actor_network.in_keys, self.tensor_keys.action, self.tensor_keys.attention_map]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        require_keys(tensordict, self.in_keys)
        tensordict = tensordict.to(device_of(self.actor_network))
        stored = tensordict.reshape(-1)
        current, _ = actor_attention(self.actor_network, stored, stored[keys.action], keys.logits, self.layer)
        distance = attention_distance(current, stored[keys.attention_map].detach(), self.p)
        return TensorDict(
            loss_fam=self.alpha * self._reduce_loss(distance.reshape(tensordict.shape), tensordict),
            fam_distance=distance.detach().mean(),
        )
