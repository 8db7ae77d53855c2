"""A run's state on disk: whole, rotating, and free of pickle."""

import sys
import time
from pathlib import Path
from typing import Any

from torch import Tensor

from fmal_torchrl.core.files import DamagedFileError, read_tensors, write_tensors

FORMAT_VERSION = 6
_KEPT = 2


class Checkpoints:
    """The numbered files in a run's ``checkpoints`` folder, written at most ``interval`` seconds apart."""

    def __init__(self, out: Path, interval: float = 0) -> None:
        self._folder, self._interval = out / "checkpoints", interval
        self._unwritten: dict[str, Any] | None = None
        self._written_at = time.monotonic()

    @property
    def exist(self) -> bool:
        return bool(self._paths())

    def offer(self, state: dict[str, Any], *, now: bool = False) -> None:
        """Write ``state`` if that is due. Otherwise hold it for :meth:`flush`."""
        self._unwritten = state
        if now or time.monotonic() - self._written_at >= self._interval:
            self.flush()

    def flush(self) -> None:
        if self._unwritten is None:
            return
        number = max((int(path.stem) for path in self._paths()), default=0) + 1
        tensors: dict[str, Tensor] = {}
        state = _encode(self._unwritten, tensors, "state")
        write_tensors(self._folder / f"{number:06}.safetensors", "checkpoint", FORMAT_VERSION, tensors, state=state)
        self._unwritten, self._written_at = None, time.monotonic()
        self.keep(_KEPT)

    def keep(self, count: int) -> None:
        for path in self._paths()[count:]:
            path.unlink()

    def load(self) -> dict[str, Any] | None:
        """The newest state that is intact, or None if none was ever written."""
        damaged: dict[Path, DamagedFileError] = {}
        for path in self._paths():
            try:
                tensors, details = read_tensors(path, "checkpoint", FORMAT_VERSION)
            except DamagedFileError as error:
                damaged[path] = error
                continue
            for other, reason in damaged.items():
                print(f"{reason}\nFalling back to the checkpoint before it, {path}.", file=sys.stderr)
                other.replace(other.with_suffix(".damaged"))  # Rotation would count it as a good one.
            return _decode(details["state"], tensors)
        if damaged:
            reasons = " ".join(map(str, damaged.values()))
            raise DamagedFileError(f"No checkpoint is intact. {reasons} To start again, choose a new out.")
        return None

    def _paths(self) -> list[Path]:
        """Newest first."""
        numbered = [path for path in self._folder.glob("*.safetensors") if path.stem.isdigit()]
        return sorted(numbered, key=lambda path: int(path.stem), reverse=True)


def _encode(value: Any, tensors: dict[str, Tensor], where: str) -> Any:
    """JSON for nested containers, with their tensors moved into ``tensors``. Keys and tuples keep their types."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [_encode([key, item], tensors, f"{where}.{key}") for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, tensors, where) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(
        f"A checkpoint cannot hold the {type(value).__name__} at {where}. Keep tensors, numbers, text, and "
        "lists, tuples and dicts of those."
    )


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    return tensors[content] if kind == "tensor" else {"dict": dict, "tuple": tuple}[kind](_decode(content, tensors))
