"""Independent random streams from one seed."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A 31-bit seed for one purpose, unrelated to those of neighbouring seeds and other purposes."""
    key = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in purpose]
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1)[0] >> 1)


def seed_all(seed: int) -> None:
    """Torch's generators, and the global ones of NumPy and Python, which a user's game or method may draw from."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def private_random_stream(seed: int | None = None) -> Iterator[None]:
    """Seed those generators inside the block, and leave them afterwards as they were before."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            if seed is not None:
                seed_all(seed)
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
