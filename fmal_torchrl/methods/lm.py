"""The paper's last step, which can follow any method."""

from collections.abc import Collection

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.core.options import LARGEST_BATCH, defaults_of, option
from fmal_torchrl.fitting.adaptation import adapt_policy
from fmal_torchrl.methods.base import Method

_DEFAULTS = defaults_of(adapt_policy)


class LogitMatching(Method):
    """Delivers a copy whose dense layers are refitted to the stored logits."""

    options = {
        "adapt.steps": option(_DEFAULTS["steps"], "Adam steps of logit matching.", low=1),
        "adapt.batch_size": option(_DEFAULTS["batch_size"], "Stored states per step.", low=1, high=LARGEST_BATCH),
        "adapt.lr": option(_DEFAULTS["lr"], "First learning rate, which falls to zero along a cosine.", high=1),
    }
    stores_states = plain_first_task = True
    stores_maps = False

    @staticmethod
    def defaults(others: Collection[str]) -> dict[str, float]:
        return {} if others else {"adapt.lr": 0.01}  # With nothing to hold the CNN, the layers have further to go.

    def deliver(self, actor: TensorDictModuleBase) -> TensorDictModuleBase:
        return adapt_policy(actor, self.run.memory, **self.run.options)
