"""Versioned safetensors files: the container of policies and memories."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of ``path`` only once it is completely written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(path.name + ".partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_tensors(path: Path, kind: str, version: int, tensors: Mapping[str, Tensor], **details: Any) -> None:
    metadata = {"format": f"fmal-{kind}", "version": str(version), "details": json.dumps(details)}
    with replacing(path) as scratch:
        # save_file would make the file private to its owner, whatever the umask.
        scratch.write_bytes(save({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, metadata))


def read_tensors(path: Path, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read what :func:`write_tensors` wrote, from the file or from a run's folder."""
    if path.is_dir():
        path /= f"{kind}.safetensors"
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"fmal-{kind}":
                raise ValueError(f"{path} is not a {kind} saved by fmal-torchrl.")
            if int(metadata["version"]) > version:
                raise ValueError(f"{path} has {kind} format {metadata['version']}: upgrade fmal-torchrl to read it.")
            # The clone detaches each tensor from the file's memory map.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return tensors, json.loads(metadata["details"])
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or is not a {kind} file: {error}") from error
