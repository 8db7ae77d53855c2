"""Unbiased episode returns."""

import math

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase

from fmal_torchrl.checks import whole_number
from fmal_torchrl.episodes import play_round
from fmal_torchrl.seeding import private_random_stream


def episode_returns(
    policy: TensorDictModuleBase, env: EnvBase, episodes: int = 128, *, seed: int = 0, greedy: bool = False
) -> Tensor:
    """The returns of at least ``episodes`` whole episodes, the same number from each environment.

    This resets ``env``, and sums its rewards as they come: pass one without reward scaling. Actions are
    sampled unless ``greedy``, from ``seed`` and not from torch's global random stream.
    """
    num_envs = env.batch_size.numel()
    returns = torch.zeros(math.ceil(whole_number("episodes", episodes) / num_envs), num_envs, dtype=torch.float64)
    with private_random_stream(seed):
        for round_returns in returns:
            for step, playing in play_round(policy, env, greedy=greedy):
                round_returns[playing] += step["next", env.reward_key].reshape(-1).cpu()[playing]
    return returns.flatten()
