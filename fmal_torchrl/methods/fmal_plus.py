"""``fmal_plus``, which can follow any method's training."""

from contextlib import closing

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.core.options import LARGEST_BATCH, defaults_of, option
from fmal_torchrl.fitting.consolidation import consolidate_policy
from fmal_torchrl.methods.base import MakeEnv, Method

_DEFAULTS = defaults_of(consolidate_policy)


class Consolidation(Method):
    """Delivers a copy whose every layer is fitted to the stored policies, their teachers, and the newest task's."""

    options = {
        "consolidate.teacher_share": option(0.5, "Most of the budget that compressed old networks may take.", high=0.9),
        "consolidate.states": option(
            _DEFAULTS["states"], "States of the newest task, played and not kept.", low=1, high=LARGEST_BATCH
        ),
        "consolidate.steps": option(_DEFAULTS["steps"], "AdamW steps.", low=1),
        "consolidate.batch_size": option(
            _DEFAULTS["batch_size"],
            "States of each task per step; a teacher adds twice as many collages.",
            low=1,
            high=LARGEST_BATCH,
        ),
        "consolidate.lr": option(_DEFAULTS["lr"], "First learning rate, which falls to zero along a cosine.", high=1),
        "consolidate.weight_decay": option(_DEFAULTS["weight_decay"], "AdamW's weight decay."),
    }
    stores_states = plain_first_task = True
    stores_maps, stores_teachers = False, True

    def conclude(self, actor: TensorDictModuleBase, task: str, make_env: MakeEnv) -> TensorDictModuleBase:
        config = self.run.config
        with closing(make_env(config.memory.episodes)) as env:
            options = {**self.run.options, "episodes": config.memory.episodes}
            del options["teacher_share"]
            return consolidate_policy(actor, self.run.memory, env, task, **options)
