"""The paper's last step, which can follow any method."""

from dataclasses import asdict

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.methods.base import Method
from fmal_torchrl.training.adaptation import adapt_policy


class LogitMatching(Method):
    """Delivers a copy whose dense layers are refitted to the stored logits."""

    reads = ("adapt",)
    stores_states = plain_first_task = True
    stores_maps = False

    def deliver(self, actor: TensorDictModuleBase) -> TensorDictModuleBase:
        return adapt_policy(actor, self.run.memory, **asdict(self.run.config.adapt))
