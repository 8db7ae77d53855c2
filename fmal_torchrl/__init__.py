"""Feature Map Attention Loss (FMAL) for continual reinforcement learning in TorchRL."""

from fmal_torchrl.memory.task_memory import TaskMemory
from fmal_torchrl.models.policy_file import load_policy
from fmal_torchrl.objectives.attention import attention_distance, attention_map
from fmal_torchrl.objectives.feature_attention import FeatureAttentionLoss
from fmal_torchrl.objectives.fmal import FMALLoss
from fmal_torchrl.objectives.logit_matching import LogitMatchingLoss
from fmal_torchrl.training.adaptation import adapt_policy
from fmal_torchrl.training.evaluation import episode_returns

__all__ = [
    "FMALLoss",
    "FeatureAttentionLoss",
    "LogitMatchingLoss",
    "TaskMemory",
    "adapt_policy",
    "attention_distance",
    "attention_map",
    "episode_returns",
    "load_policy",
]
