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
from torchrl.envs import StepCounter

from fmal_torchrl.cli.train import main as train
from fmal_torchrl.training.games import Games
from fmal_torchrl.training.sequence import Experiment

TASKS = 30
# One game on 30 ranges of levels, so that each task costs the same to play.
OPTIONS = [
    "preset=demo",
    f"tasks=[{','.join(['starpilot'] * TASKS)}]",
    *["shift_levels=true", "steps_per_task=4096", "eval.every=0", "eval.episodes=2", "adapt.steps=10", "threads=1"],
    *["memory.budget=20MB", "memory.episodes=32", "analysis.states=0", "analysis.clip_steps=0"],
]


def bytes_in_use() -> int:
    """What glibc has handed out. Resident memory also holds the freed blocks that the recipe has it keep."""

    class Info(ctypes.Structure):
        _fields_ = (("values", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
    mallinfo.restype = Info
    values = mallinfo().values
    return values[4] + values[7]  # hblkhd and uordblks


def main() -> None:
    process, rows, remember = psutil.Process(), [], Experiment._remember
    destination = Path(__file__).resolve().parent / "results/long_sequence.json"

    def measuring(experiment: Experiment, stage: int, name: str) -> None:
        remember(experiment, stage, name)
        seconds = experiment.results.seconds["training"] - sum(row["seconds"] for row in rows)
        counts = {"resident_mb": process.memory_info().rss // 10**6, "in_use_mb": bytes_in_use() // 10**6}
        counts["files"] = process.num_fds()
        rows.append(counts | {"threads": process.num_threads(), "seconds": round(seconds, 3)})

    Experiment._remember = measuring
    # The run evaluates 1,920 times. Each still opens and closes its games, but plays only three steps.
    make = Games.make_for_episodes
    Games.make_for_episodes = lambda games, task, purpose, episodes: make(
        games, task, purpose, episodes
    ).append_transform(StepCounter(3 if purpose[0] == "evaluate" else 50))
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        train([*OPTIONS, *sys.argv[1:]])
    destination.write_text(json.dumps({key: [row[key] for row in rows] for key in rows[0]}) + "\n")
    # The first task replays nothing.
    for first, last in ((2, 10), (11, 20), (21, 30)):
        columns = {key: [row[key] for row in rows[first - 1 : last]] for key in rows[0]}
        spreads = (f"{key} {statistics.median(each):g} ({min(each)}-{max(each)})" for key, each in columns.items())
        print(f"tasks {first}-{last}:", ", ".join(spreads))


if __name__ == "__main__":
    main()
