"""Any of EnvPool's games with images and discrete actions."""

import difflib
import importlib
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from fmal_torchrl.envs.engine import Array, Step, explaining_missing_libraries
from fmal_torchrl.envs.observations import Observations

_FOR_LEARNING = ("episodic_life", "reward_clip")  # Atari's. Scores are always those of whole games.
_OURS = {"num_envs", "batch_size", "num_threads", "seed", "env_seed"}


def find_id(typed: str) -> str:
    known = {name.lower(): name for name in _envpool().list_all_envs()}
    if typed.lower() not in known:
        nearest = difflib.get_close_matches(typed.lower(), known, n=1)
        hint = f"Did you mean {known[nearest[0]]}?" if nearest else "See envpool.list_all_envs()."
        raise ValueError(f"EnvPool has no game {typed!r}. {hint}")
    return known[typed.lower()]


class EnvPoolGames:
    def __init__(self, name: str, arguments: Mapping[str, Any], seeds: Sequence[int], training: bool) -> None:
        if taken := _OURS & arguments.keys():
            raise ValueError(f"envpool:{name} takes no {taken.pop()}, which follows from the other options.")
        envpool, threads = _envpool(), min(torch.get_num_threads(), len(seeds))
        self._is_atari = hasattr(envpool.make_spec(name).config, "episodic_life")
        if self._is_atari:
            arguments = {**arguments, **{key: training and arguments.get(key, True) for key in _FOR_LEARNING}}
        try:
            pool = envpool.make_gymnasium(name, num_envs=len(seeds), num_threads=threads, seed=[*seeds], **arguments)
        except TypeError as error:
            raise ValueError(f"envpool:{name} does not take {dict(arguments)}: {str(error).splitlines()[0]}") from error
        self._pool, self._seen = pool, Observations(f"envpool:{name}", pool.observation_space, pool.action_space)
        self.spaces, self._lost_a_life = self._seen.spaces, np.zeros(len(seeds), bool)

    def reset(self, ids: Array) -> tuple[Array, None]:
        # EnvPool's reset starts a whole new game. A step after a lost life starts only the next life.
        frames, going_on = np.empty((len(ids), *self.spaces.frame), np.uint8), self._lost_a_life[ids]
        if going_on.any():
            frames[going_on] = self.step(ids[going_on], np.zeros(going_on.sum(), int)).frames
        if not going_on.all():
            frames[~going_on] = self._seen.frames(self._seen.image(self._pool.reset(ids[~going_on])[0]))
        return frames, None

    def step(self, ids: Array, actions: Array) -> Step:
        observations, rewards, terminated, truncated, info = self._pool.step(actions + self._seen.first_action, ids)
        scores, over = (info["reward"], info["terminated"] > 0) if self._is_atari else (rewards, terminated)
        frames = self._seen.frames(self._seen.image(observations))
        self._lost_a_life[ids] = terminated & ~(over | truncated)
        return Step(frames, rewards, terminated, truncated, scores, over | truncated)

    def close(self) -> None:
        self._pool.close()
        del self._pool  # Its threads stop when it is freed.


def _envpool() -> ModuleType:
    with explaining_missing_libraries():
        return importlib.import_module("envpool")
