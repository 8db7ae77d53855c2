"""Letting one network play games with unequal frames and actions."""

import re
from collections.abc import Mapping

import torch
from torch.nn import functional

from fmal_torchrl.core.checks import whole_number
from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.envs.engine import Array, Engine, Step


def common_spaces(of_tasks: Mapping[str, Spaces], resize: str = "", actions: int = 0) -> Spaces:
    """The most actions of any task, and their one shape of frame. ``resize`` is ``64``, ``HxW`` or ``CxHxW``."""
    sizes = [whole_number("resize", each, 1, 1024) for each in re.split("[x\u00d7]", resize.lower())] if resize else []
    if len(sizes) > 3:
        raise ValueError(f"resize={resize} must be a size such as 64, 84x84 or 1x84x84.")
    sizes *= 2 if len(sizes) == 1 else 1
    frames = {(*spaces.frame[: 3 - len(sizes)], *sizes) for spaces in of_tasks.values()}
    if len(frames) > 1:
        listed = ", ".join(f"{name} {'x'.join(map(str, spaces.frame))}" for name, spaces in of_tasks.items())
        raise ValueError(f"The tasks' frames differ: {listed}. Give them one shape with resize=HxW or resize=CxHxW.")
    channels, height, width = frames.pop()
    return Spaces((channels, height, width), max(actions, *(spaces.actions for spaces in of_tasks.values())))


class FittedEngine:
    """An engine with other spaces. Actions past its own wrap around, so the policy need not know the task."""

    def __init__(self, engine: Engine, spaces: Spaces) -> None:
        if engine.spaces.actions > spaces.actions:
            raise ValueError(f"The game has {engine.spaces.actions} actions, and the policy only {spaces.actions}.")
        self._engine, self.spaces = engine, spaces

    def reset(self, ids: Array) -> tuple[Array, Array | None]:
        frames, levels = self._engine.reset(ids)
        return self._resized(frames), levels

    def step(self, ids: Array, actions: Array) -> Step:
        step = self._engine.step(ids, actions % self._engine.spaces.actions)
        return step._replace(frames=self._resized(step.frames))

    def close(self) -> None:
        self._engine.close()

    def _resized(self, array: Array) -> Array:
        frames, (channels, *size) = torch.from_numpy(array), self.spaces.frame
        if [*frames.shape[2:]] != size:
            frames = functional.interpolate(frames, size, mode="bilinear", antialias=True)
        if frames.shape[1] != channels:  # Each channel becomes the mean of the old ones.
            frames = frames.float().mean(1, keepdim=True).round().byte().repeat(1, channels, 1, 1)
        return frames.numpy()
