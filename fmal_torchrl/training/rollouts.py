"""Collecting rollouts with their advantages."""

from collections.abc import Callable, Generator

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.envs import Compose, Transform, TransformedEnv
from torchrl.objectives.value import GAE

from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.core.frames import blank_rows, channels_last
from fmal_torchrl.core.modules import evaluating, fixed_weights
from fmal_torchrl.envs.game_env import GameEnv
from fmal_torchrl.envs.transforms import ScaleReward
from fmal_torchrl.models.agent import Agent

# A collector holds its batch twice, so it gathers a rollout in pieces of about this many steps.
_PIECE_STEPS = 32


class _TrainingEnv(TransformedEnv):
    def _reset_proc_data(self, tensordict: TensorDictBase | None, tensordict_reset: TensorDictBase) -> TensorDictBase:
        """A GameEnv's reset returns every game's frame, which TorchRL would merge with the old ones byte by byte."""
        pixels = tensordict_reset.pop("pixels")
        others = None if tensordict is None else tensordict.exclude("pixels")
        return super()._reset_proc_data(others, tensordict_reset).set("pixels", pixels)


class _LastFrames(Transform):
    """Makes up for the frames that a compact collector drops: the newest, and the last of a truncated episode."""

    def __init__(self, value: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._value, self.pixels = value, torch.empty(0)
        self.truncated_values: list[Tensor] = []

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        self.pixels = next_tensordict.get("pixels")
        if (truncated := next_tensordict.get("truncated", None)) is not None:
            self.truncated_values.append(values := truncated.float())
            if len(games := truncated.nonzero()[:, 0]):
                values[games] = self._value(self.pixels[games])
        return next_tensordict


def collect_rollouts(
    agent: Agent, env: GameEnv, scale: ScaleReward, config: PPOConfig, count: int
) -> Generator[tuple[TensorDictBase, Tensor]]:
    """Yields ``count`` rollouts ``[N, T]``, each with the raw scores of the games that ended in it.

    A rollout is overwritten by the next. The environment is closed at the end.
    """
    last, steps = _LastFrames(agent.value), config.rollout_steps
    piece_steps = next(size for size in range(min(_PIECE_STEPS, steps), steps + 1) if steps % size == 0)
    collector = Collector(
        _TrainingEnv(env, Compose(scale, last) if config.scale_rewards else last),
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
            with fixed_weights(env.device), evaluating(agent):
                for start in range(0, steps, piece_steps):
                    piece = next(pieces)
                    if rollout is None:
                        # This is the collector's own buffer, so later pieces arrive in this layout.
                        piece.set("pixels", channels_last(piece["pixels"]))
                        rollout = blank_rows(piece[:, 0], config.rollout_size).reshape(config.num_envs, steps)
                    rollout[:, start : start + piece_steps] = piece
                last_value = agent.value(last.pixels)
            assert rollout is not None
            yield with_advantages(rollout, last_value, last.truncated_values, config), torch.tensor(env.scores)
            env.scores.clear()
            last.truncated_values.clear()
    finally:
        collector.shutdown()


def with_advantages(
    rollout: TensorDictBase, last_value: Tensor, truncated_values: list[Tensor], config: PPOConfig
) -> TensorDictBase:
    """A rollout ``[N, T]`` with GAE from the values recorded as it was played."""
    rollout = rollout.copy()
    following = torch.cat([rollout["state_value"][:, 1:], last_value.unsqueeze(1)], 1)
    if truncated_values:
        following = torch.stack(truncated_values, 1).where(rollout["next", "truncated"], following)
    rollout["next", "state_value"] = following
    GAE(gamma=config.gamma, lmbda=config.gae_lambda, value_network=None, device=last_value.device)(rollout)
    return rollout
