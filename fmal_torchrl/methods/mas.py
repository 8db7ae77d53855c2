"""Memory aware synapses."""

from fmal_torchrl.core.options import option
from fmal_torchrl.memory.importance import output_sensitivity
from fmal_torchrl.methods.base import MakeEnv
from fmal_torchrl.methods.penalty import WeightPenalty


class MAS(WeightPenalty):
    """A weight matters as much as the size of the logits depends on it."""

    name = "mas"
    options = {
        "mas.alpha": option(0.01, "Weight of the importance-weighted squared change in the weights."),
        "mas.samples": option(2560, "States that a task's importance is averaged over.", low=1, high=100_000),
    }
    reads = ("memory.episodes",)

    def remember(self, task: str, make_env: MakeEnv) -> None:
        states = self.run.play(make_env, self.run.options["samples"])
        self.anchors.keep(self.run.actor, output_sensitivity(self.run.actor, states))
