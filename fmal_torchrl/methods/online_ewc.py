"""Online elastic weight consolidation."""

from collections.abc import Collection

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.core.options import option
from fmal_torchrl.methods.base import MakeEnv
from fmal_torchrl.methods.ewc import EWC


class OnlineEWC(EWC):
    """Keeps one decaying sum of normalised Fishers, and the newest weights."""

    options = {
        **EWC.options,
        "ewc.decay": option(0.99, "For online_ewc and pnc, the factor on older Fishers.", high=1),
    }

    @staticmethod
    def defaults(others: Collection[str]) -> dict[str, float]:
        return {"ewc.alpha": 300.0}

    @classmethod
    def fixed_bytes(cls, actor: TensorDictModuleBase, tasks: int) -> int:
        return super().fixed_bytes(actor, 1)

    def remember(self, task: str, make_env: MakeEnv) -> None:
        self.anchors.decay = self.run.options["decay"]  # Set here, since a resume may have changed it.
        super().remember(task, make_env)
