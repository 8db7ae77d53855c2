"""What CLEAR and DER keep: a uniform sample of all experience."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from fmal_torchrl.core.checks import whole_number
from fmal_torchrl.core.frames import blank_rows, on_cpu, take_rows
from fmal_torchrl.core.seeding import derive_seed
from fmal_torchrl.memory.compression import checked_frame_bytes, compress_frames, decompress_frames


class UnrollReservoir:
    """Runs of consecutive steps. Every unroll ever offered is as likely to be kept as any other.

    Args:
        budget: the most bytes to keep.
        unroll: the transitions of an unroll. One more step is kept, to bootstrap from.
        frame_bytes: if not 0, keep each uint8 frame as a lossy image of this size.
        seed: decides what is kept and sampled.
    """

    def __init__(self, budget: int, unroll: int = 20, *, frame_bytes: int = 0, seed: int = 0) -> None:
        self.budget = whole_number("budget", budget)
        self.length = whole_number("unroll", unroll) + 1
        self.frame_bytes = checked_frame_bytes("frame_bytes", frame_bytes)
        self.offered = 0
        self._steps = TensorDict(batch_size=[0])
        self._generator = torch.Generator().manual_seed(derive_seed(seed, "reservoir"))

    def __len__(self) -> int:
        return min(self.offered, len(self._steps) // self.length)

    @property
    def nbytes(self) -> int:
        return self._filled().bytes()

    def extend(self, rollout: TensorDictBase) -> None:
        """Cut each game of a rollout ``[N, T]`` into unrolls and offer them, with all their entries."""
        if rollout.ndim != 2 or rollout.shape[1] < self.length:
            raise ValueError(f"Expected a rollout [N, T] with T of at least {self.length}, not {list(rollout.shape)}.")
        games, time = rollout.shape
        steps = rollout.detach().reshape(-1)
        if not len(self._steps):
            self._allocate(compress_frames(steps[: self.length], self.frame_bytes))
        capacity, slots = len(self._steps) // self.length, {}
        for start in (game * time + cut * self.length for game in range(games) for cut in range(time // self.length)):
            draw = int(torch.randint(self.offered + 1, (), generator=self._generator))
            slot = self.offered if self.offered < capacity else draw
            self.offered += 1
            if slot < capacity:
                slots[slot] = start
        for slot, start in slots.items():
            kept = compress_frames(on_cpu(steps[start : start + self.length]), self.frame_bytes)
            self._steps[slot * self.length : (slot + 1) * self.length] = kept

    def sample(self, unrolls: int) -> TensorDictBase:
        """Draw unrolls ``[unrolls, unroll + 1]``, with replacement."""
        if not len(self):
            raise ValueError("The reservoir is empty. Call extend(rollout) first.")
        slots = torch.randint(len(self), (whole_number("unrolls", unrolls), 1), generator=self._generator)
        rows = slots * self.length + torch.arange(self.length)
        return decompress_frames(take_rows(self._steps, rows.flatten())).reshape(rows.shape)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": dict(self._filled().flatten_keys("/")),
            "length": self.length,
            "budget": self.budget,
            "frame_bytes": self.frame_bytes,
            "offered": self.offered,
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.length, self.offered = state_dict["length"], state_dict["offered"]
        self.frame_bytes = state_dict.get("frame_bytes", 0)
        self._generator.set_state(state_dict["generator"])
        self.budget = min(self.budget, state_dict["budget"])  # Room that it never had cannot be filled evenly.
        self._steps = TensorDict(batch_size=[0])
        if self.offered:
            steps = TensorDict(state_dict["steps"]).auto_batch_size_(1).unflatten_keys("/")
            self._allocate(steps)
            self._steps[: len(steps)] = steps[: len(self._steps)]

    def _allocate(self, steps: TensorDictBase) -> None:
        needed = steps[: self.length].bytes()
        if needed > self.budget:
            raise ValueError(f"A budget of {self.budget:,} bytes holds no unroll of {needed:,}.")
        with torch.inference_mode(False):  # Later rollouts may be offered outside it.
            self._steps = blank_rows(on_cpu(steps[:1]), self.budget // needed * self.length)

    def _filled(self) -> TensorDictBase:
        return self._steps[: len(self) * self.length]


class StateReservoir(UnrollReservoir):
    """Single steps, each as likely to be kept as any other. With their ``logits``, this is DER's memory.

    Args:
        budget: the most bytes to keep.
        frame_bytes: if not 0, keep each uint8 frame as a lossy image of this size.
        seed: decides what is kept and sampled.
    """

    def __init__(self, budget: int, *, frame_bytes: int = 0, seed: int = 0) -> None:
        super().__init__(budget, frame_bytes=frame_bytes, seed=seed)
        self.length = 1

    def extend(self, rollout: TensorDictBase) -> None:
        """Offer each step of a batch of any shape, with all its entries."""
        super().extend(rollout.reshape(1, -1))

    def fill(self, states: TensorDictBase, offered: int) -> None:
        """Start from a flat batch of states that stand for this many, repeating some if there is room."""
        self._allocate(compress_frames(states[:1], self.frame_bytes))
        count = min(offered, len(self._steps))
        rows = torch.randperm(len(states), generator=self._generator)[torch.arange(count) % len(states)]
        self._steps[:count], self.offered = compress_frames(take_rows(states, rows), self.frame_bytes), offered

    def sample(self, batch_size: int) -> TensorDictBase:
        """Draw that many steps, with replacement."""
        return super().sample(whole_number("batch_size", batch_size)).reshape(-1)
