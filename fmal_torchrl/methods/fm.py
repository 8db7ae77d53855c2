"""The paper's ablation: old states keep the CNN's output."""

from fmal_torchrl.core.options import option
from fmal_torchrl.methods.rehearsal import Rehearsal
from fmal_torchrl.objectives.feature_matching import DEFAULT_ALPHA, FeatureMatchingLoss


class FeatureMatching(Rehearsal):
    term = FeatureMatchingLoss
    options = {
        "fm.alpha": option(DEFAULT_ALPHA, "Weight of the feature-matching loss."),
        "fm.p": option(1.0, "Norm of the distance between features.", low=1),
    }
    stores_features = True
