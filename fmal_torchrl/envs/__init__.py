"""Procgen as a batched TorchRL environment, and its transforms."""

from torchrl.envs import RewardSum

from fmal_torchrl.envs.games import GAMES
from fmal_torchrl.envs.procgen import ProcgenEnv, make_procgen
from fmal_torchrl.envs.transforms import ScaleReward

__all__ = ["GAMES", "ProcgenEnv", "RewardSum", "ScaleReward", "make_procgen"]
