"""The rows of whole tasks as a TorchRL storage, and a sampler that treats tasks alike."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import RandomSampler, Storage

from fmal_torchrl.core.frames import channels_last, take_rows
from fmal_torchrl.memory.compression import CODE_KEY, compress_frames, decompress_frames

TaskName = str | int


class TaskStorage(Storage):
    """Keeps ``rows`` encoded, task after task, and hands them out as the losses read them."""

    def __init__(self) -> None:
        super().__init__(max_size=0)
        self.hold({})

    def hold(self, tasks: Mapping[TaskName, TensorDictBase]) -> None:
        """Replace the content with these encoded rows."""
        parts = [rows.copy().set("task", torch.full(rows.shape, index)) for index, rows in enumerate(tasks.values())]
        self.rows = TensorDict.cat(parts).apply(channels_last) if parts else TensorDict(batch_size=[0])
        self.sizes = {task: len(rows) for task, rows in tasks.items()}
        self.has_several, self.max_size = len(tasks) > 1, len(self.rows)

    def get(self, index: Any) -> TensorDictBase:
        """Always a new TensorDict, so that ``actor(memory[:])`` replaces no logits."""
        is_sample = isinstance(index, Tensor) and index.ndim == 1 and index.dtype == torch.long
        rows = take_rows(self.rows, index) if is_sample else self.rows[index].copy()
        halves = rows.select("attention_map", "logits", strict=False)
        return decompress_frames(rows).update(halves.apply(lambda v: v.float() if v.dtype == torch.half else v))

    def set(self, cursor: Any, data: Any, *, set_cursor: bool = True) -> None:
        index = torch.arange(len(self))[cursor]
        old, given = self.get(index.flatten()), TensorDict.from_any(data).exclude("index").detach()
        new = old.clone()
        for key, values in given.items(True, True):
            if key not in old.keys(True, True):
                raise KeyError(f"A memory's rows have {list(old.keys(True, True))}, and cannot gain {key!r}.")
            if values.is_floating_point() and not old[key].is_floating_point():
                raise ValueError(f"The memory keeps {key!r} as {old[key].dtype}, not {values.dtype}.")
            new[key].view(index.shape + old[key].shape[1:]).copy_(values)
        if not new["task"].equal(old["task"]):
            raise ValueError("A row cannot move to another task. Use add_task().")
        for key, values in new.items(True, True):
            if key in self.rows.keys(True, True):
                self.rows[key][index.flatten()] = values.to(self.rows[key].dtype)
            elif (changed := (values != old[key]).flatten(1).any(1)).any():  # Encoding a frame again would blur it.
                codes = self.rows[CODE_KEY, key]
                codes[index.flatten()[changed]] = compress_frames(new.select(key)[changed], codes.shape[1])[
                    CODE_KEY, key
                ]

    def contains(self, item: Any) -> Any:
        return (item >= 0) & (item < len(self))

    def state_dict(self) -> dict[str, Any]:
        return {"tensors": dict(self.rows.flatten_keys("/")), "sizes": [[*entry] for entry in self.sizes.items()]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        sizes = dict(state_dict["sizes"])
        self.hold(split_by_task(TensorDict(state_dict["tensors"], [sum(sizes.values())]).unflatten_keys("/"), sizes))

    def __len__(self) -> int:
        return len(self.rows)

    def _empty(self) -> None:
        self.hold({})


class EvenSampler(RandomSampler):
    """Draws rows with replacement, as many of each task as of any other."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def sample(
        self,
        storage: TaskStorage,
        batch_size: int,
        exclude: TaskName | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, dict[str, Any]]:
        generator = generator or self.generator
        return rows_within(storage.sizes, even_tasks(storage.sizes, batch_size, exclude, generator), generator), {}


def even_tasks(
    sizes: Mapping[TaskName, int], count: int, exclude: TaskName | None, generator: torch.Generator | None = None
) -> Tensor:
    """``count`` positions among the tasks, each as often as any other."""
    allowed = torch.tensor([index for index, task in enumerate(sizes) if task != exclude])
    if not len(allowed):
        raise ValueError("The memory holds no task to sample. Call memory.record(policy, env, task) first.")
    # Shuffling decides which tasks get the remainder.
    return allowed[torch.randperm(len(allowed), generator=generator)][torch.arange(count) % len(allowed)]


def rows_within(sizes: Mapping[TaskName, int], tasks: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """A random row of the task at each of these positions."""
    lengths = torch.tensor([*sizes.values()])
    within = torch.randint(2**62, tasks.shape, generator=generator) % lengths[tasks]
    return (lengths.cumsum(0) - lengths)[tasks] + within


def split_by_task(rows: TensorDictBase, sizes: Mapping[TaskName, int]) -> dict[TaskName, TensorDictBase]:
    return dict(zip(sizes, rows.split(list(sizes.values())), strict=True)) if sizes else {}
