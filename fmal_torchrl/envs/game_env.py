"""Any task as a batched TorchRL environment."""

import os
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from fmal_torchrl.core.checks import whole_number
from fmal_torchrl.core.frames import to_device
from fmal_torchrl.core.seeding import derive_seed
from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.envs.engine import Array, Engine
from fmal_torchrl.envs.fitting_in import FittedEngine
from fmal_torchrl.envs.tasks import Task


class GameEnv(EnvBase):
    """A batch of one task's games, with uint8 ``pixels`` ``[N, C, H, W]`` and integer actions.

    Args:
        spaces: those of the policy, if they are not the game's own.
        training: for Atari, clip the rewards and end an episode with each life.

    Attributes:
        scores: the raw scores of the latest whole games.
    """

    batch_locked = True
    can_skip_games = True  # It honours a "_step" mask.

    def __init__(
        self,
        task: Task,
        num_envs: int,
        seed: int,
        engine: str | None = None,
        device: torch.device | str = "cpu",
        spaces: Spaces | None = None,
        training: bool = False,
    ) -> None:
        num_envs = whole_number("num_envs", num_envs)
        super().__init__(device=device, batch_size=[num_envs])
        self.task, self._engine_name, self._wanted, self._is_training = task, engine, spaces, training
        self.scores: deque[float] = deque(maxlen=100_000)
        self._limit: tuple[int, Callable[[int], None]] | None = None
        self._engine: Engine | None = None
        self._set_seed(seed)
        seen = {"pixels": Bounded(0, 255, (num_envs, *self.spaces.frame), dtype=torch.uint8)}
        seen |= {"level": Unbounded((num_envs,), dtype=torch.int64)} if task.has_levels else {}
        self.observation_spec = Composite(seen, shape=[num_envs])
        self.action_spec = Categorical(self.spaces.actions, (num_envs,))
        self.reward_spec = Unbounded((num_envs, 1))
        ends = ("done", "terminated") if task.has_levels else ("done", "terminated", "truncated")
        self.done_spec = Composite(
            {key: Categorical(2, (num_envs, 1), dtype=torch.bool) for key in ends}, shape=[num_envs]
        )

    def cut_episodes(self, steps: int, on_cut: Callable[[int], None]) -> None:
        """End each episode after this many steps, and tell ``on_cut`` how many were ended so."""
        self._limit = steps, on_cut

    def _set_seed(self, seed: int | None) -> None:
        # Some engines take a seed only when they are built.
        seed = self._seed = whole_number("seed", seed, low=0)
        self.close()
        count = self.batch_size[0]
        seeds = [derive_seed(seed, "game", index) for index in range(count)]
        engine = self.task.open(seeds, self._engine_name, self._is_training)
        self.spaces = self._wanted or engine.spaces
        self._engine = engine if self.spaces == engine.spaces else FittedEngine(engine, self.spaces)
        self._process = os.getpid()
        self._frames = np.zeros((count, *self.spaces.frame), np.uint8)
        self._levels, self._lengths, self._scores = (np.zeros(count, kind) for kind in (np.int64, np.int64, float))
        self._needs_reset = np.ones(count, bool)
        self.is_closed = False

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        if self._engine is None:
            # A Collector closes its environment when it runs out, which is just when a task gets recorded.
            self._set_seed(derive_seed(self._seed, "reopened"))
        ids = self._selected(tensordict, "_reset")
        if len(ids):
            frames, levels = self._open_engine().reset(ids)
            self._frames = _with_rows(self._frames, ids, frames)
            if levels is not None:
                self._levels = _with_rows(self._levels, ids, levels.astype(np.int64))
            self._scores[ids] *= self._needs_reset[ids]  # A game that only lost a life goes on.
            self._needs_reset[ids], self._lengths[ids] = False, 0
        return self._output(*np.zeros((2, len(self._frames)), bool))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        engine = self._open_engine()
        ids = self._selected(tensordict, "_step")
        actions = tensordict.get("action").cpu().numpy()
        # The engines check none of this: they would play something else, or crash.
        if actions.shape != self.batch_size or actions.dtype.kind not in "iu":
            raise ValueError(
                f"The game takes integer actions {list(self.batch_size)}, not {actions.dtype} "
                f"{list(actions.shape)}. Sample them from a Categorical, not a OneHotCategorical."
            )
        if actions.min() < 0 or actions.max() >= self.spaces.actions:
            count = self.spaces.actions
            raise ValueError(f"The game's actions are 0 to {count - 1}, not {actions.min()} to {actions.max()}.")
        if self._needs_reset[ids].any():
            raise RuntimeError("A game has no episode under way. Call reset(), or use step_and_maybe_reset().")
        step = engine.step(ids, actions[ids])
        self._frames = _with_rows(self._frames, ids, step.frames)
        ended = step.terminated | step.truncated
        if self._limit:
            self._lengths[ids] += 1
            if (cut := (self._lengths[ids] >= self._limit[0]) & ~ended).any():
                self._limit[1](int(cut.sum()))
                ended = ended | cut
        self._needs_reset[ids] = ended
        self._scores[ids] += step.scores
        if len(over := ids[step.game_over]):
            self.scores.extend(self._scores[over].tolist())
            self._scores[over] = 0
        reward = _with_rows(np.zeros(len(actions), np.float32), ids, step.rewards)
        truncated = _with_rows(np.zeros(len(actions), bool), ids, ended & ~step.terminated)
        return self._output(self._needs_reset.copy(), truncated, reward=torch.from_numpy(reward).unsqueeze(1))

    def close(self, *, raise_if_closed: bool = False) -> None:
        if getattr(self, "_engine", None) is not None:
            self._open_engine().close()
        self._engine = None
        self.is_closed = True

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise RuntimeError("This environment is closed. reset() opens it again.")
        if self._process != os.getpid():
            raise RuntimeError("An engine's threads do not survive a fork. Make the environment in the child process.")
        return self._engine

    def _selected(self, tensordict: TensorDictBase | None, key: str) -> Array:
        mask = None if tensordict is None else tensordict.get(key, None)
        return np.arange(self.batch_size[0]) if mask is None else np.flatnonzero(mask.cpu().numpy())

    def _output(self, ended: Array, truncated: Array, **entries: torch.Tensor) -> TensorDictBase:
        done = torch.from_numpy(ended[:, None])
        entries |= {"pixels": torch.from_numpy(self._frames), "done": done}
        if self.task.has_levels:
            entries |= {"level": torch.from_numpy(self._levels), "terminated": done.clone()}
        else:
            cut = torch.from_numpy(truncated[:, None])
            entries |= {"truncated": cut, "terminated": done & ~cut}
        return to_device(TensorDict(entries, self.batch_size), self.device)


def _with_rows(old: Array, ids: Array, rows: Array) -> Array:
    """A new array, since tensors handed out earlier share the old one's memory."""
    if len(ids) == len(old):
        return rows
    new = old.copy("K")
    new[ids] = rows
    return new
