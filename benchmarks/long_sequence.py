"""Resident memory, open files and time per step after each of 30 tasks of FMAL. Run it on an idle core.

python benchmarks/long_sequence.py [KEY=VALUE ...]
"""

import ctypes
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import psutil

from fmal_torchrl import recipe
from fmal_torchrl.config.reading import read_words

TASKS = 30
# One game on 30 ranges of levels, so that each task costs the same to play.
OPTIONS = [
    "preset=demo",
    f"tasks=[{','.join(['starpilot'] * TASKS)}]",
    *["shift_levels=true", "steps_per_task=4096", "eval.every=0", "eval.episodes=2", "adapt.steps=10", "threads=1"],
    *["memory.budget=20MB", "memory.episodes=128", "analysis.states=0", "analysis.clip_steps=0"],
    "episode_limit=3",  # Each of 2,850 evaluations still opens and closes its games.
]


def bytes_in_use() -> int:
    """What glibc has handed out. Resident memory also holds the freed blocks that the recipe has it keep."""

    class Info(ctypes.Structure):
        _fields_ = (("values", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
    mallinfo.restype = Info
    values = mallinfo().values
    return values[4] + values[7]  # hblkhd and uordblks


class Measuring(recipe.Callback):
    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []
        self._process, self._seconds = psutil.Process(), 0.0

    def on_update(self, step: int, metrics: dict[str, float]) -> None:
        self._seconds = step / metrics["steps_per_second"]

    def on_delivery(self, step: int, policy: object) -> None:
        row = {"resident_mb": self._process.memory_info().rss // 10**6, "in_use_mb": bytes_in_use() // 10**6}
        row |= {"files": self._process.num_fds(), "threads": self._process.num_threads()}
        self.rows.append(row | {"seconds": round(self._seconds - sum(each["seconds"] for each in self.rows), 3)})


def main() -> None:
    destination, measuring = Path(__file__).resolve().parent / "results/long_sequence.json", Measuring()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        recipe.train(**read_words([*OPTIONS, *sys.argv[1:]]), callbacks=[measuring])
    rows = measuring.rows
    destination.write_text(json.dumps({key: [row[key] for row in rows] for key in rows[0]}) + "\n")
    # The first task replays nothing.
    for first, last in ((2, 10), (11, 20), (21, 30)):
        columns = {key: [row[key] for row in rows[first - 1 : last]] for key in rows[0]}
        spreads = (f"{key} {statistics.median(each):g} ({min(each)}-{max(each)})" for key, each in columns.items())
        print(f"tasks {first}-{last}:", ", ".join(spreads))


if __name__ == "__main__":
    main()
