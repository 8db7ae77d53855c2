"""Synaptic intelligence."""

from fmal_torchrl.core.options import defaults_of, option
from fmal_torchrl.memory.importance import PathIntegral
from fmal_torchrl.methods.base import MakeEnv, Run
from fmal_torchrl.methods.penalty import WeightPenalty


class SynapticIntelligence(WeightPenalty):
    """A weight matters as much as its path has lowered the task's loss."""

    name, copies = "si", 4
    options = {
        "si.alpha": option(0.1, "Weight of the importance-weighted squared change in the weights."),
        "si.damping": option(defaults_of(PathIntegral)["damping"], "Is added to a weight's squared path.", low=1e-12),
    }
    plain_first_task = False  # It must watch every step.

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.path = PathIntegral(run.actor, run.options["damping"])

    def begin_task(self, task: str) -> None:
        self.path.restart()

    def before_step(self) -> None:
        self.path.before_step(self.run.scratch.penalty)

    def after_step(self) -> None:
        self.path.after_step()

    def remember(self, task: str, make_env: MakeEnv) -> None:
        self.anchors.keep(self.run.actor, self.path.importance())
