"""Dark experience replay: old states keep their logits."""

from fmal_torchrl.core.options import option
from fmal_torchrl.methods.rehearsal import Rehearsal
from fmal_torchrl.objectives.logit_matching import LogitMatchingLoss


class DarkExperienceReplay(Rehearsal):
    term = LogitMatchingLoss
    options = {"der.alpha": option(0.1, "Weight of the mean squared error to the stored logits.")}
