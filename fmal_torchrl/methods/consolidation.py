"""``fmal_plus``, which can follow any method's training."""

from contextlib import closing
from dataclasses import asdict

from tensordict.nn import TensorDictModuleBase

from fmal_torchrl.methods.base import MakeEnv, Method
from fmal_torchrl.training.consolidation import consolidate_policy


class Consolidation(Method):
    """Delivers a copy whose every layer is fitted to the stored policies, their teachers, and the last task's."""

    reads = ("consolidate",)
    stores_states = plain_first_task = True
    stores_maps, stores_teachers = False, True

    def conclude(self, actor: TensorDictModuleBase, task: str, make_env: MakeEnv) -> TensorDictModuleBase:
        config = self.run.config
        with closing(make_env(config.memory.episodes)) as env:
            options = asdict(config.consolidate) | {"episodes": config.memory.episodes}
            del options["teacher_share"]
            return consolidate_policy(actor, self.run.memory, env, task, **options)
