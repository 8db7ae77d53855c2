"""Procgen, EnvPool's games and Gymnasium's as batched TorchRL environments, and their transforms."""

from torchrl.envs import RewardSum

from fmal_torchrl.envs.game_env import GameEnv
from fmal_torchrl.envs.making import make_envpool, make_procgen
from fmal_torchrl.envs.procgen.task import GAMES
from fmal_torchrl.envs.transforms import ScaleReward

__all__ = ["GAMES", "GameEnv", "RewardSum", "ScaleReward", "make_envpool", "make_procgen"]
