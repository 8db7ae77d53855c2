"""Behavioural cloning: old states keep their policy."""

from fmal_torchrl.core.options import option
from fmal_torchrl.methods.rehearsal import Rehearsal
from fmal_torchrl.objectives.distillation import DEFAULT_ALPHA, DistillationLoss


class Distillation(Rehearsal):
    term = DistillationLoss
    options = {"distill.alpha": option(DEFAULT_ALPHA, "Weight of the KL divergence from the stored policy.")}
