"""Your own game, network and method: python walk_through.py"""

import copy

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from fmal_torchrl import recipe
from fmal_torchrl.methods import MakeEnv, Method, Run


class Catch(gymnasium.Env):
    """A ball falls towards a paddle, for 1 or -1. A green ball comes with reversed controls."""

    observation_space = gymnasium.spaces.Box(0, 255, (5, 5, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, green: bool = False) -> None:
        self.green = green

    def reset(self, *, seed: int | None = None, options: None = None) -> tuple:
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(5, size=2)
        return self.frame(), {}

    def step(self, action: int) -> tuple:
        self.row, self.paddle = self.row + 1, np.clip(self.paddle + (1 - action if self.green else action - 1), 0, 4)
        landed = self.row == 4
        return self.frame(), landed * (1 if self.paddle == self.ball else -1), landed, False, {}

    def frame(self) -> np.ndarray:
        frame = np.zeros((5, 5, 3), np.uint8)
        frame[self.row, self.ball, int(self.green)] = frame[4, self.paddle, 2] = 255
        return frame


def cnn(shape: tuple[int, int, int]) -> nn.Module:
    return nn.Sequential(nn.Conv2d(shape[0], 16, 3, padding=1), nn.ReLU())


class LwF(Method):
    """Learning without forgetting: on the new task's states, stay near the policy from the end of the last."""

    options = {"weight": 0.1}

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.teacher, self.has_teacher = copy.deepcopy(run.actor), False

    def minibatch_terms(self, minibatch: TensorDictBase) -> dict[str, Tensor]:
        if not self.has_teacher:
            return {}
        with torch.no_grad():
            old = self.teacher.get_dist(minibatch)
        divergence = torch.distributions.kl_divergence(old, self.run.actor.get_dist(minibatch)).mean()
        return {"loss_lwf": self.run.options["weight"] * divergence}

    def remember(self, task: str, make_env: MakeEnv) -> None:
        self.teacher.load_state_dict(self.run.actor.state_dict())
        self.has_teacher = True


if __name__ == "__main__":
    tasks = [{"game": Catch, "green": green, "score_range": [-1, 1]} for green in (False, True)]
    for name, method in {"lwf": LwF, "fmal": "fmal", "specialists": "specialists"}.items():
        for seed in (0, 1):
            recipe.train(
                preset="minigrid", tasks=tasks, network=cnn, method=method, seed=seed, out=f"runs/catch/{name}{seed}",
                steps_per_task=20_000, **{"ppo.lr": 2e-3},
            )  # fmt: skip
    print(recipe.frame("runs/catch").query("kind == 'final'").pivot_table("mean", "method", "task"))
