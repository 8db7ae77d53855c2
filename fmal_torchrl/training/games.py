"""The environments of a run, each on a random stream of its own."""

import math
from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from fmal_torchrl.envs.games import Task
from fmal_torchrl.envs.procgen import ProcgenEnv
from fmal_torchrl.seeding import derive_seed
from fmal_torchrl.training.evaluation import episode_returns

_MOST_GAMES_AT_ONCE = 128


@dataclass(frozen=True)
class Games:
    seed: int
    engine: str | None
    device: torch.device

    def make(self, task: Task, purpose: tuple[str | int, ...], num_envs: int) -> ProcgenEnv:
        return ProcgenEnv(task, num_envs, derive_seed(self.seed, *purpose), self.engine, self.device)

    def make_for_episodes(self, task: Task, purpose: tuple[str | int, ...], episodes: int) -> ProcgenEnv:
        rounds = math.ceil(episodes / _MOST_GAMES_AT_ONCE)
        return self.make(task, purpose, math.ceil(episodes / rounds))

    def returns(self, policy: TensorDictModuleBase, task: Task, levels: str, episodes: int, greedy: bool) -> Tensor:
        """Every evaluation of a game meets the same levels, so that differences are the policy's."""
        purpose = ("evaluate", task.game, levels)
        with closing(self.make_for_episodes(task, purpose, episodes)) as env:
            return episode_returns(policy, env, episodes, seed=derive_seed(self.seed, *purpose), greedy=greedy)


def level_sets(task: Task, trained: Collection[Task]) -> dict[str, Task]:
    """The task on its training levels and on unseen ones."""
    return {"train": task, "unseen": task.unseen(trained)}
