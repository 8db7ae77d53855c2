"""Behavioural cloning: old states keep their policy."""

from fmal_torchrl.core.options import option
from fmal_torchrl.methods.rehearsal import Rehearsal
from fmal_torchrl.objectives.distillation import DistillationLoss


class Distillation(Rehearsal):
    term = DistillationLoss
    options = {"distill.alpha": option(0.1, "Weight of the KL divergence from the stored policy.")}
