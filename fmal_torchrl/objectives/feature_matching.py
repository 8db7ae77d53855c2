"""The paper's feature-matching ablation as a TorchRL loss module."""

from dataclasses import dataclass

from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from fmal_torchrl.objectives.actor import actor_feature_maps
from fmal_torchrl.objectives.map_loss import MapLoss

DEFAULT_ALPHA = 0.01


class FeatureMatchingLoss(MapLoss):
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
    default_alpha = DEFAULT_ALPHA
    _memory = "TaskMemory(features=True)"

    @property
    def in_keys(self) -> list[NestedKey]:
        return [*self.actor_network.in_keys, self.tensor_keys.features]

    def _maps(self, rows: TensorDictBase) -> tuple[Tensor, Tensor]:
        maps, _ = actor_feature_maps(self.actor_network, rows, self.tensor_keys.logits, self.layer)
        return maps[-1], rows[self.tensor_keys.features]
