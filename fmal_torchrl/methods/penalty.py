"""What the methods share that hold each weight near its old value."""

from typing import ClassVar

from tensordict.nn import TensorDictModuleBase
from torchrl.objectives import LossModule

from fmal_torchrl.core.modules import weight_bytes
from fmal_torchrl.memory.weight_memory import WeightMemory
from fmal_torchrl.methods.base import Method, Run
from fmal_torchrl.objectives.composed import AddedLoss
from fmal_torchrl.objectives.weight_penalty import WeightPenaltyLoss


class WeightPenalty(Method):
    """Adds ``loss_NAME``, at the weight of its option ``alpha``. A subclass's ``remember`` fills ``anchors``."""

    name: ClassVar[str]
    copies: ClassVar[int] = 2  # Of the actor's weights, in all that it keeps.
    plain_first_task = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.anchors = WeightMemory()

    @classmethod
    def fixed_bytes(cls, actor: TensorDictModuleBase, tasks: int) -> int:
        return cls.copies * weight_bytes(actor)

    def penalty(self) -> WeightPenaltyLoss:
        return WeightPenaltyLoss(self.run.actor, self.anchors, alpha=self.run.options["alpha"], name=self.name)

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        self.run.scratch.penalty = penalty = self.penalty()
        penalty.current_task = task
        return AddedLoss(rl_loss, penalty)
