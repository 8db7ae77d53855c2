"""Environments for a user's own loop."""

from typing import Any

import torch

from fmal_torchrl.envs.game_env import GameEnv
from fmal_torchrl.envs.procgen.task import ProcgenTask
from fmal_torchrl.envs.tasks import OtherTask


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
) -> GameEnv:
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
    return GameEnv(ProcgenTask.checked(game, mode, num_levels, start_level), num_envs, seed, engine, device)


def make_envpool(
    name: str,
    *,
    num_envs: int = 1,
    seed: int = 0,
    training: bool = False,
    device: torch.device | str = "cpu",
    **arguments: Any,
) -> GameEnv:
    """Any EnvPool game with images and discrete actions, with uint8 ``pixels`` ``[N, C, H, W]``.

    Unlike EnvPool's own, a step after a reset is never a wasted one, and ``truncated`` marks a time-out.

    Args:
        name: EnvPool's ID, such as ``Breakout-v5``.
        num_envs: the number of games played side by side.
        seed: each game gets a stream of its own from it.
        training: for Atari, clip the rewards and end an episode with each life. ``env.scores`` stay raw and whole.
        device: where the outputs are put.
        arguments: passed to EnvPool.
    """
    return GameEnv(OtherTask.checked(f"envpool:{name}", **arguments), num_envs, seed, None, device, training=training)
