"""The replay buffer of finished tasks."""

import os
from pathlib import Path
from typing import Any, NoReturn

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.data import ImmutableDatasetWriter, TensorDictReplayBuffer
from torchrl.envs import EnvBase

from fmal_torchrl.core.checks import choice, whole_number
from fmal_torchrl.core.files import read_tensors, write_tensors
from fmal_torchrl.core.frames import on_cpu, pack_frames
from fmal_torchrl.core.modules import device_of, evaluating, plain_modes, require_keys
from fmal_torchrl.core.seeding import derive_seed, private_random_stream
from fmal_torchrl.memory.compression import checked_frame_bytes, compress_frames, decompress_frames
from fmal_torchrl.memory.coverage import candidates_for, covering_states
from fmal_torchrl.memory.recording import annotate, draw_states
from fmal_torchrl.memory.storage import EvenSampler, TaskName, TaskStorage, split_by_task
from fmal_torchrl.objectives.attention import direction
from fmal_torchrl.objectives.features import layer_name
from fmal_torchrl.objectives.inspection import require_usable

FORMAT_VERSION = 4
SELECTIONS = ("even", "coverage")
DEFAULT_PER_TASK = 2048


class TaskMemory(TensorDictReplayBuffer):
    """A few states of each finished task, with their actions, attention maps and logits.

    A row holds the actor's inputs (images as uint8), ``action``, ``attention_map``, ``logits`` and ``task``,
    an index into :attr:`tasks`. Recording and sampling leave torch's global random stream untouched.

    Args:
        per_task: the number of states kept of each task; 2048 if neither budget is given.
        total: instead, a number of states that all tasks share equally.
        features: also keep ``features``, the CNN's output scaled to unit norm, for :class:`FeatureMatchingLoss`.
        maps: keep ``attention_map``, which only :class:`FeatureAttentionLoss` reads.
        frame_bytes: if not 0, keep each frame as a lossy image of this size, and maps and logits in float16.
        selection: ``"even"``, or ``"coverage"`` for the states of a larger even draw that stand best for the rest.
        seed: decides the actions played in recording, the states kept and the samples drawn.

    Attributes:
        packed_networks: those that came with a memory of release 0.7 or earlier, by task. They are saved with it.
    """

    _storage: TaskStorage
    _sampler: EvenSampler

    def __init__(
        self,
        per_task: int | None = None,
        *,
        total: int | None = None,
        features: bool = False,
        maps: bool = True,
        frame_bytes: int = 0,
        selection: str = "even",
        seed: int = 0,
    ) -> None:
        if per_task is not None and total is not None:
            raise ValueError("Give one budget: per_task or total, not both.")
        self.seed = whole_number("seed", seed, low=0)
        sampler = EvenSampler(derive_seed(self.seed, "sample"))
        super().__init__(storage=TaskStorage(), sampler=sampler, writer=ImmutableDatasetWriter(), collate_fn=_as_it_is)
        if total is None:
            per_task = whole_number("per_task", DEFAULT_PER_TASK if per_task is None else per_task)
        self.per_task = per_task
        self.total = None if total is None else whole_number("total", total)
        self.features, self.maps = features, maps
        self.frame_bytes = checked_frame_bytes("frame_bytes", frame_bytes)
        self.selection = choice("selection", selection, SELECTIONS)
        self.packed_networks: dict[TaskName, Tensor] = {}
        self.layer: str | None = None

    @property
    def tasks(self) -> list[TaskName]:
        """The names of the stored tasks, in the order of their first recording."""
        return list(self._storage.sizes)

    @property
    def sizes(self) -> dict[TaskName, int]:
        """The number of stored states of each task."""
        return dict(self._storage.sizes)

    @property
    def nbytes(self) -> int:
        """The size of all stored rows and packed networks."""
        return sum(each.nbytes for each in (*self._storage.rows.values(True, True), *self.packed_networks.values()))

    def has_task_besides(self, task: TaskName | None) -> bool:
        # A compiled loss is traced anew when anything that it read changes, so names are read only if they matter.
        return self._storage.has_several or any(name != task for name in self._storage.sizes)

    def record(
        self,
        policy: TensorDictModuleBase,
        env: EnvBase,
        task: TaskName,
        *,
        episodes: int = 64,
        layer: nn.Module | str | None = None,
    ) -> None:
        """Play ``env`` and keep states drawn evenly over its levels and over whole episodes.

        This resets ``env``. Recording a task again replaces its states.

        Args:
            policy: the actor, which plays with sampled actions.
            env: the task's environment, with the transforms that the actor was trained on.
            task: the task's name.
            episodes: the least number of episodes to draw from.
            layer: the same as given to :class:`FeatureAttentionLoss`.
        """
        episodes = whole_number("episodes", episodes)
        share = self._share_with(task)
        layer = layer_name(policy, layer)
        self.require_layer(layer)
        with private_random_stream(derive_seed(self.seed, "record", [*self.tasks, task].index(task))):
            # An unusable actor or layer should fail now, not after all the episodes.
            blank = env.fake_tensordict().reshape(-1)[:1]
            require_usable(policy, blank, layer, maps=self.maps)
            compress_frames(pack_frames(blank.select(*policy.in_keys)), self.frame_bytes)
            drawn = candidates_for(share) if self.selection == "coverage" else share
            states = covering_states(policy, draw_states(policy, env, drawn, episodes), share)
        self._store(policy, states, task, layer)

    def add_task(
        self,
        policy: TensorDictModuleBase,
        states: TensorDictBase,
        task: TaskName,
        *,
        layer: nn.Module | str | None = None,
    ) -> None:
        """Store states that you chose, each with its ``action``, in place of :meth:`record`'s.

        Put the most useful first: a total budget later cuts a task from its end.
        """
        share = self._share_with(task)
        layer = layer_name(policy, layer)
        self.require_layer(layer)
        require_keys(states, [*policy.in_keys, "action"])
        if not 0 < states.numel() <= share:
            raise ValueError(f"A task must have 1 to {share} states under this budget, not {states.numel()}.")
        states = states.select(*policy.in_keys, "action").reshape(-1).detach()
        require_usable(policy, (states := on_cpu(states))[:1], layer, maps=self.maps)
        self._store(policy, states, task, layer)

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        *,
        exclude: TaskName | None = None,
        generator: torch.Generator | None = None,
    ) -> Any:
        """Draw rows with replacement, 64 by default, as many of each task as of any other, but none of ``exclude``."""
        batch_size = whole_number("batch_size", 64 if batch_size is None else batch_size)
        index, _ = self._sampler.sample(self._storage, batch_size, exclude, generator)
        batch = self._storage.get(index).set("index", index)
        batch = self._transform(batch) if len(self._transform) else batch
        return (batch, {"index": index}) if return_info else batch

    # The inherited ways to assign to an entry would write to decoded copies.
    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, str | tuple) and unravel_key(index):
            self.set_(index, value)
        else:
            super().__setitem__(index, value)

    def set_at_(self, key: Any, value: Any, index: Any) -> TaskMemory:
        self._storage.set(index, TensorDict({key: value}))
        return self

    def set_(self, key: Any, value: Any) -> TaskMemory:
        return self.set_at_(key, value, slice(None))

    def update_(self, input_dict_or_td: Any, clone: bool = False, *, keys_to_update: Any = None) -> TaskMemory:
        entries = TensorDict.from_any(input_dict_or_td)
        self._storage.set(slice(None), entries if keys_to_update is None else entries.select(*keys_to_update))
        return self

    def require_layer(self, layer: str | None) -> None:
        """Refuse a layer other than that of the stored maps, even one of the same shape."""
        if self.tasks and layer != self.layer:
            raise ValueError(
                f"The memory's maps were recorded with layer={self.layer!r}, not layer={layer!r}. Pass the "
                "same layer to FeatureAttentionLoss and to every memory.record()."
            )

    def empty(self, empty_write_count: bool = True) -> None:
        """Forget all tasks."""
        self.packed_networks = {}
        self._storage.hold({})

    def state_dict(self) -> dict[str, Any]:
        networks = {f"_teacher/{self.tasks.index(task)}": packed for task, packed in self.packed_networks.items()}
        rows = self._storage.state_dict()
        return {
            "tensors": rows["tensors"] | networks | {"_generator": self._sampler.generator.get_state()},
            "sizes": rows["sizes"],
            "per_task": self.per_task,
            "total": self.total,
            "features": self.features,
            "maps": self.maps,
            "frame_bytes": self.frame_bytes,
            "selection": self.selection,
            "seed": self.seed,
            "layer": self.layer,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        tensors, sizes = dict(state_dict["tensors"]), dict(state_dict["sizes"])
        self._sampler.generator.set_state(tensors.pop("_generator"))
        self.packed_networks = {
            task: tensors.pop(key) for at, task in enumerate(sizes) if (key := f"_teacher/{at}") in tensors
        }
        self._storage.load_state_dict({"tensors": tensors, "sizes": sizes})
        self.per_task, self.total = state_dict["per_task"], state_dict["total"]
        self.features, self.maps = state_dict.get("features", False), state_dict.get("maps", True)
        self.frame_bytes, self.selection = state_dict.get("frame_bytes", 0), state_dict.get("selection", "even")
        self.seed, self.layer = state_dict["seed"], state_dict["layer"]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the memory to one safetensors file: ``path``, or if that is a folder, its ``memory.safetensors``."""
        file = Path(path, "memory.safetensors") if Path(path).is_dir() else Path(path)
        write_tensors(file, "memory", FORMAT_VERSION, **self.state_dict())

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Write the memory into a folder, as TorchRL's buffers do, but with no pickle."""
        self.save(Path(path, "memory.safetensors"))

    def load(self, path: str | os.PathLike[str]) -> TaskMemory:
        """Replace this memory with a saved one, from its file or a run's folder, and return it."""
        tensors, details = read_tensors(Path(path), "memory", FORMAT_VERSION)
        self.load_state_dict({"tensors": tensors, **details})
        return self

    dump, loads = dumps, load

    def extend(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A TaskMemory takes whole tasks, so that none is overwritten: use record() or add_task().")

    add = extend

    def set_storage(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A TaskMemory needs its own storage and sampler. For others, copy memory[:] to a new buffer.")

    set_sampler = set_writer = set_storage

    def _store(self, policy: TensorDictModuleBase, states: TensorDictBase, task: TaskName, layer: str | None) -> None:
        with plain_modes(device_of(policy)), evaluating(policy):
            self._add_rows(self._rows_for(policy, states, layer), task)
        self.layer = layer

    def _add_rows(self, rows: TensorDictBase, task: TaskName) -> None:
        held, share = self._storage.rows, self._share_with(task)
        kept = split_by_task(held, self.sizes)
        if kept and _layout(rows) != _layout(held.exclude("task")):
            raise ValueError(
                f"Task {task!r} gives rows {_layout(rows)}, but the memory holds {_layout(held)}. "
                "All tasks need the same observations, actions and network."
            )
        self._storage.hold({name: part[:share] for name, part in (kept | {task: rows}).items()})

    def _rows_for(self, policy: TensorDictModuleBase, states: TensorDictBase, layer: str | None) -> TensorDictBase:
        rows = annotate(policy, states, layer, features=self.features)
        if self.frame_bytes:
            # The logits stay those of the true frames. The maps are of the kept ones, so that a network that has
            # not changed has no distance from them.
            rows = compress_frames(rows.exclude("features"), self.frame_bytes)
            seen = annotate(policy, decompress_frames(rows), layer, features=self.features)
            maps = direction(seen["attention_map"])[0].reshape(seen["attention_map"].shape)
            rows.update(seen.select("features", strict=False))
            rows.update({"attention_map": maps.half(), "logits": rows["logits"].half()})
        return rows if self.maps else rows.exclude("attention_map")

    def _share_with(self, task: TaskName) -> int:
        """The number of states per task once ``task`` is stored."""
        if not isinstance(task, TaskName):
            raise TypeError(f"A task's name must be a str or an int, not {type(task).__name__}.")
        if self.total is None:
            assert self.per_task is not None
            return self.per_task
        count = len({*self.tasks, task})
        if count > self.total:
            raise ValueError(f"A total of {self.total} states cannot keep {count} tasks. Raise the budget.")
        return self.total // count


def _as_it_is(rows: TensorDictBase) -> TensorDictBase:
    return rows


def _layout(rows: TensorDictBase) -> dict[Any, tuple[torch.dtype, list[int]]]:
    return {key: (values.dtype, list(values.shape[1:])) for key, values in rows.items(True, True)}
