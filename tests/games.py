"""Gymnasium games whose right answers are known."""

import gymnasium
import numpy as np
from gymnasium import spaces
from torch import nn


class Cue(gymnasium.Env):
    """One step. A bright row says which action pays, shifted by the task, whose number lights a column."""

    def __init__(self, task=0, actions=3, size=6):
        self.task, self.size = task, size
        self.observation_space = spaces.Box(0, 255, (size, size), np.uint8)
        self.action_space = spaces.Discrete(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.frame = self.np_random.integers(self.action_space.n), np.zeros((self.size,) * 2, np.uint8)
        self.frame[self.cue] = self.frame[:, self.task] = 255
        return self.frame, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.frame.copy(), float(action == (self.cue + self.task) % self.action_space.n), True, False, {}


def shifted():
    return Cue(task=1)


class Clock(gymnasium.Env):
    """Pays 1 a step and shows the time. After `length` steps it is truncated or ends; with 0 it never does."""

    observation_space = spaces.Box(0, 255, (4, 4), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, truncates=True):
        self.length, self.truncates = length, truncates

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros((4, 4), np.uint8), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        return (
            np.full((4, 4), 50 * self.time % 256, np.uint8),
            1,
            over and not self.truncates,
            over and self.truncates,
            {},
        )


def cnn(shape):
    return nn.Sequential(nn.Conv2d(shape[0], 4, 3, padding=1), nn.ReLU())
