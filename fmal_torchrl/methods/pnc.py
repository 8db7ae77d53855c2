"""Progress & Compress."""

from collections.abc import Callable, Collection, Iterable

from tensordict import TensorDictBase
from torch import nn
from torchrl.objectives import LossModule

from fmal_torchrl.core.modules import bytes_of, copy_of, weight_bytes
from fmal_torchrl.core.options import option
from fmal_torchrl.memory.weight_memory import FisherMemory
from fmal_torchrl.methods.base import MakeEnv, Method, Run
from fmal_torchrl.methods.online_ewc import OnlineEWC
from fmal_torchrl.models.agent import Agent
from fmal_torchrl.objectives.composed import AddedLoss, ComposedLoss
from fmal_torchrl.objectives.distillation import DistillationLoss
from fmal_torchrl.objectives.weight_penalty import EWCLoss


class ProgressAndCompress(Method):
    """The run's agent is the active column. It plays all rollouts, and in the later ones teaches the base."""

    options = {
        **OnlineEWC.options,
        "pnc.progress_share": option(0.5, "Share of a task's steps in which the active column learns.", high=0.95),
    }
    reads = ("memory.episodes", "steps_per_task")
    starts_fresh = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        if run.config.rollouts_per_task < 2:
            raise ValueError("pnc needs a rollout for each of its two phases. Raise steps_per_task.")
        self.base, self.fisher, self.rollouts = copy_of(run.agent), FisherMemory(), 0
        run.require_budget(bytes_of(self.base) + run.agent.bytes_with(1) + 2 * weight_bytes(run.actor))

    @staticmethod
    def defaults(others: Collection[str]) -> dict[str, float]:
        return {"ewc.alpha": 10.0}

    def evaluated(self) -> Agent:
        return self.base

    def begin_task(self, task: str) -> None:
        self.run.agent.add_column(self.run.agent.fresh(), base=self.base, scale=0.1)
        self.rollouts = 0

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        run, base = self.run, self.base.actor()
        compress = AddedLoss(DistillationLoss(base, alpha=1), EWCLoss(base, self.fisher, alpha=run.options["alpha"]))
        progress = min(run.rollouts_in(run.options["progress_share"]), run.config.rollouts_per_task - 1)
        return _InTurn(rl_loss, compress, lambda: self.rollouts < progress)

    def trained_parameters(self) -> Iterable[nn.Parameter]:
        return self.base.parameters()

    def observe(self, rollout: TensorDictBase) -> None:
        self.rollouts += 1

    def remember(self, task: str, make_env: MakeEnv) -> None:
        base, self.fisher.decay = self.base.actor(), self.run.options["decay"]
        self.fisher.add_task(base, self.run.play(make_env, self.run.options["samples"], base), task)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.run.agent.column_bytes


class _InTurn(ComposedLoss):
    def __init__(self, rl_loss: LossModule, later: LossModule, is_early: Callable[[], bool]) -> None:
        super().__init__(rl_loss)
        self.later, self._is_early = later, is_early

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return (self.rl_loss if self._is_early() else self.later)(tensordict)
