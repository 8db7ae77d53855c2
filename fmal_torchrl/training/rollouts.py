"""Collecting rollouts with their advantages."""

from collections.abc import Generator

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.envs import Compose, EnvBase, RewardSum, Transform, TransformedEnv
from torchrl.objectives.value import GAE

from fmal_torchrl.config import PPOConfig
from fmal_torchrl.envs.transforms import ScaleReward
from fmal_torchrl.episodes import fixed_weights
from fmal_torchrl.frames import channels_last
from fmal_torchrl.models.networks import Agent


class _NextObservations(Transform):
    """Keeps the two things that a compact collector drops: the newest frame, and finished episodes' returns."""

    def __init__(self) -> None:
        super().__init__()
        self.pixels = torch.empty(0)
        self.returns: list[Tensor] = []

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        self.pixels = next_tensordict.get("pixels")
        self.returns.append(next_tensordict.get("episode_reward")[next_tensordict.get("done")])
        return next_tensordict


def collect_rollouts(
    agent: Agent, env: EnvBase, scale: ScaleReward, config: PPOConfig, count: int
) -> Generator[tuple[TensorDictBase, Tensor], None, None]:
    """Yields ``count`` rollouts ``[N, T]``, each with the raw returns of the episodes that ended in it.

    A rollout is overwritten by the next. The environment is closed at the end.
    """
    newest = _NextObservations()
    collector = Collector(
        TransformedEnv(env, Compose(RewardSum(), scale, newest)),
        agent.collecting_policy(),
        frames_per_batch=config.rollout_size,
        total_frames=count * config.rollout_size,
        compact_obs=True,
        return_same_td=True,
        track_traj_ids=False,
        no_cuda_sync=True,  # The policy and the environment's outputs share a device and a stream.
        auto_register_policy_transforms=False,
    )
    batches = iter(collector)
    try:
        for _ in range(count):
            with fixed_weights(env.device):
                rollout = next(batches)
                last_value = agent.value(newest.pixels)
            # This is the collector's own buffer, so later rollouts arrive in this layout.
            rollout.set("pixels", channels_last(rollout["pixels"]))
            returns, newest.returns = torch.cat(newest.returns), []
            yield with_advantages(rollout, last_value, config), returns
    finally:
        collector.shutdown()


def with_advantages(rollout: TensorDictBase, last_value: Tensor, config: PPOConfig) -> TensorDictBase:
    """A rollout ``[N, T]`` with GAE from the values recorded as it was played."""
    rollout = rollout.copy()
    rollout["next", "state_value"] = torch.cat([rollout["state_value"][:, 1:], last_value.unsqueeze(1)], 1)
    GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None, device=last_value.device)(rollout)
    return rollout
