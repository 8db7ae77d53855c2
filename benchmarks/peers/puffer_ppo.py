"""PufferLib's PPO, with Adam and uniform sampling. It accumulates gradients over chunks that fit the cache."""

import sys
from typing import Any

import gymnasium
import numpy as np
import pufferlib
import work
from pufferlib import pufferl
from torch import Tensor, nn

args = work.arguments()
settings = work.WORKS[args.work]


class Pool(pufferlib.PufferEnv):
    num_agents = settings.num_envs

    def __init__(self) -> None:
        self.games = work.pool(settings)
        self.single_observation_space = gymnasium.spaces.Box(0, 255, settings.frame, np.uint8)
        self.single_action_space = gymnasium.spaces.Discrete(self.games.action_space.n)
        super().__init__()

    def reset(self, seed: int | None = None) -> tuple[Any, ...]:
        self.observations = self.games.reset()[0]
        return self.observations, []

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        self.observations, self.rewards, self.terminals = work.step(self.games, actions)
        return self.observations, self.rewards, self.terminals, self.truncations, []


class Policy(nn.Module):
    def __init__(self, actions: int) -> None:
        super().__init__()
        self.trunk = work.Trunk(args)
        self.policy, self.value = nn.Linear(settings.hidden_units, actions), nn.Linear(settings.hidden_units, 1)

    def forward(self, frames: Tensor, state: Any = None) -> tuple[Tensor, Tensor]:
        hidden = self.trunk(frames / 255)
        return self.policy(hidden), self.value(hidden)

    forward_eval = forward


del sys.argv[1:]
config = pufferl.load_config("default")["train"] | {
    **{"env": "pool", "device": "cpu", "optimizer": "adam", "learning_rate": 5e-4, "prio_alpha": 0},
    **{"bptt_horizon": settings.rollout_steps, "update_epochs": settings.epochs},
    **{"minibatch_size": settings.minibatch, "max_minibatch_size": 256, "total_timesteps": args.total_timesteps},
}
games = Pool()
trainer = pufferl.PuffeRL(config, games, Policy(games.single_action_space.n))
try:
    while trainer.global_step < args.total_timesteps:
        trainer.evaluate()
        trainer.train()
finally:
    trainer.utilization.stop()
work.report(args)
