"""Sampling a memory from inside a compiled loss.

A memory's generator and its image decoder cannot be traced, so the graph holds one operator that calls them.
"""

from typing import Protocol
from weakref import WeakValueDictionary

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from fmal_torchrl.core.frames import to_device


class Replaying(Protocol):
    def sample(self, generator: torch.Generator | None = None) -> TensorDictBase: ...


_Layout = tuple[tuple[str, tuple[int, ...], torch.dtype, bool], ...]
_SOURCES: WeakValueDictionary[int, Replaying] = WeakValueDictionary()


def replay(source: Replaying, batch_size: int, device: torch.device) -> TensorDictBase:
    """``source.sample()`` on ``device``."""
    if not torch.compiler.is_compiling():
        return to_device(source.sample(), device)
    rows = {}
    for key, shape, dtype, is_channels_last in _register(source):
        order = torch.channels_last if is_channels_last else torch.contiguous_format
        rows[key] = torch.empty((batch_size, *shape), dtype=dtype, device=device, memory_format=order)
    _sample_into(list(rows.values()), id(source))
    return TensorDict(rows, [batch_size], device=device).unflatten_keys("/")


@torch.compiler.assume_constant_result
def _register(source: Replaying) -> _Layout:
    """Runs once, at tracing. Its own generator leaves the memory's stream as an eager loss would."""
    _SOURCES[id(source)] = source
    return tuple(
        (key, tuple(values.shape[1:]), values.dtype, values.ndim == 4 and not values.is_contiguous())
        for key, values in _entries(source.sample(torch.Generator()))
    )


@torch.library.custom_op("fmal::sample_into", mutates_args=["rows"], tags=[torch.Tag.cudagraph_unsafe])
def _sample_into(rows: list[Tensor], source: int) -> None:
    drawn = [values for _, values in _entries(to_device(_SOURCES[source].sample(), rows[0].device))]
    if [(each.shape, each.dtype) for each in drawn] != [(each.shape, each.dtype) for each in rows]:
        raise ValueError("The memory's entries have changed since its loss was compiled. Call torch.compiler.reset().")
    for target, values in zip(rows, drawn, strict=True):
        target.copy_(values)


def _entries(rows: TensorDictBase) -> list[tuple[str, Tensor]]:
    return sorted(rows.flatten_keys("/").items())
