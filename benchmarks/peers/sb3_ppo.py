"""Stable-Baselines3's PPO."""

from typing import Any

import gymnasium
import numpy as np
import work
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

args = work.arguments()
settings = work.WORKS[args.work]


class Pool(VecEnv):
    set_attr = env_method = close = None

    def __init__(self) -> None:
        self.games, frames = work.pool(settings), gymnasium.spaces.Box(0, 255, settings.frame, np.uint8)
        super().__init__(settings.num_envs, frames, self.games.action_space)

    def reset(self) -> np.ndarray:
        return work.image(self.games.reset()[0])

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> tuple[Any, ...]:
        return *work.step(self.games, self.actions), [{}] * self.num_envs

    def get_attr(self, *_: Any) -> list[None]:
        return [None] * settings.num_envs

    env_is_wrapped = get_attr


class Features(work.Trunk):
    features_dim = settings.hidden_units

    def __init__(self, _: gymnasium.Space) -> None:
        super().__init__(args)


PPO(
    "CnnPolicy",
    Pool() if settings.game else DummyVecEnv([work.Rain] * settings.num_envs),
    n_steps=settings.rollout_steps,
    batch_size=settings.minibatch,
    n_epochs=settings.epochs,
    clip_range_vf=0.2,
    ent_coef=0.01,
    policy_kwargs={"features_extractor_class": Features, "net_arch": [], "ortho_init": False}
    | {"optimizer_kwargs": {"fused": True}},
    device="cpu",
).learn(args.total_timesteps)
work.report(args)
