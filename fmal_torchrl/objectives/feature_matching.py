"""The paper's feature-matching ablation as a TorchRL loss module."""

from dataclasses import dataclass

from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, dispatch
from torch import nn

from fmal_torchrl.checks import real_number
from fmal_torchrl.objectives.actor import actor_feature_maps, device_of, require_keys
from fmal_torchrl.objectives.attention import attention_distance
from fmal_torchrl.objectives.features import layer_name
from fmal_torchrl.objectives.stored_state_loss import StoredStateLoss

DEFAULT_ALPHA = 0.001


class FeatureMatchingLoss(StoredStateLoss):
    """Eq. 6 on the CNN's output itself, in place of the attention map. It binds only the CNN.

    Returns ``loss_fm``, already weighted by ``alpha``, and the unweighted mean ``fm_distance``. It reads rows
    of a ``TaskMemory(features=True)``, and takes the arguments of :class:`FeatureAttentionLoss`.
    """

    @dataclass
    class _AcceptedKeys:
        """``features`` names a stored entry; ``logits`` names the actor's output."""

        features: NestedKey = "features"
        logits: NestedKey = "logits"

    default_keys = _AcceptedKeys
    tensor_keys: _AcceptedKeys
    out_keys = ["loss_fm", "fm_distance"]  # noqa: RUF012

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
        return [*self.actor_network.in_keys, self.tensor_keys.features]

    @dispatch
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        keys = self.tensor_keys
        require_keys(tensordict, [keys.features], "Record with TaskMemory(features=True)")
        tensordict = tensordict.to(device_of(self.actor_network))
        stored = tensordict.reshape(-1)
        maps, _ = actor_feature_maps(self.actor_network, stored, keys.logits, self.layer)
        distance = attention_distance(maps[-1], stored[keys.features].detach(), self.p)
        return TensorDict(
            loss_fm=self.alpha * self._reduce_loss(distance.reshape(tensordict.shape), tensordict),
            fm_distance=distance.detach().mean(),
        )
