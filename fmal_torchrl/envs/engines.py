"""The two builds of Procgen, behind one interface."""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from fmal_torchrl.checks import choice
from fmal_torchrl.envs.games import Task
from fmal_torchrl.envs.openai_package import import_procgen

type Array = NDArray[Any]

# Debian's and Fedora's packages. The loader names only the first library that it misses, so an engine's go together.
_SYSTEM_PACKAGES = {
    ("libEGL.so", "libOpenGL.so"): ("libegl1 libopengl0", "libglvnd-egl libglvnd-opengl"),
    ("libGL.so", "libglib-2.0", "libgthread-2.0"): ("libgl1 libglib2.0-0", "libglvnd-glx glib2"),
}


class Engine(Protocol):
    """Games that each have their own seed. ``ids`` selects some; frames are ``[len(ids), 64, 64, 3]``."""

    package: ClassVar[str]

    def __init__(self, task: Task, seeds: Sequence[int], num_threads: int) -> None: ...

    def reset(self, ids: Array) -> tuple[Array, Array]:
        """Start new episodes; returns frames and levels."""

    def step(self, ids: Array, actions: Array) -> tuple[Array, Array, Array]:
        """Returns frames, rewards, and whether each episode ended."""

    def close(self) -> None: ...


class EnvPoolEngine:
    package: ClassVar[str] = "envpool"

    def __init__(self, task: Task, seeds: Sequence[int], num_threads: int) -> None:
        with explaining_missing_libraries():
            self._pool = importlib.import_module("envpool").make_gymnasium(
                f"{task.game.capitalize()}{task.engine_mode.capitalize()}-v0",
                num_envs=len(seeds),
                num_threads=min(num_threads, len(seeds)),
                seed=list(seeds),
                num_levels=len(task.levels),
                start_level=task.levels.start,
                channel_first=False,
            )

    def reset(self, ids: Array) -> tuple[Array, Array]:
        frames, info = self._pool.reset(ids)
        return frames, info["level_seed"]

    def step(self, ids: Array, actions: Array) -> tuple[Array, Array, Array]:
        frames, rewards, terminated, truncated, _ = self._pool.step(actions, ids)
        return frames, rewards, terminated | truncated

    def close(self) -> None:
        self._pool.close()
        del self._pool  # Its threads stop when it is freed.


class OpenAIEngine:
    """One engine per game, since OpenAI's vector engine can step and reset only all games together."""

    package: ClassVar[str] = "procgen"
    _GIVE_UP = np.array([-1])

    def __init__(self, task: Task, seeds: Sequence[int], num_threads: int) -> None:
        with explaining_missing_libraries():
            procgen = import_procgen()
            self._games = [
                procgen.ProcgenGym3Env(
                    num=1,
                    env_name=task.game,
                    distribution_mode=task.engine_mode,
                    num_levels=len(task.levels),
                    start_level=task.levels.start,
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
        return self._frames[ids], np.array(levels)

    def step(self, ids: Array, actions: Array) -> tuple[Array, Array, Array]:
        for index, action in zip(ids, actions[:, None], strict=True):
            self._games[index].act(action)
        rewards, ended = np.empty(len(ids), np.float32), np.empty(len(ids), bool)
        for row, index in enumerate(ids):
            (rewards[row],), observation, (ended[row],) = self._games[index].observe()
            if not ended[row]:  # The engine shows no final frame, only the next episode's first.
                self._frames[index] = observation["rgb"][0]
        return self._frames[ids], rewards, ended

    def close(self) -> None:
        for game in self._games:
            game.close()


ENGINES: dict[str, type[Engine]] = {"envpool": EnvPoolEngine, "openai": OpenAIEngine}


def engine_name(name: str | None = None, otherwise: str = "envpool") -> str:
    """``name``, or if that is None or ``auto``, the engine of ``FMAL_ENGINE`` or else ``otherwise``."""
    if name and name != "auto":
        return choice("engine", name, ENGINES)
    return choice("FMAL_ENGINE", os.environ.get("FMAL_ENGINE", "").strip() or otherwise, ENGINES)


@contextmanager
def explaining_missing_libraries() -> Iterator[None]:
    try:
        yield
    except (OSError, ImportError) as error:
        # The loader names the missing library just before "cannot open"; a path before it is another's.
        missing = str(error).split(": cannot open")[0].rsplit("/", 1)[-1]
        for libraries, (debian, fedora) in _SYSTEM_PACKAGES.items():
            if any(library in missing for library in libraries):
                raise ImportError(
                    f"Procgen needs a system library that is missing ({error}). Install it with "
                    f"`apt install {debian}` or `dnf install {fedora}`."
                ) from error
        raise
