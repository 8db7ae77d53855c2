"""Online elastic weight consolidation."""

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.core.options import option
from fmal_torchrl.methods.base import MakeEnv
from fmal_torchrl.methods.ewc import EWC


class OnlineEWC(EWC):
    """Keeps one decaying sum of Fishers, and the newest weights."""

    options = {**EWC.options, "ewc.decay": option(0.99, "For online_ewc, the factor on older Fishers.", high=1)}

    @staticmethod
    def fixed_bytes(actor: TensorDictModuleBase, tasks: int) -> int:
        return EWC.fixed_bytes(actor, 1)

    def remember(self, task: str, make_env: MakeEnv) -> None:
        self.fisher.decay = self.run.options["decay"]  # Set here, since a resume may have changed it.
        super().remember(task, make_env)
