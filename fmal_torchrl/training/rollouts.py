"""Collecting rollouts with their advantages."""

from collections.abc import Generator

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.envs import Compose, RewardSum, Transform, TransformedEnv
from torchrl.objectives.value import GAE

from fmal_torchrl.config.schema import PPOConfig
from fmal_torchrl.envs.procgen import ProcgenEnv
from fmal_torchrl.envs.transforms import ScaleReward
from fmal_torchrl.frames import channels_last
from fmal_torchrl.models.networks import Agent
from fmal_torchrl.modules import fixed_weights

# A collector holds its batch twice, so it gathers a rollout in pieces of about this many steps.
_PIECE_STEPS = 32


class _TrainingEnv(TransformedEnv):
    def _reset_proc_data(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        """Procgen's reset returns every game's frame, which TorchRL would merge with the old ones byte by byte."""
        pixels = tensordict_reset.pop("pixels")
        others = None if tensordict is None else tensordict.exclude("pixels")
        return super()._reset_proc_data(others, tensordict_reset).set("pixels", pixels)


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
    agent: Agent, env: ProcgenEnv, scale: ScaleReward, config: PPOConfig, count: int
) -> Generator[tuple[TensorDictBase, Tensor]]:
    """Yields ``count`` rollouts ``[N, T]``, each with the raw returns of the episodes that ended in it.

    A rollout is overwritten by the next. The environment is closed at the end.
    """
    newest, steps = _NextObservations(), config.rollout_steps
    piece_steps = next(size for size in range(min(_PIECE_STEPS, steps), steps + 1) if steps % size == 0)
    collector = Collector(
        _TrainingEnv(env, Compose(RewardSum(), scale, newest)),
        agent.collecting_policy(),
        frames_per_batch=config.num_envs * piece_steps,
        total_frames=count * config.rollout_size,
        compact_obs=True,
        return_same_td=True,
        track_traj_ids=False,
        no_cuda_sync=True,  # The policy and the environment's outputs share a device and a stream.
        auto_register_policy_transforms=False,
    )
    pieces, rollout = iter(collector), None
    try:
        for _ in range(count):
            with fixed_weights(env.device):
                for start in range(0, steps, piece_steps):
                    piece = next(pieces)
                    if rollout is None:
                        # This is the collector's own buffer, so later pieces arrive in this layout.
                        piece.set("pixels", channels_last(piece["pixels"]))
                        rollout = _room_for(piece, steps)
                    rollout[:, start : start + piece_steps] = piece
                last_value = agent.value(newest.pixels)
            assert rollout is not None
            returns, newest.returns = torch.cat(newest.returns), []
            yield with_advantages(rollout, last_value, config), returns
    finally:
        collector.shutdown()


def _room_for(piece: TensorDictBase, steps: int) -> TensorDictBase:
    shaped = piece[:, :1].expand(len(piece), steps)
    return shaped.exclude("pixels").contiguous().set("pixels", channels_last(shaped["pixels"]))


def with_advantages(rollout: TensorDictBase, last_value: Tensor, config: PPOConfig) -> TensorDictBase:
    """A rollout ``[N, T]`` with GAE from the values recorded as it was played."""
    rollout = rollout.copy()
    rollout["next", "state_value"] = torch.cat([rollout["state_value"][:, 1:], last_value.unsqueeze(1)], 1)
    GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None, device=last_value.device)(rollout)
    return rollout
