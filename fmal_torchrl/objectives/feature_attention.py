"""The FAM loss as a TorchRL loss module."""

from dataclasses import dataclass

from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from fmal_torchrl.objectives.actor import actor_attention
from fmal_torchrl.objectives.map_loss import MapLoss

DEFAULT_ALPHA = 0.003


class FeatureAttentionLoss(MapLoss):
    """Holds an actor to the attention maps stored with a batch of old states (Eq. 6).

    Returns ``loss_fam``, already weighted by ``alpha``, and the unweighted mean ``fam_distance``.

    Args:
        actor_network: an actor with a CNN and discrete actions.
        layer: the module, or its name, whose output the maps are taken on. By default, the last
            feature map before the dense layers.
        alpha: the weight of the loss, 0.003 by default. Schedule it by assigning to ``loss.alpha``.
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
    default_alpha = DEFAULT_ALPHA

    @property
    def in_keys(self) -> list[NestedKey]:
        return [*self.actor_network.in_keys, self.tensor_keys.action, self.tensor_keys.attention_map]

    def _maps(self, rows: TensorDictBase) -> tuple[Tensor, Tensor]:
        keys = self.tensor_keys
        current, _ = actor_attention(self.actor_network, rows, rows[keys.action], keys.logits, self.layer)
        return current, rows[keys.attention_map]
