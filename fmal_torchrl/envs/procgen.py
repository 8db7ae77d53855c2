"""Procgen as a batched TorchRL environment."""

import os
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from fmal_torchrl.checks import whole_number
from fmal_torchrl.envs.engines import ENGINES, Array, Engine, engine_name
from fmal_torchrl.envs.games import Task
from fmal_torchrl.frames import to_device
from fmal_torchrl.models.networks import NUM_ACTIONS
from fmal_torchrl.seeding import derive_seed


class ProcgenEnv(EnvBase):
    """A batch of one task's games; see :func:`make_procgen`."""

    batch_locked = True
    can_skip_games = True  # It honours a "_step" mask.

    def __init__(
        self,
        task: Task,
        num_envs: int,
        seed: int,
        engine: str | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        num_envs = whole_number("num_envs", num_envs)
        super().__init__(device=device, batch_size=[num_envs])
        self.task = task
        self.observation_spec = Composite(
            pixels=Bounded(0, 255, (num_envs, 3, 64, 64), dtype=torch.uint8),
            level=Unbounded((num_envs,), dtype=torch.int64),
            shape=[num_envs],
        )
        self.action_spec = Categorical(NUM_ACTIONS, (num_envs,))
        self.reward_spec = Unbounded((num_envs, 1))
        self.done_spec = Categorical(2, (num_envs, 1), dtype=torch.bool)
        self._engine_class = ENGINES[engine_name(engine)]
        self._engine: Engine | None = None
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        # Both engines take a seed only when they are built.
        seed = self._seed = whole_number("seed", seed, low=0)
        self.close()
        count = self.batch_size[0]
        seeds = [derive_seed(seed, "game", index) for index in range(count)]
        self._engine = self._engine_class(self.task, seeds, torch.get_num_threads())
        self._process = os.getpid()
        self._frames = np.zeros((count, 64, 64, 3), np.uint8)
        self._levels = np.zeros(count, np.int64)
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
            self._levels = _with_rows(self._levels, ids, levels.astype(np.int64))
            self._needs_reset[ids] = False
        return self._output(np.zeros_like(self._needs_reset))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        engine = self._open_engine()
        ids = self._selected(tensordict, "_step")
        actions = tensordict.get("action").cpu().numpy()
        # The engines check none of this: they would play something else, or crash.
        if actions.shape != self.batch_size or actions.dtype.kind not in "iu":
            raise ValueError(
                f"Procgen takes integer actions {list(self.batch_size)}, not {actions.dtype} "
                f"{list(actions.shape)}. Sample them from a Categorical, not a OneHotCategorical."
            )
        if actions.min() < 0 or actions.max() >= NUM_ACTIONS:
            raise ValueError(f"Procgen's actions are 0 to {NUM_ACTIONS - 1}, not {actions.min()} to {actions.max()}.")
        if self._needs_reset[ids].any():
            raise RuntimeError("A game has no episode under way. Call reset(), or use step_and_maybe_reset().")
        frames, rewards, ended = engine.step(ids, actions[ids])
        self._frames = _with_rows(self._frames, ids, frames)
        self._needs_reset[ids] = ended
        reward = _with_rows(np.zeros(len(actions), np.float32), ids, rewards)
        return self._output(self._needs_reset.copy(), reward=torch.from_numpy(reward).unsqueeze(1))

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

    def _output(self, ended: Array, **entries: torch.Tensor) -> TensorDictBase:
        done = torch.from_numpy(ended).unsqueeze(1)
        entries |= {
            "pixels": torch.from_numpy(self._frames).permute(0, 3, 1, 2),
            "level": torch.from_numpy(self._levels),
            "done": done,
            "terminated": done.clone(),
        }
        return to_device(TensorDict(entries, self.batch_size), self.device)


def make_procgen(
    game: str,
    *,
    num_envs: int = 1,
    mode: str = "easy",
    num_levels: int = 0,
    start_level: int = 0,
    seed: int = 0,
    engine: str | None = None,
    device: torch.device | str = "cpu",
) -> ProcgenEnv:
    """A batched Procgen environment with uint8 ``pixels`` ``[N, 3, 64, 64]``, ``level``, and raw rewards.

    Actions are integers from 0 to 14. A time-out counts as ``terminated``, as in Procgen's own results.

    Args:
        game: one of :data:`GAMES`, which also lists each game's modes.
        num_envs: the number of games played side by side.
        mode: ``easy``, ``hard``, or for some games ``extreme``, ``memory`` or ``exploration``.
        num_levels: the number of levels from ``start_level`` on, or 0 for all.
        start_level: the first level.
        seed: decides which level each episode gets.
        engine: ``envpool`` or ``openai``; by default that of ``FMAL_ENGINE``, or ``envpool``.
        device: where the outputs are put. The games themselves run on ``torch.get_num_threads()`` CPU threads.
    """
    return ProcgenEnv(Task.checked(game, mode, num_levels, start_level), num_envs, seed, engine, device)


def _with_rows(old: Array, ids: Array, rows: Array) -> Array:
    """A new array, since tensors handed out earlier share the old one's memory."""
    if len(ids) == len(old):
        return rows
    new = old.copy()
    new[ids] = rows
    return new
