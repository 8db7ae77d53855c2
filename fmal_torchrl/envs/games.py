"""The environments of a run, each on a random stream of its own."""

import math
import sys
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import torch

from fmal_torchrl.core.seeding import derive_seed
from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.envs.game_env import GameEnv
from fmal_torchrl.envs.tasks import Task

type Purpose = tuple[str | int, ...]


@dataclass(frozen=True)
class Games:
    """``cut`` counts the episodes that passed ``episode_limit``, by purpose and game."""

    seed: int
    engine: str | None
    device: torch.device
    spaces: Spaces
    episode_limit: int
    cut: dict[str, int] = field(default_factory=dict)

    def make(self, task: Task, purpose: Purpose, num_envs: int, *, training: bool = False) -> GameEnv:
        seed = derive_seed(self.seed, *purpose)
        return GameEnv(task, num_envs, seed, self.engine, self.device, self.spaces, training)

    def make_for_episodes(self, task: Task, purpose: Purpose, episodes: int) -> GameEnv:
        rounds = math.ceil(episodes / task.most_at_once)
        env = self.make(task, purpose, math.ceil(episodes / rounds))
        env.games.limit = self.episode_limit, partial(self._note_cut, f"{purpose[0]} {task.name}")
        return env

    def _note_cut(self, doing: str, count: int) -> None:
        if doing not in self.cut:
            limit = f"episode_limit={self.episode_limit}"
            print(f"\nWarning: to {doing}, episodes are cut at {limit}, and count as they stand.", file=sys.stderr)
        self.cut[doing] = self.cut.get(doing, 0) + count


def spaces_of(tasks: Mapping[str, Task], engine: str | None) -> dict[str, Spaces]:
    """Plays a step of each game, so that a missing engine or a faulty game fails before any training."""
    found: dict[object, Spaces] = {}
    keys = {name: task.game if task.has_levels else task for name, task in tasks.items()}
    for name, key in keys.items():
        if key not in found:
            with closing(GameEnv(tasks[name], 2, 0, engine)) as env:
                env.step(env.reset().set("action", torch.zeros(2, dtype=torch.long)))
                found[key] = env.spaces
    return {name: found[key] for name, key in keys.items()}
