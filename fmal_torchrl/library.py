"""The names that ``fmal_torchrl`` offers."""

from fmal_torchrl.fitting.adaptation import adapt_policy
from fmal_torchrl.fitting.consolidation import consolidate_policy
from fmal_torchrl.fitting.evaluation import episode_returns
from fmal_torchrl.fitting.gradient_projection import AGEM, GEM
from fmal_torchrl.memory.experts import ExpertMemory
from fmal_torchrl.memory.importance import PathIntegral, output_sensitivity
from fmal_torchrl.memory.recording import draw_states
from fmal_torchrl.memory.reservoirs import StateReservoir, UnrollReservoir
from fmal_torchrl.memory.task_memory import TaskMemory
from fmal_torchrl.memory.weight_memory import FisherMemory, WeightMemory
from fmal_torchrl.models.columns import ProgressiveNetwork
from fmal_torchrl.models.packnet import PackNet
from fmal_torchrl.models.policy_file import load_policy
from fmal_torchrl.objectives.attention import attention_distance, attention_map
from fmal_torchrl.objectives.clear import CLEARLoss
from fmal_torchrl.objectives.composed import AddedLoss
from fmal_torchrl.objectives.distillation import DistillationLoss
from fmal_torchrl.objectives.feature_attention import FeatureAttentionLoss
from fmal_torchrl.objectives.feature_matching import FeatureMatchingLoss
from fmal_torchrl.objectives.fmal import FMALLoss
from fmal_torchrl.objectives.inspection import describe_layer
from fmal_torchrl.objectives.logit_matching import LogitMatchingLoss
from fmal_torchrl.objectives.teacher import TeacherLoss
from fmal_torchrl.objectives.weight_penalty import EWCLoss, WeightPenaltyLoss

__all__ = [
    "AGEM",
    "GEM",
    "AddedLoss",
    "CLEARLoss",
    "DistillationLoss",
    "EWCLoss",
    "ExpertMemory",
    "FMALLoss",
    "FeatureAttentionLoss",
    "FeatureMatchingLoss",
    "FisherMemory",
    "LogitMatchingLoss",
    "PackNet",
    "PathIntegral",
    "ProgressiveNetwork",
    "StateReservoir",
    "TaskMemory",
    "TeacherLoss",
    "UnrollReservoir",
    "WeightMemory",
    "WeightPenaltyLoss",
    "adapt_policy",
    "attention_distance",
    "attention_map",
    "consolidate_policy",
    "describe_layer",
    "draw_states",
    "episode_returns",
    "load_policy",
    "output_sensitivity",
]
