"""From a Gymnasium game's spaces and observations to frames of bytes ``[n, C, H, W]``."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from fmal_torchrl.core.spaces import Spaces
from fmal_torchrl.envs.engine import Array


class Observations:
    """Reads images ``[H, W]``, ``[H, W, C]`` or ``[C, H, W]``, stacks of those, and the one image of a dictionary.

    Of an image's first and last axis, the shorter holds the channels. If they are equal, the last does.
    """

    def __init__(self, game: str, observation_space: Any, action_space: Any) -> None:
        self._game, self._key, box = game, None, observation_space
        if not isinstance(action_space, spaces.Discrete):
            raise ValueError(f"{game} has the actions {action_space}, and the recipe needs Discrete ones.")
        if isinstance(box, spaces.Dict) and len(keys := [key for key in box if _is_image(box[key])]) == 1:
            self._key, box = keys[0], box[keys[0]]
        if not _is_image(box):
            raise ValueError(
                f"{game} must observe an image, or a dictionary with exactly one, and not {str(box)[:200]}. "
                "Gymnasium's AddRenderObservation and FilterObservation wrappers may help."
            )
        low, high = (box.low.min(), box.high.max()) if isinstance(box, spaces.Box) else (0, 1)
        if low < 0 or high > 255:
            raise ValueError(f"{game} has pixels from {low} to {high}. Scale them to 0 to 1, or to 0 to 255.")
        self._factor = 255 if high <= 1 else 1
        _, *frame = self._upright(np.zeros((1, *box.shape))).shape
        self.spaces, self.first_action = Spaces(tuple(frame), int(action_space.n)), int(action_space.start)
        self._shape = box.shape

    def image(self, observation: Any) -> Array:
        return observation[self._key] if isinstance(observation, Mapping) else observation

    def frames(self, images: Array) -> Array:
        if images.shape[1:] != self._shape:
            raise ValueError(f"{self._game} gave an image {images.shape[1:]}, but its space says {self._shape}.")
        if images.dtype != np.uint8 or self._factor != 1:
            scaled = np.rint(images.astype(np.float32) * self._factor)
            if not 0 <= scaled.min() <= scaled.max() <= 255:
                raise ValueError(f"{self._game} gave pixels from {images.min()} to {images.max()}, outside its space.")
            images = scaled.astype(np.uint8)
        return self._upright(images)

    @staticmethod
    def _upright(images: Array) -> Array:
        if images.ndim > 3 and images.shape[-1] <= images.shape[-3]:
            images = np.moveaxis(images, -1, -3)
        return images.reshape(len(images), -1, *images.shape[-2:])


def _is_image(space: Any) -> bool:
    return isinstance(space, spaces.Box | spaces.MultiBinary) and 2 <= len(space.shape) <= 4
