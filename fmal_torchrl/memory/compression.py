"""Frames as WebP files of one size, so that rows still have a fixed number of bytes."""

import bisect
import functools
import io

import numpy as np
import torch
from PIL import Image
from tensordict import TensorDictBase
from torch import Tensor

from fmal_torchrl.core.checks import whole_number

CODE_KEY = "webp"
LEAST_FRAME_BYTES = 100
_QUALITIES = (95, 90, 80, 70, 60, 50, 40, 30, 24, 18, 14, 10, 7, 5, 3, 2, 1, 0)
_CACHED_FRAMES = 4096


def checked_frame_bytes(name: str, frame_bytes: int) -> int:
    if 0 < (frame_bytes := whole_number(name, frame_bytes, low=0)) < LEAST_FRAME_BYTES:
        raise ValueError(f"{name} must be 0, for exact frames, or at least {LEAST_FRAME_BYTES}, not {frame_bytes}.")
    return frame_bytes


def compress_frames(states: TensorDictBase, frame_bytes: int) -> TensorDictBase:
    """Replace each uint8 image ``[B, C, H, W]`` of a flat batch with codes ``[B, frame_bytes]``; 0 changes nothing."""
    compressed = states.copy()
    for key, images in states.items(True, True) if frame_bytes else ():
        if images.ndim != 4:
            continue
        if images.dtype != torch.uint8:
            raise ValueError(f"Only frames of bytes can be compressed, and {key!r} is {images.dtype}.")
        codes = b"".join(_encode(frame, frame_bytes) for frame in images.cpu().numpy())
        compressed[CODE_KEY, key] = torch.frombuffer(bytearray(codes), dtype=torch.uint8).view(-1, frame_bytes)
        del compressed[key]
    compressed.filter_empty_()  # A file keeps no empty group, so loaded rows would differ from new ones.
    return compressed


def decompress_frames(states: TensorDictBase) -> TensorDictBase:
    """The frames that :func:`compress_frames` kept, for a batch of any shape."""
    restored = states.exclude(CODE_KEY).copy()
    for key, codes in states[CODE_KEY].items(True, True) if CODE_KEY in states else ():
        restored[key] = _decode_all(codes)
    return restored


def _encode(frame: np.ndarray, frame_bytes: int) -> bytes:
    """At the best quality that fits. A frame that fits at none is shrunk first.

    A colour frame's code starts with its width and height. Any other is one grey image with a channel under the
    other, and its code starts with a zero, its channels, its width and its height.
    """
    channels, height, width = frame.shape
    image = Image.fromarray(frame.transpose(1, 2, 0) if channels == 3 else frame.reshape(-1, width))
    size = np.array([width, height] if channels == 3 else [0, channels, width, height], "<u2").tobytes()
    room = frame_bytes - len(size)
    while len(_webp(image, 0)) > room:
        image = image.resize((max(1, image.width * 3 // 4), max(1, image.height * 3 // 4)))
    best = bisect.bisect_left(_QUALITIES, True, hi=len(_QUALITIES) - 1, key=lambda q: len(_webp(image, q)) <= room)
    return (size + _webp(image, _QUALITIES[best])).ljust(frame_bytes, b"\0")


def _webp(image: Image.Image, quality: int) -> bytes:
    image.save(file := io.BytesIO(), "WEBP", quality=quality)
    return file.getvalue()


def _decode_all(codes: Tensor) -> Tensor:
    if not codes.numel():
        return codes.new_zeros(*codes.shape[:-1], 3, 0, 0)
    frames = torch.from_numpy(
        np.stack([_decode(code.tobytes()) for code in codes.reshape(-1, codes.shape[-1]).numpy()])
    )
    return frames.view(codes.shape[:-1] + frames.shape[1:]).movedim(-1, -3)


@functools.lru_cache(_CACHED_FRAMES)
def _decode(code: bytes) -> np.ndarray:
    """As ``[H, W, C]``."""
    first, second, width, height = np.frombuffer(code[:8], "<u2").tolist()
    if first:
        return np.asarray(Image.open(io.BytesIO(code[4:]), formats=["WEBP"]).resize((first, second)))
    sheet = Image.open(io.BytesIO(code[8:]), formats=["WEBP"]).convert("L").resize((width, second * height))
    return np.asarray(sheet).reshape(second, height, width).transpose(1, 2, 0)
