"""Gymnasium environments, stepped one after the other in this process."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from fmal_torchrl.envs.engine import Array, Step
from fmal_torchrl.envs.observations import Observations


class GymGames:
    def __init__(self, name: str, make: Callable[[], Any], seeds: Sequence[int]) -> None:
        try:
            self._games = [make() for _ in seeds]
        except gymnasium.error.Error as error:
            raise ValueError(f"Gymnasium cannot make {name}: {error}") from error
        first = self._games[0]
        if not isinstance(first, gymnasium.Env):
            raise ValueError(f"{name} must return a gymnasium.Env, not {type(first).__name__}.")
        if len({id(game.unwrapped) for game in self._games}) < len(seeds):
            raise ValueError(f"{name} must make a new environment at each call, since many are played side by side.")
        self._seen, self._seeds = (
            Observations(name, first.observation_space, first.action_space),
            dict(enumerate(seeds)),
        )
        self.spaces = self._seen.spaces

    def reset(self, ids: Array) -> tuple[Array, None]:
        return self._frames([self._games[i].reset(seed=self._seeds.pop(i, None))[0] for i in ids.tolist()]), None

    def step(self, ids: Array, actions: Array) -> Step:
        chosen = zip(ids.tolist(), (actions + self._seen.first_action).tolist(), strict=True)
        observations, *outcomes, _ = zip(*(self._games[index].step(action) for index, action in chosen), strict=True)
        rewards, terminated, truncated = map(np.array, outcomes, (np.float32, bool, bool), strict=True)
        return Step(self._frames(observations), rewards, terminated, truncated, rewards, terminated | truncated)

    def close(self) -> None:
        for game in self._games:
            game.close()

    def _frames(self, observations: Sequence[Any]) -> Array:
        return self._seen.frames(np.stack([self._seen.image(each) for each in observations]))
