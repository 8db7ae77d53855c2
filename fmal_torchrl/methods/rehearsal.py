"""What the methods share that add one loss on stored states during training."""

from typing import Any, ClassVar

from torchrl.objectives import LossModule

from fmal_torchrl.methods.base import Method
from fmal_torchrl.objectives.fmal import FMALLoss


class Rehearsal(Method):
    """Adds ``term``, whose arguments are the method's options."""

    term: ClassVar[Any]
    reads = ("memory",)
    stores_states = plain_first_task = True
    stores_maps = False

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        run = self.run
        loss = FMALLoss(
            rl_loss, self.term(run.actor, **run.options), run.memory, batch_size=run.config.memory.batch_size
        )
        loss.current_task = task
        return loss
