"""The paper's method."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict

from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase
from torchrl.objectives import ClipPPOLoss, LossModule

from fmal_torchrl.config import RunConfig
from fmal_torchrl.memory.task_memory import TaskMemory
from fmal_torchrl.methods.finetune import Finetune
from fmal_torchrl.objectives.feature_attention import FeatureAttentionLoss
from fmal_torchrl.objectives.fmal import FMALLoss
from fmal_torchrl.training.adaptation import adapt_policy


class FMAL(Finetune):
    """Holds training to stored attention maps, then refits the dense layers to stored logits."""

    memory: TaskMemory

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        total = config.memory.total or None
        self.memory = TaskMemory(None if total else config.memory.per_task, total=total, seed=config.seed)

    def loss(self, ppo: ClipPPOLoss, task: str) -> LossModule:
        fam = self.config.fam
        attention = FeatureAttentionLoss(ppo.actor_network, alpha=fam.alpha, p=fam.p)
        loss = FMALLoss(ppo, attention, self.memory, batch_size=fam.batch_size)
        loss.current_task = task
        return loss

    def remember(self, actor: TensorDictModuleBase, task: str, make_env: Callable[[int], EnvBase]) -> None:
        episodes = self.config.memory.episodes
        with closing(make_env(episodes)) as env:
            self.memory.record(actor, env, task, episodes=episodes)

    def deliver(self, actor: TensorDictModuleBase) -> TensorDictModuleBase:
        return adapt_policy(actor, self.memory, **asdict(self.config.adapt))
