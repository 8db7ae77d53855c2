"""The two builds of Procgen, behind one interface."""

import importlib
import os
from collections.abc import Sequence

import numpy as np

from fmal_torchrl.core.checks import choice
from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.envs.engine import Array, Step, explaining_missing_libraries
from fmal_torchrl.envs.procgen.openai_package import import_procgen

SPACES = Spaces((3, 64, 64), 15)


class EnvPoolEngine:
    package, spaces = "envpool", SPACES

    def __init__(self, game: str, mode: str, levels: range, seeds: Sequence[int], num_threads: int) -> None:
        with explaining_missing_libraries():
            self._pool = importlib.import_module("envpool").make_gymnasium(
                f"{game.capitalize()}{mode.capitalize()}-v0",
                num_envs=len(seeds),
                num_threads=min(num_threads, len(seeds)),
                seed=list(seeds),
                num_levels=len(levels),
                start_level=levels.start,
                channel_first=False,
            )

    def reset(self, ids: Array) -> tuple[Array, Array]:
        frames, info = self._pool.reset(ids)
        return frames.transpose(0, 3, 1, 2), info["level_seed"]

    def step(self, ids: Array, actions: Array) -> Step:
        frames, rewards, terminated, truncated, _ = self._pool.step(actions, ids)
        return _step(frames, rewards, terminated | truncated)

    def close(self) -> None:
        self._pool.close()
        del self._pool  # Its threads stop when it is freed.


class OpenAIEngine:
    """One engine per game, since OpenAI's vector engine can step and reset only all games together."""

    package, spaces = "procgen", SPACES
    _GIVE_UP = np.array([-1])

    def __init__(self, game: str, mode: str, levels: range, seeds: Sequence[int], num_threads: int) -> None:
        with explaining_missing_libraries():
            procgen = import_procgen()
            self._games = [
                procgen.ProcgenGym3Env(
                    num=1,
                    env_name=game,
                    distribution_mode=mode,
                    num_levels=len(levels),
                    start_level=levels.start,
                    rand_seed=seed,
                    num_threads=int(num_threads > 1),  # With a thread each, games step side by side.
                )
                for seed in seeds
            ]
        # A first look-up takes a lock that all games share. If the garbage collector closed a game while another
        # was being built, that look-up would wait for ever.
        self._close_functions = [game._c_lib.libenv_close for game in self._games]
        self._frames = np.zeros((len(seeds), 64, 64, 3), np.uint8)

    def reset(self, ids: Array) -> tuple[Array, Array]:
        levels = []
        for index in ids:
            game = self._games[index]
            if not game.observe()[2][0]:  # A game whose episode ended has already begun the next.
                game.act(self._GIVE_UP)
            self._frames[index] = game.observe()[1]["rgb"][0]
            levels.append(game.get_info()[0]["level_seed"])
        return self._frames[ids].transpose(0, 3, 1, 2), np.array(levels)

    def step(self, ids: Array, actions: Array) -> Step:
        for index, action in zip(ids, actions[:, None], strict=True):
            self._games[index].act(action)
        rewards, ended = np.empty(len(ids), np.float32), np.empty(len(ids), bool)
        for row, index in enumerate(ids):
            (rewards[row],), observation, (ended[row],) = self._games[index].observe()
            if not ended[row]:  # The engine shows no final frame, only the next episode's first.
                self._frames[index] = observation["rgb"][0]
        return _step(self._frames[ids], rewards, ended)

    def close(self) -> None:
        for game in self._games:
            game.close()


def _step(frames: Array, rewards: Array, ended: Array) -> Step:
    """A time-out is terminal, as in Procgen's own results."""
    return Step(frames.transpose(0, 3, 1, 2), rewards, ended, np.zeros_like(ended), rewards, ended)


ENGINES: dict[str, type[EnvPoolEngine | OpenAIEngine]] = {"envpool": EnvPoolEngine, "openai": OpenAIEngine}


def engine_name(name: str | None = None, otherwise: str = "envpool") -> str:
    """``name``, or if that is None or ``auto``, the engine of ``FMAL_ENGINE`` or else ``otherwise``."""
    if name and name != "auto":
        return choice("engine", name, ENGINES)
    return choice("FMAL_ENGINE", os.environ.get("FMAL_ENGINE", "").strip() or otherwise, ENGINES)
