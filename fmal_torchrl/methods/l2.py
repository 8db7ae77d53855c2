"""The plainest weight penalty."""

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.core.modules import weight_bytes
from fmal_torchrl.core.options import option
from fmal_torchrl.methods.base import MakeEnv
from fmal_torchrl.methods.penalty import WeightPenalty


class L2(WeightPenalty):
    """Each task adds one to the importance of every weight."""

    name = "l2"
    options = {"l2.alpha": option(1e-4, "Weight of the squared change in the weights, per old task.")}

    @classmethod
    def fixed_bytes(cls, actor: TensorDictModuleBase, tasks: int) -> int:
        return weight_bytes(actor) + 4  # One number is the importance of all.

    def remember(self, task: str, make_env: MakeEnv) -> None:
        self.anchors.keep(self.run.actor, 1.0)
