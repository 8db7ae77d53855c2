"""The part of speed.py that times learning."""

import json
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from speed_of_commands import command, time_cleanrl
from timing import Comparison, Setup

from fmal_torchrl.config.sections import PPOConfig
from fmal_torchrl.tracking.journal import read_journal

# OpenAI's PPO has about these returns after 1M steps, on a curve that averages five of its rollouts.
GOALS, OPENAI_STEPS, WINDOW = {"starpilot": 9, "fruitbot": 11}, 1_000_000, 5 * PPOConfig().rollout_size


def score(setup: Setup) -> Iterator[Comparison]:
    """Minutes from the start of the command until the training return reaches the goal, with a seed per repeat."""
    peer, ours = [], {game: [] for game in GOALS}
    for seed in range(setup.repeats):
        rate, _ = time_cleanrl(setup.cleanrl, setup.rollouts * PPOConfig().rollout_size, setup.device)
        peer.append(round(OPENAI_STEPS / rate / 60, 2))
        for game, goal in GOALS.items():
            curve = train_until(goal, f"preset=fast tasks=[{game}] num_levels=0 seed={seed} device={setup.device}")
            (path := setup.results / f"curves/{game}-seed{seed}.json").parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(curve, separators=(",", ":")) + "\n")
            ours[game].append(round(curve[-1]["seconds"] / 60, 2) if reached(curve, goal) else float("inf"))
    for game, goal in GOALS.items():
        work = f"`fast`, to a return of {goal} on {game}"
        yield Comparison(work, ours[game], "CleanRL, 1M steps", peer, "min")


def train_until(goal: float, words: str) -> list[dict[str, float]]:
    """The step, time and return of each update, up to the first that reaches ``goal``."""
    curve: list[dict[str, float]] = []
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        journal, start = Path(folder, "run/metrics.jsonl"), time.time()
        with subprocess.Popen(command("fmal-train", f"{words} out=run"), cwd=folder, stdout=log, stderr=log) as process:
            while process.poll() is None and not reached(curve, goal):
                time.sleep(5)
                curve = read_curve(journal, start, goal) if journal.exists() else []
            if process.returncode:
                log.seek(0)
                raise RuntimeError(f"fmal-train {words} failed:\n{log.read()}")
            process.send_signal(signal.SIGTERM)
    return curve


def read_curve(journal: Path, start: float, goal: float) -> list[dict[str, float]]:
    curve: list[dict[str, float]] = []
    for _, line in read_journal(journal):
        if (value := line["metrics"].get("train/episode_return")) is not None and not reached(curve, goal):
            curve.append(
                {"step": line["step"], "seconds": round(line["time"] / 1000 - start, 1), "return": round(value, 3)}
            )
    return curve


def reached(curve: list[dict[str, float]], goal: float) -> bool:
    """Whether the mean return of the last WINDOW steps is at the goal. One lucky rollout does not count."""
    if not curve or curve[-1]["step"] < WINDOW:
        return False
    return statistics.mean(point["return"] for point in curve if point["step"] > curve[-1]["step"] - WINDOW) >= goal
