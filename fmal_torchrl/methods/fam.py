"""The paper's loss: old states keep their attention maps."""

from fmal_torchrl.core.options import option
from fmal_torchrl.methods.rehearsal import Rehearsal
from fmal_torchrl.objectives.feature_attention import DEFAULT_ALPHA, FeatureAttentionLoss


class FeatureAttention(Rehearsal):
    term = FeatureAttentionLoss
    options = {
        "fam.alpha": option(DEFAULT_ALPHA, "Weight of the FAM loss."),
        "fam.p": option(1.0, "Norm of the distance between maps.", low=1),
    }
    stores_maps = True
