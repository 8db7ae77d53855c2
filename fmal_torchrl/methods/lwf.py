"""Learning without forgetting."""

from collections.abc import Mapping

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.objectives import LossModule

from fmal_torchrl.core.modules import bytes_of, copy_of
from fmal_torchrl.core.options import LARGEST_BATCH, option
from fmal_torchrl.methods.base import MakeEnv, Method, Run
from fmal_torchrl.objectives.teacher import DEFAULT_ALPHA, TeacherLoss


class LwF(Method):
    """Holds the policy to the last task's network, on the states of the current task."""

    options = {
        "lwf.alpha": option(DEFAULT_ALPHA, "Weight of the KL divergence from the previous network."),
        "lwf.batch_size": option(64, "States of each minibatch that it is taken on.", low=1, high=LARGEST_BATCH),
    }
    plain_first_task = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.teacher: TensorDictModuleBase | None = None

    @classmethod
    def fixed_bytes(cls, actor: TensorDictModuleBase, tasks: int) -> int:
        return bytes_of(actor)

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        if self.teacher is not None:
            self.run.scratch.term = TeacherLoss(self.run.actor, self.teacher, alpha=self.run.options["alpha"])
        return rl_loss

    def minibatch_terms(self, minibatch: TensorDictBase) -> Mapping[str, Tensor]:
        return {} if self.teacher is None else self.run.scratch.term(minibatch[: self.run.options["batch_size"]])

    def remember(self, task: str, make_env: MakeEnv) -> None:
        self.teacher = copy_of(self.run.actor)
