"""Reward scaling as in OpenAI's Procgen PPO."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Transform

from fmal_torchrl.core.checks import real_number


class ScaleReward(Transform):
    """Divides rewards by the running deviation of the discounted return, and clips them.

    Put ``RewardSum()`` before it, so that episode returns stay raw.

    Args:
        gamma: the discount of that return. OpenAI's PPO uses 0.99 here, though it learns with 0.999.
        clip: the largest magnitude of a scaled reward.
    """

    moments: Tensor

    def __init__(self, gamma: float = 0.99, clip: float = 10.0) -> None:
        super().__init__(in_keys=["reward"], out_keys=["reward"])
        self.gamma = real_number("gamma", gamma, 0, 1)
        self.clip = real_number("clip", clip)
        # The count, mean and variance of the returns so far, from a faint prior of variance one.
        self.register_buffer("moments", torch.tensor([1e-4, 0.0, 1.0], dtype=torch.float64))
        self._returns: Tensor | None = None

    def scaled(self, reward: Tensor, stepped: Tensor | slice = slice(None)) -> Tensor:
        """One step's rewards. Those of the games that were ``stepped`` join the statistics."""
        raw = reward.reshape(-1).double().cpu()
        if self._returns is None:
            self._returns = torch.zeros_like(raw)
        self._returns[stepped] = self.gamma * self._returns[stepped] + raw[stepped]
        self._observe(self._returns[stepped])
        deviation = (self.moments[2].item() + 1e-8) ** 0.5
        return (reward / deviation).clamp_(-self.clip, self.clip)

    def begin_episodes(self, games: Tensor | slice) -> None:
        if self._returns is not None:
            self._returns[games] = 0

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return next_tensordict.set("reward", self.scaled(next_tensordict.get("reward"), _rows(tensordict, "_step")))

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        self.begin_episodes(_rows(tensordict, "_reset"))
        return tensordict_reset

    def _observe(self, returns: Tensor) -> None:
        count, mean, variance = self.moments.tolist()
        new_variance, new_mean = map(float, torch.var_mean(returns, correction=0))
        weight = len(returns) / (count + len(returns))
        shift = new_mean - mean
        variance += weight * (new_variance - variance) + weight * (1 - weight) * shift**2
        self.moments.copy_(self.moments.new_tensor([count + len(returns), mean + weight * shift, variance]))


def _rows(tensordict: TensorDictBase, mask_key: str) -> Tensor | slice:
    mask = tensordict.get(mask_key, None)
    return slice(None) if mask is None else mask.reshape(-1).cpu()
