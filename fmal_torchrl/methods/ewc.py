"""Elastic weight consolidation."""

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.core.options import option
from fmal_torchrl.memory.weight_memory import FisherMemory
from fmal_torchrl.methods.base import MakeEnv, Run
from fmal_torchrl.methods.penalty import WeightPenalty
from fmal_torchrl.objectives.weight_penalty import DEFAULT_EWC_ALPHA, EWCLoss


class EWC(WeightPenalty):
    """Holds each weight near its value after each old task, in proportion to its Fisher information."""

    options = {
        "ewc.alpha": option(DEFAULT_EWC_ALPHA, "Weight of half the Fisher-weighted squared change in the weights."),
        "ewc.samples": option(1024, "States that a task's Fisher is averaged over.", low=1, high=100_000),
    }
    reads = ("memory.episodes",)
    anchors: FisherMemory

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.anchors = FisherMemory()

    @classmethod
    def fixed_bytes(cls, actor: TensorDictModuleBase, tasks: int) -> int:
        return tasks * super().fixed_bytes(actor, tasks)

    def penalty(self) -> EWCLoss:
        return EWCLoss(self.run.actor, self.anchors, alpha=self.run.options["alpha"])

    def remember(self, task: str, make_env: MakeEnv) -> None:
        self.anchors.add_task(self.run.actor, self.run.play(make_env, self.run.options["samples"]), task)
