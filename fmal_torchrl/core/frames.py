"""Batches of frames: compact storage as uint8, and fast selection and moving of rows."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

SCALE_KEY = "uint8_scale"


def take(values: Tensor, index: Tensor) -> Tensor:
    """``values[index]``, copying whole frames at a time and keeping their layout."""
    index = index.to(values.device)
    if values.ndim == 4 and values.is_contiguous(memory_format=torch.channels_last):
        return values.movedim(1, -1).index_select(0, index).movedim(-1, 1)
    return values.index_select(0, index)


def take_rows(batch: TensorDictBase, index: Tensor) -> TensorDictBase:
    """:func:`take` on each entry of a flat batch."""
    return batch.apply(lambda values: take(values, index), batch_size=index.shape)


def to_device(batch: TensorDictBase, device: torch.device | None) -> TensorDictBase:
    """``batch.to(device)``. A copy to a GPU goes through pinned memory, and so does not wait for queued work."""
    if device is None:
        return batch
    if device.type == "cuda" and not torch.compiler.is_compiling():
        batch = batch.apply(
            lambda values: torch.empty_like(values, pin_memory=True).copy_(values) if values.is_cpu else values
        )
    return batch.to(device) if device.type == "cuda" else batch.to(device, non_blocking=False)


def on_cpu(batch: TensorDictBase) -> TensorDictBase:
    """``batch.cpu()`` waits only for the current GPU, and so may return before a copy from another has ended."""
    return to_device(batch, torch.device("cpu"))


def channels_last(values: Tensor) -> Tensor:
    """Frames ``[..., C, H, W]`` laid out as convolutions read them fastest; other tensors as they are."""
    if not _are_frames(values):
        return values
    return values.movedim(-3, -1).contiguous().movedim(-1, -3)


def blank_rows(like: TensorDictBase, count: int) -> TensorDictBase:
    """``count`` unwritten rows for a flat batch. Frames start channels-last, since rearranging them is slow."""

    def blank(values: Tensor) -> Tensor:
        if values.ndim == 4 and _are_frames(values):
            return values.new_empty(count, *values.shape[2:], values.shape[1]).movedim(-1, 1)
        return values.new_empty(count, *values.shape[1:])

    return like.apply(blank, batch_size=[count])


def _are_frames(values: Tensor) -> bool:
    return values.ndim >= 4 and (values.shape[-3] == 3 or values.dtype == torch.uint8)


def pack_frames(states: TensorDictBase) -> TensorDictBase:
    """Turn each float image ``[B, C, H, W]`` of a flat batch into uint8, with the scale that undoes it.

    This loses nothing for bytes that were cast to float or divided by 255. In other
    images, each channel is rounded to 256 steps over its range.
    """
    packed = states.copy()
    for key, images in states.items(True, True):
        if images.ndim != 4 or not images.is_floating_point():
            continue
        images = images.to(torch.promote_types(images.dtype, torch.float32))
        low, high = images.amin((0, 2, 3), keepdim=True)[0], images.amax((0, 2, 3), keepdim=True)[0]
        divisor, offset = 255 / torch.where(high > low, high - low, 1), low
        for exact in (1, 255):
            if ((images * exact).round().clamp(0, 255) / exact).allclose(images, rtol=1e-6, atol=0):
                divisor, offset = torch.full_like(low, exact), torch.zeros_like(low)
        packed[key] = ((images - offset) * divisor).round().to(torch.uint8)
        packed[SCALE_KEY, key] = torch.stack([divisor, offset]).flatten(1).repeat(len(images), 1, 1)
    return packed


def unpack_frames(states: TensorDictBase, dtype: torch.dtype = torch.float32) -> TensorDictBase:
    """Undo :func:`pack_frames` on a flat batch."""
    if SCALE_KEY not in states:
        return states
    unpacked = states.exclude(SCALE_KEY).copy()
    for key, scale in states[SCALE_KEY].items(True, True):
        divisor, offset = scale[..., None, None].unbind(1)
        unpacked[key] = (states[key] / divisor + offset).to(dtype)
    return unpacked
