"""Resident memory, open files and time per step after each of 30 tasks of FMAL. Run it on an idle core.

python benchmarks/long_sequence.py [KEY=VALUE ...]
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import psutil

from fmal_torchrl.cli.train import main as train
from fmal_torchrl.training.sequence import Experiment

TASKS = 30
# One game on 30 ranges of levels, so that each task costs the same to play.
OPTIONS = [
    "preset=demo",
    f"tasks=[{','.join(['bossfight'] * TASKS)}]",
    *["shift_levels=true", "steps_per_task=8192", "eval.every=0", "eval.episodes=2", "adapt.steps=10", "threads=1"],
    *["memory.budget=20MB", "memory.episodes=32", "analysis.states=0", "analysis.clip_steps=0"],
]


def main() -> None:
    process, rows, remember = psutil.Process(), [], Experiment._remember
    destination = Path(__file__).resolve().parent / "results/long_sequence.json"

    def measuring(experiment: Experiment, stage: int, name: str) -> None:
        remember(experiment, stage, name)
        seconds = experiment.results.seconds["training"] - sum(row["seconds"] for row in rows)
        counts = {"resident_mb": process.memory_info().rss // 10**6, "files": process.num_fds()}
        rows.append(counts | {"threads": process.num_threads(), "seconds": round(seconds, 3)})

    Experiment._remember = measuring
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
