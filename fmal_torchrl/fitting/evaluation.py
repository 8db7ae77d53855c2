"""Unbiased episode returns."""

import math

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase

from fmal_torchrl.core.checks import whole_number
from fmal_torchrl.core.episodes import play_round
from fmal_torchrl.core.seeding import private_random_stream


def episode_returns(
    policy: TensorDictModuleBase, env: EnvBase, episodes: int = 128, *, seed: int = 0, greedy: bool = False
) -> Tensor:
    """The returns of at least ``episodes`` whole episodes, the same number from each environment.

    This resets ``env``, and sums its rewards as they come: pass one without reward scaling. Actions are
    sampled unless ``greedy``, from ``seed`` and not from torch's global random stream.
    """
    num_envs = env.batch_size.numel()
    rounds = math.ceil(whole_number("episodes", episodes) / num_envs)
    returns: list[Tensor] = []

    def add_rewards(time: int, step: TensorDictBase, playing: Tensor) -> None:
        returns[-1][playing] += step["next", env.reward_key].reshape(-1).cpu()[playing]

    with private_random_stream(seed):
        for _ in range(rounds):
            returns.append(torch.zeros(num_envs, dtype=torch.float64))
            play_round(policy, env, add_rewards, greedy=greedy)
    return torch.cat(returns)
