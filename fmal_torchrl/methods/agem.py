"""Averaged gradient episodic memory."""

from typing import ClassVar

from torchrl.objectives import LossModule

from fmal_torchrl.core.options import LARGEST_BATCH, defaults_of, option
from fmal_torchrl.fitting.gradient_projection import AGEM
from fmal_torchrl.methods.base import Method


class AveragedGEM(Method):
    """Removes the part of a gradient that would raise the cloning loss on stored states."""

    projection: ClassVar[type[AGEM]] = AGEM
    options = {
        "agem.batch_size": option(
            defaults_of(AGEM)["batch_size"], "Stored states behind the constraint.", low=1, high=LARGEST_BATCH
        )
    }
    stores_states = plain_first_task = True
    stores_maps = False

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        run = self.run
        run.scratch.task, run.scratch.projection = task, self.projection(run.actor, run.memory, **run.options)
        return rl_loss

    def before_step(self) -> None:
        self.run.log("projected", self.run.scratch.projection.project(self.run.scratch.task))
