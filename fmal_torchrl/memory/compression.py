"""Frames as WebP or AVIF files of one size, so that rows still have a fixed number of bytes."""

import functools
import io
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from PIL import AvifImagePlugin, Image
from tensordict import TensorDictBase
from torch import Tensor

from fmal_torchrl.core.checks import whole_number

CODE_KEY = "webp"  # Stored memories have this key, whatever their files' format.
LEAST_FRAME_BYTES = 100
# Lossy WebP halves the resolution of colour, and AVIF need not. But AVIF's header alone takes 300 bytes.
LEAST_FOR_AVIF = 600
_WEBP_QUALITIES = (95, 90, 80, 70, 60, 50, 40, 30, 24, 18, 14, 10, 7, 5, 3, 2, 1, 0)
_AVIF_QUALITIES = range(100, -1, -4)
_FIRST_RANK = 2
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
    """In the format that comes closer to it within these bytes.

    A colour frame's code starts with its width and height. Any other is one grey image with a channel under the
    other, and its code starts with a zero, its channels, its width and its height.
    """
    channels, height, width = frame.shape
    image = Image.fromarray(frame.transpose(1, 2, 0) if channels == 3 else frame.reshape(-1, width))
    size = np.array([width, height] if channels == 3 else [0, channels, width, height], "<u2").tobytes()
    room = frame_bytes - len(size)
    code = size + _best(image, _webp, _WEBP_QUALITIES, room)
    if frame_bytes >= LEAST_FOR_AVIF:
        rival, exact = size + _best(image, _avif, _AVIF_QUALITIES, room), frame.transpose(1, 2, 0).astype(int)
        code = min(code, rival, key=lambda each: np.square(_decode(each) - exact).sum())
    return code.ljust(frame_bytes, b"\0")


def _best(image: Image.Image, write: Callable[[Image.Image, int], bytes], qualities: Sequence[int], room: int) -> bytes:
    """The file of the first quality that fits. An image that fits at none is shrunk until it does."""
    low, high, rank, best = 0, len(qualities), _FIRST_RANK, b""
    last_rank, last_files = -3, 0.0  # Where the line below starts for a typical frame.
    while low < high:
        if len(file := write(image, qualities[rank])) <= room:
            high, best = rank, file
        else:
            low = rank + 1
        # The number of files that would fit grows about evenly with the rank, so a secant beats a bisection.
        files = room / len(file)
        slope = max((files - last_files) / (rank - last_rank), 1e-6)
        last_rank, last_files = rank, files
        rank = min(max(math.ceil(rank + (1 - files) / slope), low), high - 1)
    if best:
        return best
    return _best(image.resize((max(1, image.width * 3 // 4), max(1, image.height * 3 // 4))), write, qualities, room)


def _webp(image: Image.Image, quality: int) -> bytes:
    image.save(file := io.BytesIO(), "WEBP", quality=quality)
    return file.getvalue()


def _avif(image: Image.Image, quality: int) -> bytes:
    image.save(file := io.BytesIO(), "AVIF", quality=quality, subsampling="4:4:4", speed=8, max_threads=1)
    return file.getvalue()


def _decode_all(codes: Tensor) -> Tensor:
    if not codes.numel():
        return codes.new_zeros(*codes.shape[:-1], 3, 0, 0)
    frames = torch.from_numpy(
        np.stack([_decoded(code.tobytes()) for code in codes.reshape(-1, codes.shape[-1]).numpy()])
    )
    return frames.view(codes.shape[:-1] + frames.shape[1:]).movedim(-1, -3)


def _decode(code: bytes) -> np.ndarray:
    """As ``[H, W, C]``."""
    first, second, width, height = np.frombuffer(code[:8], "<u2").tolist()
    if first:
        return np.asarray(_opened(code[4:]).resize((first, second)))
    sheet = _opened(code[8:]).convert("L").resize((width, second * height))
    return np.asarray(sheet).reshape(second, height, width).transpose(1, 2, 0)


def _opened(file: bytes) -> Image.Image:
    # Pillow would start a thread on every core for each small frame, and has only this setting against it.
    threads, AvifImagePlugin.DEFAULT_MAX_THREADS = AvifImagePlugin.DEFAULT_MAX_THREADS, 1
    try:
        return Image.open(io.BytesIO(file), formats=["WEBP", "AVIF"])
    finally:
        AvifImagePlugin.DEFAULT_MAX_THREADS = threads


_decoded = functools.lru_cache(_CACHED_FRAMES)(_decode)
