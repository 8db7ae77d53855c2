"""The methods that add one loss on stored states during training."""

from dataclasses import asdict
from typing import Any, ClassVar

from torchrl.objectives import LossModule

from fmal_torchrl.methods.base import Method
from fmal_torchrl.objectives.distillation import DistillationLoss
from fmal_torchrl.objectives.feature_attention import FeatureAttentionLoss
from fmal_torchrl.objectives.feature_matching import FeatureMatchingLoss
from fmal_torchrl.objectives.fmal import FMALLoss
from fmal_torchrl.objectives.logit_matching import LogitMatchingLoss


class Rehearsal(Method):
    """Adds ``term``, whose arguments are the section of the config that ``reads`` names first."""

    term: ClassVar[Any]
    stores_states = plain_first_task = True

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        config = self.run.config
        term = self.term(self.run.actor, **asdict(getattr(config, self.reads[0])))
        loss = FMALLoss(rl_loss, term, self.run.memory, batch_size=config.memory.batch_size)
        loss.current_task = task
        return loss


class FeatureAttention(Rehearsal):
    term, reads = FeatureAttentionLoss, ("fam", "memory")


class FeatureMatching(Rehearsal):
    term, reads = FeatureMatchingLoss, ("fm", "memory")
    stores_features, stores_maps = True, False


class Distillation(Rehearsal):
    term, reads = DistillationLoss, ("distill", "memory")
    stores_maps = False


class DarkExperienceReplay(Rehearsal):
    term, reads = LogitMatchingLoss, ("der", "memory")
    stores_maps = False
