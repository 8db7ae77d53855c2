"""FMAL outside Procgen: a Gymnasium game with 24x24 frames, three one-hot actions and a network of its own.

The agent first learns to catch red balls, then to catch green ones with its controls reversed.

python recipes/custom_env.py [--rollouts N] [--seed N]
"""

import argparse
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import EnvBase, GymWrapper, SerialEnv, ToTensorImage, TransformedEnv
from torchrl.modules import ConvNet, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from fmal_torchrl import FeatureAttentionLoss, FMALLoss, TaskMemory, adapt_policy, episode_returns

CELLS, CELL_PIXELS = 4, 6
TASKS = ("plain", "reversed")


class FallingBall(gymnasium.Env[np.ndarray, int]):
    """A ball falls towards a paddle that moves left, stays or moves right. An episode is worth 1 or -1."""

    observation_space = gymnasium.spaces.Box(0, 255, (CELLS * CELL_PIXELS, CELLS * CELL_PIXELS, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, task: str) -> None:
        self.reversed = task == "reversed"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row, (self.column, self.paddle) = 0, self.np_random.integers(CELLS, size=2)
        return self._frame(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.paddle = np.clip(self.paddle + (1 - int(action) if self.reversed else int(action) - 1), 0, CELLS - 1)
        self.row += 1
        landed = self.row == CELLS - 1
        reward = 1.0 if self.paddle == self.column else -1.0
        return self._frame(), reward * landed, landed, False, {}

    def _frame(self) -> np.ndarray:
        cells = np.zeros((CELLS, CELLS, 3), np.uint8)
        cells[self.row, self.column, int(self.reversed)] = cells[-1, self.paddle, 2] = 255
        return cells.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)


def make_env(task: str) -> EnvBase:
    env = TransformedEnv(SerialEnv(8, lambda: GymWrapper(FallingBall(task))), ToTensorImage())
    env.set_seed(0)
    return env


def make_network(outputs: int) -> nn.Module:
    cnn = ConvNet(3, num_cells=[16, 16], kernel_sizes=[CELL_PIXELS, 3], strides=[CELL_PIXELS, 1], paddings=[0, 1])
    return nn.Sequential(cnn, nn.Linear(16 * CELLS**2, 64), nn.ReLU(), nn.Linear(64, outputs))


def report(label: str, policy: ProbabilisticActor) -> None:
    returns = (f"{task} {episode_returns(policy, make_env(task), 64).mean():+.2f}" for task in TASKS)
    print(f"{label}:", ", ".join(returns))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rollouts", type=int, default=15, help="of 400 steps, per task")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)

network = make_network(3)
actor = ProbabilisticActor(
    TensorDictModule(network, ["pixels"], ["logits"]),
    in_keys=["logits"],
    distribution_class=OneHotCategorical,
    return_log_prob=True,
)
critic = ValueOperator(make_network(1), in_keys=["pixels"])
advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, deactivate_vmap=True)
memory = TaskMemory(per_task=256)
loss = FMALLoss(ClipPPOLoss(actor, critic, normalize_advantage=True), FeatureAttentionLoss(actor), memory)
optimizer = torch.optim.Adam(loss.parameters(), lr=2e-3)

for task in TASKS:
    loss.current_task = task
    nn.init.orthogonal_(network[-1].weight, 0.01)  # The old policy would be too sure of itself to explore.
    env = make_env(task)
    collector = Collector(
        env, actor, frames_per_batch=400, total_frames=400 * args.rollouts, auto_register_policy_transforms=False
    )
    for rollout in collector:
        with torch.no_grad():
            samples = advantage(rollout).reshape(-1)
        for _ in range(4):
            for rows in torch.randperm(len(samples)).split(100):
                terms = loss(samples[rows])
                optimizer.zero_grad()
                sum(value for name, value in terms.items() if name.startswith("loss")).backward()
                optimizer.step()
    memory.record(actor, env, task)
    env.close()
    report(f"after {task}", actor)

report("adapted", adapt_policy(actor, memory))
