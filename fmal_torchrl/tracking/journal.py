"""A run's metrics in a file of its own, which outlasts a killed process or a tracking server that is down."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fmal_torchrl.files import replacing

FORMAT_VERSION = 1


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
        metrics = {re.sub(r"[^\w\-/]", "_", key): value for key, value in metrics.items()}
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


def copy_training_metrics(source: Path, out: Path) -> None:
    """Begin the journal in ``out`` with the updates of the run that it continues."""
    with replacing(out / "metrics.jsonl") as scratch, scratch.open("w", encoding="utf-8") as file:
        lines = read_journal(source / "metrics.jsonl")
        file.writelines(json.dumps(line) + "\n" for _, line in lines if "train/task" in line["metrics"])


def drop_metrics_after(out: Path, step: int) -> None:
    if (path := out / "metrics.jsonl").exists():
        with replacing(path) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(line) + "\n" for _, line in read_journal(path) if line["step"] <= step)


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
