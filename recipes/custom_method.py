"""A method of your own: it pulls the CNN towards its weights at the end of the last task.

fmal-train method=recipes/custom_method.py:AnchorCnn custom.weight=0.1
fmal-train -m method=fmal,recipes/custom_method.py:AnchorCnn+lm seed=0,1,2 out=runs/mine
"""

from torch import Tensor
from torchrl.objectives import LossModule

from fmal_torchrl import AddedLoss
from fmal_torchrl.methods import MakeEnv, Method, Run


class AnchorCnn(Method):
    options = {"weight": 0.01}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.anchors: list[Tensor] = []  # Like any attribute, this is checkpointed and counted in memory_bytes.

    def loss(self, rl_loss: LossModule, task: str) -> LossModule:
        return AddedLoss(rl_loss, self.penalty) if self.anchors else rl_loss

    def penalty(self) -> dict[str, Tensor]:
        pairs = zip(self.run.agent.cnn.parameters(), self.anchors, strict=True)
        distance = sum((weights - anchor).square().sum() for weights, anchor in pairs)
        return {"loss_anchor": self.run.options["weight"] * distance}

    def remember(self, task: str, make_env: MakeEnv) -> None:
        self.anchors = [weights.detach().clone() for weights in self.run.agent.cnn.parameters()]
