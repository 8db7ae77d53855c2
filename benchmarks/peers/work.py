"""The games, networks and stopwatch that all peers share. It runs in their environments, without fmal_torchrl."""

import argparse
import os
import time
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook


@dataclass(frozen=True)
class Work:
    game: str
    frame: tuple[int, int, int]
    num_envs: int
    rollout_steps: int
    epochs: int
    minibatch: int
    hidden_units: int = 256


WORKS = {
    "procgen": Work("StarpilotEasy-v0", (3, 64, 64), 64, 64, 3, 2048),
    "minigrid": Work("MiniGrid-DoorKey-5x5-v0", (3, 7, 7), 32, 64, 4, 256, 128),
    "gym": Work("", (3, 64, 64), 64, 64, 2, 256),
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--work", choices=WORKS, default="procgen")
    parser.add_argument("--total-timesteps", type=int, required=True)
    parser.add_argument("--bf16", action="store_true", help="no peer offers this on a CPU, but a user's network can")
    return parser.parse_args()


def pool(work: Work) -> Any:
    import envpool

    return envpool.make_gymnasium(work.game, num_envs=work.num_envs, num_threads=len(os.sched_getaffinity(0)))


def step(games: Any, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Frames, rewards and ends. A game that ended begins its next episode at once."""
    seen, rewards, terminated, truncated, _ = games.step(np.asarray(actions).reshape(-1))
    frames, ended = image(seen), terminated | truncated
    if ended.any():
        frames[ended] = image(games.reset(np.flatnonzero(ended))[0])
    return frames, rewards, ended


def image(seen: Any) -> np.ndarray:
    return seen["image"].transpose(0, 3, 1, 2) if isinstance(seen, dict) else seen


class Rain(gymnasium.Env):
    """A game in plain Python: a bucket catches a falling drop."""

    observation_space = gymnasium.spaces.Box(0, 255, (3, 64, 64), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.height, (self.drop, self.bucket) = 0, self.np_random.integers(56, size=2).tolist()
        return self.frame(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.height, self.bucket = self.height + 1, min(max(self.bucket + int(action) - 1, 0), 56)
        landed = self.height == 56
        return self.frame(), float(landed and abs(self.drop - self.bucket) < 6), landed, False, {}

    def frame(self) -> np.ndarray:
        frame = np.zeros((3, 64, 64), np.uint8)
        frame[2, self.height : self.height + 4, self.drop : self.drop + 4] = 255
        frame[0, 60:, self.bucket : self.bucket + 8] = 255
        return frame


class Block(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(*(each for _ in range(2) for each in (nn.ReLU(), nn.Conv2d(width, width, 3, padding=1))))

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class OneHot(nn.Module):
    cells = torch.cartesian_prod(torch.arange(11), torch.arange(6), torch.arange(3))
    table = torch.cat([nn.functional.one_hot(numbers) for numbers in cells.T], 1).float()

    def forward(self, x: Tensor) -> Tensor:
        kind, colour, state = (255 * x).round().long().unbind(1)
        return nn.functional.embedding(18 * kind + 3 * colour + state, self.table).permute(0, 3, 1, 2)


def layers(work: str) -> list[nn.Module]:
    """The CNNs of network=impala, minigrid and small."""
    if work == "procgen":
        stages = [
            (nn.Conv2d(inputs, width, 3, padding=1), nn.MaxPool2d(3, 2, 1), Block(width), Block(width))
            for inputs, width in ((3, 16), (16, 32), (32, 32))
        ]
        return [*(layer for stage in stages for layer in stage), nn.ReLU()]
    shapes = [(20, 16, 2), (16, 32, 2)] if work == "minigrid" else [(3, 16, 4, 4), (16, 32, 3, 2, 1), (32, 32, 3, 1, 1)]
    return [OneHot()] * (work == "minigrid") + [each for shape in shapes for each in (nn.Conv2d(*shape), nn.ReLU(True))]


def impala(frame: tuple[int, int, int]) -> nn.Module:
    return nn.Sequential(*layers("procgen"))


class Trunk(nn.Module):
    """Frames in [0, 1] to hidden units, channels-last. It counts the samples that it is trained on."""

    began = ended = trained = 0

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        work, cnn, self.bf16 = WORKS[args.work], nn.Sequential(*layers(args.work)), args.bf16
        features = cnn(torch.zeros(1, *work.frame)).numel()
        self.body = cnn.extend([nn.Flatten(), nn.Linear(features, work.hidden_units), nn.ReLU()])
        self.to(memory_format=torch.channels_last)
        register_optimizer_step_post_hook(lambda *_: setattr(Trunk, "ended", time.perf_counter()))

    def forward(self, frames: Tensor) -> Tensor:
        if not Trunk.began and len(frames) > 1:
            torch.set_num_threads(len(os.sched_getaffinity(0)))  # Some peers lower it to one.
            Trunk.began = time.perf_counter()
        Trunk.trained += len(frames) * (bool(Trunk.began) and torch.is_grad_enabled())
        with torch.autocast("cpu", enabled=self.bf16):
            return self.body(frames.contiguous(memory_format=torch.channels_last)).float()


def report(args: argparse.Namespace) -> None:
    """The rate from the first action to the last optimiser step. A peer that did less than the work fails here."""
    steps = Trunk.trained // WORKS[args.work].epochs
    if steps < args.total_timesteps:
        raise SystemExit(f"Trained on {steps} steps, and not {args.total_timesteps}.")
    print(f"SPS: {steps / (Trunk.ended - Trunk.began):.1f}")
