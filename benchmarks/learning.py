"""The learning curves behind the time to a return. Repeat it to resume, and start it once for each core.

python benchmarks/learning.py [NAME ...] [--runs FOLDER] [--threads N]

A curve counts steps, so other work on the machine does not change it.
"""

import argparse
import contextlib
import json
import statistics
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout

from fmal_torchrl import recipe
from fmal_torchrl.config.reading import read_words
from fmal_torchrl.runs.setups import stored_setups
from fmal_torchrl.tracking.journal import read_journal

FOLDER = Path(__file__).parent / "results/learning"
# OpenAI's PPO has about these returns after 1M steps, on a curve that averages five of its rollouts.
GOALS, WINDOW, SEEDS = {"starpilot": 9, "fruitbot": 11}, 81_920, (0, 1, 2)
SETTINGS = {
    "fast": "preset=fast",
    "0.4.0": "preset=paper ppo.rollout_steps=128 ppo.epochs=1 ppo.lr=1e-3 ppo.muon_lr=2e-3",
}
LONG = {game: f"tasks=[{game}] num_levels=0" for game in (*GOALS, "coinrun", "bigfish")}
LONG["starpilot_200_levels"] = "tasks=[starpilot] num_levels=200"
# Each run's options, and the return at which it stops.
RUNS: dict[str, tuple[str, float | None]] = {
    f"{name}/{game}-seed{seed}": (f"{words} tasks=[{game}] num_levels=0 seed={seed} steps_per_task=2M", goal)
    for name, words in SETTINGS.items()
    for game, goal in GOALS.items()
    for seed in SEEDS
}
RUNS |= {
    f"{name}/{key}-long": (f"{words} {task} steps_per_task=2M", None)
    for name, words in SETTINGS.items()
    for key, task in LONG.items()
}
RUNS["paper/starpilot"] = "preset=paper tasks=[starpilot] num_levels=0 steps_per_task=1M", None

type Curve = Mapping[int, float]


def stored(name: str) -> dict | None:
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def curve_of(run: dict) -> Curve:
    return {int(step): value for step, value in run["training_return_by_step"].items()}


def smoothed(curve: Curve, step: int) -> float:
    return statistics.mean(value for earlier, value in curve.items() if step - WINDOW < earlier <= step)


def steps_to(goal: float, curve: Curve) -> float:
    """The first step at which a whole window averages the goal. One lucky rollout does not count."""
    return next((step for step in curve if step >= WINDOW and smoothed(curve, step) >= goal), float("inf"))


def learn(name: str, out: Path, threads: int) -> None:
    words, goal = RUNS[name]

    def curve() -> Curve:
        updates = ((line["step"], line["metrics"]) for _, line in read_journal(out / "metrics.jsonl"))
        return {
            step: round(each["train/episode_return"], 2) for step, each in updates if "train/episode_return" in each
        }

    def stop_at_goal(step: int, metrics: dict[str, float]) -> None:
        if goal and steps_to(goal, curve()) <= step:
            raise KeyboardInterrupt

    quiet = f"method=finetune threads={threads} eval.every=0 analysis.states=0 analysis.clip_steps=0"
    run: dict[str, object] = {"options": words}
    try:
        results = recipe.train(**read_words(f"{words} {quiet}".split()), out=out, callbacks=[stop_at_goal])
        run["final"] = asdict(results.of_kind("final")[0])
    except KeyboardInterrupt:
        if not goal or steps_to(goal, curve()) == float("inf"):
            raise
    run |= {"setup": stored_setups(out, "fmal")[-1], "training_return_by_step": curve()}
    (path := FOLDER / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, separators=(",", ":")) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", choices=RUNS, metavar="NAME", help="by default, all that are missing")
    parser.add_argument("--runs", type=Path, default=Path("runs/learning"))
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    for name in args.names or RUNS:
        with contextlib.suppress(Timeout), FileLock(args.runs / f"{name}.lock", blocking=False):
            if not stored(name):
                learn(name, args.runs / name, args.threads)


if __name__ == "__main__":
    main()
