"""The paper's last step, which can follow any method."""

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.core.options import LARGEST_BATCH, option
from fmal_torchrl.fitting.adaptation import adapt_policy
from fmal_torchrl.methods.base import Method


class LogitMatching(Method):
    """Delivers a copy whose dense layers are refitted to the stored logits."""

    options = {
        "adapt.steps": option(2000, "Adam steps of logit matching.", low=1),
        "adapt.batch_size": option(256, "Stored states per step.", low=1, high=LARGEST_BATCH),
        "adapt.lr": option(1e-3, "First learning rate, which falls to zero along a cosine.", high=1),
    }
    stores_states = plain_first_task = True
    stores_maps = False

    def deliver(self, actor: TensorDictModuleBase) -> TensorDictModuleBase:
        return adapt_policy(actor, self.run.memory, **self.run.options)
