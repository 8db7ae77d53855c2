"""Collecting rollouts with their advantages."""

from collections.abc import Generator
from contextlib import closing

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.objectives.value import GAE

from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.core.frames import blank_rows
from fmal_torchrl.core.modules import evaluating, fixed_weights
from fmal_torchrl.envs.game_env import GameEnv
from fmal_torchrl.envs.transforms import ScaleReward
from fmal_torchrl.models.agent import Agent


def collect_rollouts(
    agent: Agent, env: GameEnv, scale: ScaleReward, config: PPOConfig, count: int
) -> Generator[tuple[TensorDictBase, Tensor]]:
    """Yields ``count`` rollouts ``[N, T]``, each with the raw scores of the games that ended in it.

    A rollout is overwritten by the next. The environment is closed at the end.
    """
    with closing(env):
        with torch.no_grad(), evaluating(agent):
            first = env.reset()["pixels"]
            like = TensorDict(agent.act(first) | {"pixels": first}, env.batch_size)
        acted = blank_rows(like, config.rollout_size).reshape(config.num_envs, config.rollout_steps)
        for _ in range(count):
            with fixed_weights(env.device), evaluating(agent):
                rollout = _play(agent, env, acted, scale if config.scale_rewards else None)
            GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None, device=env.device)(rollout)
            yield rollout, torch.tensor(env.scores)
            env.scores.clear()


def _play(agent: Agent, env: GameEnv, acted: TensorDictBase, scale: ScaleReward | None) -> TensorDictBase:
    """Fills ``acted`` and adds what followed each step. This is a plain loop because a Collector's steps cost more."""

    def value(frames: np.ndarray) -> Tensor:
        return agent.value(torch.from_numpy(frames).to(env.device))

    games, everyone, columns = env.games, np.arange(len(acted)), dict(acted.items())
    reward, ended, truncated, level = (np.zeros(acted.shape, kind) for kind in (np.float32, bool, bool, np.int64))
    following = torch.zeros_like(columns["state_value"])
    for time in range(acted.shape[1]):
        pixels = torch.from_numpy(games.frames).to(env.device)
        for key, values in (agent.act(pixels) | {"pixels": pixels}).items():
            columns[key][:, time] = values
        raw, truncated[:, time] = games.step(everyone, columns["action"][:, time].cpu().numpy())
        reward[:, time] = scale.scaled(torch.from_numpy(raw)).numpy() if scale else raw
        level[:, time], ended[:, time] = games.levels, games.ended
        if len(cut := everyone[truncated[:, time]]):
            following[cut, time] = value(games.frames[cut])
        if len(over := everyone[games.ended]):
            games.reset(over)
            if scale:
                scale.begin_episodes(torch.from_numpy(over))
    seen = env.ends(*np.zeros((2, *acted.shape), bool)) | ({"level": level} if env.task.has_levels else {})
    after = env.ends(ended, truncated) | {"reward": reward[..., None]}
    rollout = acted.copy().update(TensorDict(seen | {"next": after}, acted.shape).to(env.device))
    next_value = torch.cat([columns["state_value"][:, 1:], value(games.frames).unsqueeze(1)], 1)
    was_cut = torch.from_numpy(truncated[..., None]).to(env.device)
    return rollout.set(("next", "state_value"), following.where(was_cut, next_value))
