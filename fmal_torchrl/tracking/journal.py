"""A run's metrics in a file of its own, which outlasts a killed process or a tracking server that is down."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fmal_torchrl.core.files import replacing

FORMAT_VERSION = 1


def plain_key(key: str, also: str = "") -> str:
    """With only the characters that MLflow takes in a name."""
    return re.sub(rf"[^\w\-/{also}]|^/|/$|(?<=/)/", "_", key)


class Journal:
    """``metrics.jsonl``: a line of ``step``, ``time`` and ``metrics`` for each write. A step's first value stands."""

    def __init__(self, out: Path) -> None:
        self._path = out / "metrics.jsonl"
        self._path.touch()
        self._last_steps: dict[str, int] = {}
        end = 0
        for end, line in self.read():  # noqa: B007
            self._last_steps |= dict.fromkeys(line["metrics"], line["step"])
        os.truncate(self._path, end)  # A kill or a full disk may have left half a line.

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        # One name that MLflow refuses would hold up every point after it.
        metrics = {plain_key(key): value for key, value in metrics.items()}
        new = {key: value for key, value in metrics.items() if step > self._last_steps.get(key, -1)}
        if new:
            line = {"format_version": FORMAT_VERSION, "step": step, "time": int(time.time() * 1000), "metrics": new}
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
                file.flush()
                os.fsync(file.fileno())
            self._last_steps |= dict.fromkeys(new, step)

    def read(self, start: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each whole line from byte ``start`` on, with the byte at which it ends."""
        return read_journal(self._path, start)


def keep_updates(source: Path, out: Path, until: int) -> None:
    """Make the journal in ``out`` that of the updates in ``source``. Evaluations are logged again on a resume."""
    if (path := source / "metrics.jsonl").exists():
        with replacing(out / "metrics.jsonl") as scratch, scratch.open("w", encoding="utf-8") as file:
            lines = (line for _, line in read_journal(path) if "train/task" in line["metrics"])
            file.writelines(json.dumps(line) + "\n" for line in lines if line["step"] <= until)


def read_journal(path: Path, start: int = 0) -> Iterator[tuple[int, dict[str, Any]]]:
    """As :meth:`Journal.read`, but safe on a file that another process is writing."""
    with path.open("rb") as file:
        file.seek(start)
        for text in file:
            start += len(text)
            try:
                if text.endswith(b"\n"):
                    yield start, json.loads(text)
            except ValueError:  # One spoilt line should not cost the others.
                continue
