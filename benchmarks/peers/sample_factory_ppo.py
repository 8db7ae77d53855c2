"""Sample Factory's PPO, in the serial and synchronous mode that does the same work."""

from typing import Any

import gymnasium
import numpy as np
import work
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.model.encoder import Encoder
from sample_factory.train import run_rl
from torch import Tensor

args = work.arguments()
settings = work.WORKS[args.work]


class Pool(gymnasium.Env):
    num_agents = settings.num_envs

    def __init__(self, *_: Any, **__: Any) -> None:
        self.games = work.pool(settings)
        self.observation_space = gymnasium.spaces.Box(0, 255, settings.frame, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(self.games.action_space.n)

    def reset(self, **_: Any) -> tuple[Any, ...]:
        return self.games.reset()[0], {}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        frames, rewards, ended = work.step(self.games, actions)
        return frames, rewards, ended, np.zeros_like(ended), {}


class Features(Encoder):
    def __init__(self, cfg: Any, _: gymnasium.Space) -> None:
        super().__init__(cfg)
        self.trunk = work.Trunk(args)

    def forward(self, seen: dict[str, Tensor]) -> Tensor:
        return self.trunk(seen["obs"])

    def get_out_size(self) -> int:
        return settings.hidden_units


register_env("pool", Pool)
global_model_factory().register_encoder_factory(Features)
options = {
    **{"env": "pool", "device": "cpu", "serial_mode": True, "async_rl": False, "batched_sampling": True},
    **{"num_workers": 1, "num_envs_per_worker": 1, "worker_num_splits": 1, "use_rnn": False, "recurrence": 1},
    **{"rollout": settings.rollout_steps, "batch_size": settings.minibatch, "num_epochs": settings.epochs},
    "num_batches_per_epoch": settings.num_envs * settings.rollout_steps // settings.minibatch,
    **{
        "obs_scale": 255,
        "normalize_input": False,
        "policy_initialization": "torch_default",
        "set_workers_cpu_affinity": False,
    },
    **{"train_for_env_steps": args.total_timesteps - 1, "restart_behavior": "overwrite"},
}
if __name__ == "__main__":
    words = [f"--{key}={value}" for key, value in options.items()]
    run_rl(parse_full_cfg(parse_sf_args(words)[0], words))
    work.report(args)
