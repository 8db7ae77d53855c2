"""What a policy sees and does."""

import math
from dataclasses import dataclass

type Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Spaces:
    """Frames of bytes ``(C, H, W)``, and a number of discrete actions."""

    frame: Shape
    actions: int

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame)
