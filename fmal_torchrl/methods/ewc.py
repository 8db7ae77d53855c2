"""Elastic weight consolidation, per task or online."""

from contextlib import closing
from typing import ClassVar

from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import LossModule

from fmal_torchrl.memory.fisher_memory import FisherMemory
from fmal_torchrl.memory.recording import draw_states
from fmal_torchrl.methods.base import MakeEnv, Method, Run
from fmal_torchrl.objectives.composed import AddedLoss
from fmal_torchrl.objectives.ewc import EWCLoss


class EWC(Method):
    """Holds each weight near its value after each old task, in proportion to its Fisher information."""

    reads: ClassVar[tuple[str, ...]] = ("ewc.alpha", "ewc.samples", "memory.episodes")
    plain_first_task = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.fisher = FisherMemory()

    @staticmethod
    def fixed_bytes(actor: TensorDictModuleBase, tasks: int) -> int:
        return 2 * tasks * sum(parameter.nbytes for parameter in actor.parameters())

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        penalty = EWCLoss(self.run.actor, self.fisher, alpha=self.run.config.ewc.alpha)
        penalty.current_task = task
        return AddedLoss(rl_loss, penalty)

    def remember(self, task: str, make_env: MakeEnv) -> None:
        config = self.run.config
        with closing(make_env(config.memory.episodes)) as env:
            states = draw_states(self.run.actor, env, config.ewc.samples, config.memory.episodes)
        self.fisher.add_task(self.run.actor, states, task)


class OnlineEWC(EWC):
    """Keeps one decaying sum of Fishers, and the newest weights."""

    reads = ("ewc", "memory.episodes")

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.fisher = FisherMemory(run.config.ewc.decay)

    def remember(self, task: str, make_env: MakeEnv) -> None:
        self.fisher.decay = self.run.config.ewc.decay  # A resume may have changed it.
        super().remember(task, make_env)

    @staticmethod
    def fixed_bytes(actor: TensorDictModuleBase, tasks: int) -> int:
        return EWC.fixed_bytes(actor, 1)
