"""Files that are written whole or not at all, and versioned safetensors files."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor


class DamagedFileError(ValueError):
    """The file is cut short, altered, or not what its name says."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of ``path`` only once it is completely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(path.name + ".partial")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # A failed write does not say of which file.
        raise
    finally:
        scratch.unlink(missing_ok=True)


def copy_file(source: Path, path: Path) -> None:
    with replacing(path) as scratch:
        source.copy(scratch)


def write_json(path: Path, version: int, document: Mapping[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps({"format_version": version, **document}, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """Read what :func:`write_json` wrote."""
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from error
    if not isinstance(document, dict) or not isinstance(document.get("format_version"), int):
        raise DamagedFileError(f"{path} was not written by fmal-torchrl.")
    _require_known(path, document.pop("format_version"), version)
    return document


def write_tensors(path: Path, kind: str, version: int, tensors: Mapping[str, Tensor], **details: Any) -> None:
    # Copies, since safetensors refuses tensors that share memory.
    plain = {
        name: values.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, values in tensors.items()
    }
    metadata = {"format": f"fmal-{kind}", "version": str(version), "details": json.dumps(details)}
    metadata["crc32"] = _checksum(plain, metadata["details"])
    with replacing(path) as scratch:
        # save_file would make the file private to its owner, whatever the umask.
        scratch.write_bytes(save(plain, metadata))


def read_tensors(path: Path, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read what :func:`write_tensors` wrote, from the file or from a run's folder."""
    if path.is_dir():
        path /= f"{kind}.safetensors"
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"fmal-{kind}" or not metadata.get("version", "").isdigit():
                raise DamagedFileError(f"{path} is not a {kind} saved by fmal-torchrl.")
            _require_known(path, int(metadata["version"]), version)
            # The clone detaches each tensor from the file's memory map.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise DamagedFileError(f"{path} is damaged or is not a {kind} file: {error}") from error
    if metadata.get("crc32") not in (None, _checksum(tensors, metadata.get("details", ""))):
        raise DamagedFileError(f"{path} is damaged: its content does not match its checksum.")
    return tensors, json.loads(metadata["details"])


def _require_known(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise ValueError(f"{path} has format {found}: upgrade fmal-torchrl to read it.")


def _checksum(tensors: Mapping[str, Tensor], details: str) -> str:
    checksum = zlib.crc32(details.encode())
    for name, values in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {values.dtype} {list(values.shape)}".encode(), checksum)
        checksum = zlib.crc32(values.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)
