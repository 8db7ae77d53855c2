"""Unbiased episode returns."""

import math

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase

from fmal_torchrl.core.checks import whole_number
from fmal_torchrl.core.episodes import MAX_EPISODE_STEPS, acting, action_of, play_round, warn_of_cut
from fmal_torchrl.core.frames import take
from fmal_torchrl.core.seeding import private_random_stream
from fmal_torchrl.envs.game_env import GameEnv


def episode_returns(
    policy: TensorDictModuleBase, env: EnvBase, episodes: int = 128, *, seed: int = 0, greedy: bool = False
) -> Tensor:
    """The returns of at least ``episodes`` whole episodes, the same number from each environment.

    This resets ``env``, and sums its rewards as they come: pass one without reward scaling. Actions are
    sampled unless ``greedy``, from ``seed`` and not from torch's global random stream.
    """
    rounds = math.ceil(whole_number("episodes", episodes) / env.batch_size.numel())
    is_bare = type(env) is GameEnv and policy.in_keys == ["pixels"]
    with private_random_stream(seed):
        return torch.cat([(_bare_round if is_bare else _round)(policy, env, greedy) for _ in range(rounds)])


def _round(policy: TensorDictModuleBase, env: EnvBase, greedy: bool) -> Tensor:
    returns = torch.zeros(env.batch_size.numel(), dtype=torch.float64)

    def add_rewards(time: int, step: TensorDictBase, playing: Tensor) -> None:
        returns[playing] += step["next", env.reward_key].reshape(-1).cpu()[playing]

    play_round(policy, env, add_rewards, greedy=greedy)
    return returns


def _bare_round(policy: TensorDictModuleBase, env: GameEnv, greedy: bool) -> Tensor:
    """The same on arrays. Most steps of a round have few games left, and a TorchRL step costs more than those."""
    env.reset()
    games, playing, returns = env.games, np.arange(env.batch_size[0]), np.zeros(env.batch_size)
    with acting(policy, greedy) as device:
        for _ in range(MAX_EPISODE_STEPS):
            pixels = take(torch.from_numpy(games.frames), torch.from_numpy(playing)).to(device)
            chosen = action_of(policy, TensorDict({"pixels": pixels}, [len(playing)]), "action").cpu().numpy()
            actions = np.zeros((len(returns), *chosen.shape[1:]), chosen.dtype)
            actions[playing] = chosen
            returns += games.step(playing, actions)[0]
            ended = games.ended[playing]
            games.reset(playing[ended])
            if not len(playing := playing[~ended]):
                break
        else:
            warn_of_cut(len(playing))
    return torch.from_numpy(returns)
