"""Plain PPO on one task after another."""

from collections.abc import Callable

from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase
from torchrl.objectives import ClipPPOLoss, LossModule

from fmal_torchrl.config import RunConfig
from fmal_torchrl.memory.task_memory import TaskMemory


class Finetune:
    """Keeps nothing of old tasks. Other methods override the steps in which they do more."""

    memory: TaskMemory | None = None

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    def loss(self, ppo: ClipPPOLoss, task: str) -> LossModule:
        """The loss to train ``task`` with."""
        return ppo

    def remember(self, actor: TensorDictModuleBase, task: str, make_env: Callable[[int], EnvBase]) -> None:
        """Keep something of a finished task. ``make_env`` takes the number of games to play side by side."""

    def deliver(self, actor: TensorDictModuleBase) -> TensorDictModuleBase:
        """The policy that the run ends with: ``actor`` itself, or a changed copy."""
        return actor
