"""New states made of stored ones, for a network to label."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from fmal_torchrl.core.frames import channels_last, take_rows
from fmal_torchrl.memory.storage import even_tasks, rows_within
from fmal_torchrl.memory.task_memory import TaskMemory, TaskName

_MOST_SHIFT = 2


class OldStates:
    """The rows of a memory, decoded once. Draws use torch's global stream, and favour no task."""

    def __init__(self, memory: TaskMemory, exclude: TaskName | None = None) -> None:
        self._rows = memory[:].exclude("attention_map", "features", "task").apply(channels_last)
        self._sizes, self._exclude = memory.sizes, exclude
        self.tasks = len(self._sizes.keys() - {exclude})

    def plain(self, count: int) -> TensorDictBase:
        return self._of(even_tasks(self._sizes, count, self._exclude))

    def collages(self, count: int) -> TensorDictBase:
        """Each is of two rows of one task, and has no logits."""
        tasks = even_tasks(self._sizes, count, self._exclude)
        return collages_of(self._of(tasks).exclude("logits"), self._of(tasks))

    def _of(self, tasks: Tensor) -> TensorDictBase:
        return take_rows(self._rows, rows_within(self._sizes, tasks))


def collages_of(states: TensorDictBase, others: TensorDictBase) -> TensorDictBase:
    """``states``, whose images are given a patch of the others' and are shifted, in place."""
    return states.apply(_collage, others)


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
