"""Each method is a choice of what to add to PPO, what to keep of a task, and what to deliver."""

from fmal_torchrl.core.options import option
from fmal_torchrl.methods.base import MakeEnv, Method, Run

__all__ = ["MakeEnv", "Method", "Run", "option"]
