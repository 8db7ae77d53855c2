"""Elastic weight consolidation."""

from contextlib import closing

from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import LossModule

from fmal_torchrl.core.options import option
from fmal_torchrl.memory.fisher_memory import FisherMemory
from fmal_torchrl.memory.recording import draw_states
from fmal_torchrl.methods.base import MakeEnv, Method, Run
from fmal_torchrl.objectives.composed import AddedLoss
from fmal_torchrl.objectives.ewc import DEFAULT_ALPHA, EWCLoss


class EWC(Method):
    """Holds each weight near its value after each old task, in proportion to its Fisher information."""

    options = {
        "ewc.alpha": option(DEFAULT_ALPHA, "Weight of half the Fisher-weighted squared change in the weights."),
        "ewc.samples": option(1024, "States that a task's Fisher is averaged over.", low=1, high=100_000),
    }
    reads = ("memory.episodes",)
    plain_first_task = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.fisher = FisherMemory()

    @staticmethod
    def fixed_bytes(actor: TensorDictModuleBase, tasks: int) -> int:
        return 2 * tasks * sum(parameter.nbytes for parameter in actor.parameters())

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        penalty = EWCLoss(self.run.actor, self.fisher, alpha=self.run.options["alpha"])
        penalty.current_task = task
        return AddedLoss(rl_loss, penalty)

    def remember(self, task: str, make_env: MakeEnv) -> None:
        config = self.run.config
        with closing(make_env(config.memory.episodes)) as env:
            states = draw_states(self.run.actor, env, self.run.options["samples"], config.memory.episodes)
        self.fisher.add_task(self.run.actor, states, task)
