"""New states made of stored ones, for a network to label."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from fmal_torchrl.core.frames import channels_last, take_rows
from fmal_torchrl.memory.task_memory import TaskMemory, TaskName

_MOST_SHIFT = 2


class OldStates:
    """The rows of a memory, decoded once. Draws use torch's global stream, and favour no task."""

    def __init__(self, memory: TaskMemory, exclude: TaskName | None = None) -> None:
        self._rows = memory[:].exclude("attention_map", "features", "task").apply(channels_last)
        sizes = torch.tensor([*memory.sizes.values()])
        allowed = torch.tensor([task != exclude for task in memory.tasks])
        self._starts, self._sizes = (sizes.cumsum(0) - sizes)[allowed], sizes[allowed]

    @property
    def tasks(self) -> int:
        return len(self._sizes)

    def plain(self, count: int) -> TensorDictBase:
        return self._of(self._tasks(count))

    def collages(self, count: int) -> TensorDictBase:
        """Rows whose images have a patch from another row of their task, and are shifted. They have no logits."""
        tasks = self._tasks(count)
        return self._of(tasks).exclude("logits").apply(_collage, self._of(tasks))

    def _tasks(self, count: int) -> Tensor:
        return torch.randperm(self.tasks)[torch.arange(count) % self.tasks]

    def _of(self, tasks: Tensor) -> TensorDictBase:
        return take_rows(self._rows, self._starts[tasks] + torch.randint(2**62, tasks.shape) % self._sizes[tasks])


def _collage(images: Tensor, others: Tensor) -> Tensor:
    """Changes ``images`` ``[B, C, H, W]`` in place, and all in the same region. Anything else is left as it is."""
    if images.ndim != 4:
        return images
    patch = [slice(None)] * 2
    for length in images.shape[2:]:
        size = int(torch.randint(length // 4, 3 * length // 4 + 1, ()))
        start = int(torch.randint(length - size + 1, ()))
        patch.append(slice(start, start + size))
    images[tuple(patch)] = others[tuple(patch)]
    for axis in (2, 3):
        most = min(_MOST_SHIFT, images.shape[axis] // 8)  # In a small image, a pixel is a whole object.
        shift = int(torch.randint(-most, most + 1, ()))
        length = images.shape[axis] - abs(shift)
        images.narrow(axis, max(shift, 0), length).copy_(images.narrow(axis, max(-shift, 0), length).clone())
    return images
