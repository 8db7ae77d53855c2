"""One task's games side by side, as arrays."""

import os
from collections import deque
from collections.abc import Callable

import numpy as np

from fmal_torchrl.core.seeding import derive_seed
from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.envs.engine import Array, Engine
from fmal_torchrl.envs.fitting_in import FittedEngine
from fmal_torchrl.envs.tasks import Task


class GameBatch:
    """Each game's newest frame, its level, whether its episode has ended, and the raw ``scores`` of whole games.

    With a ``limit``, episodes are cut after that many steps, and its function is told how many were.
    """

    def __init__(self, task: Task, count: int, engine: str | None, spaces: Spaces | None, training: bool) -> None:
        self.task, self._count, self._wanted = task, count, spaces
        self._engine_name, self._is_training = engine, training
        self.scores: deque[float] = deque(maxlen=100_000)
        self.limit: tuple[int, Callable[[int], None]] | None = None
        self._engine: Engine | None = None

    def open(self, seed: int) -> None:
        """Some engines take a seed only when they are built, so this builds one."""
        self.close()
        count, self._seed, self._process = self._count, seed, os.getpid()
        seeds = [derive_seed(seed, "game", index) for index in range(count)]
        engine = self.task.open(seeds, self._engine_name, self._is_training)
        self.spaces = self._wanted or engine.spaces
        self._engine = engine if self.spaces == engine.spaces else FittedEngine(engine, self.spaces)
        self.frames, self.ended = np.zeros((count, *self.spaces.frame), np.uint8), np.ones(count, bool)
        self.levels, self._lengths, self._scores = (np.zeros(count, kind) for kind in (np.int64, np.int64, float))

    def reset(self, ids: Array) -> None:
        if self._engine is None:
            # A Collector closes its environment when it runs out, which is just when a task gets recorded.
            self.open(derive_seed(self._seed, "reopened"))
        if len(ids):
            frames, levels = self._open_engine().reset(ids)
            self.frames = _with_rows(self.frames, ids, frames)
            if levels is not None:
                self.levels = _with_rows(self.levels, ids, levels.astype(np.int64))
            self._scores[ids] *= self.ended[ids]  # A game that only lost a life goes on.
            self.ended, self._lengths[ids] = _with_rows(self.ended, ids, np.zeros(len(ids), bool)), 0

    def step(self, ids: Array, actions: Array) -> tuple[Array, Array]:
        """Plays the games ``ids``. Takes every game's action, and returns its reward and whether it was truncated."""
        engine = self._open_engine()
        # The engines check none of this: they would play something else, or crash.
        if actions.shape != self.ended.shape or actions.dtype.kind not in "iu":
            raise ValueError(
                f"The game takes integer actions {[self._count]}, not {actions.dtype} "
                f"{list(actions.shape)}. Sample them from a Categorical, not a OneHotCategorical."
            )
        if actions.min() < 0 or actions.max() >= self.spaces.actions:
            count = self.spaces.actions
            raise ValueError(f"The game's actions are 0 to {count - 1}, not {actions.min()} to {actions.max()}.")
        if self.ended[ids].any():
            raise RuntimeError("A game has no episode under way. Call reset(), or use step_and_maybe_reset().")
        step = engine.step(ids, actions[ids])
        ended = step.terminated | step.truncated
        if self.limit:
            self._lengths[ids] += 1
            if (cut := (self._lengths[ids] >= self.limit[0]) & ~ended).any():
                self.limit[1](int(cut.sum()))
                ended = ended | cut
        self.frames, self.ended = _with_rows(self.frames, ids, step.frames), _with_rows(self.ended, ids, ended)
        self._scores[ids] += step.scores
        if len(over := ids[step.game_over]):
            self.scores.extend(self._scores[over].tolist())
            self._scores[over] = 0
        reward = _with_rows(np.zeros(self._count, np.float32), ids, step.rewards)
        return reward, _with_rows(np.zeros(self._count, bool), ids, ended & ~step.terminated)

    def close(self) -> None:
        if self._engine is not None:
            self._open_engine().close()
        self._engine = None

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("This environment is closed. reset() opens it again.")
        if self._process != os.getpid():
            raise RuntimeError("An engine's threads do not survive a fork. Make the environment in the child process.")
        return self._engine


def _with_rows(old: Array, ids: Array, rows: Array) -> Array:
    """A new array, since tensors handed out earlier share the old one's memory."""
    if len(ids) == len(old):
        return rows
    new = old.copy("K")
    new[ids] = rows
    return new
