"""What EnvPool's frames cost policies that were trained on OpenAI's. Repeat it to resume.

python benchmarks/engine_frames.py [--runs FOLDER] [--results FILE]
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

import torch

from fmal_torchrl import episode_returns, load_policy
from fmal_torchrl.cli.train import main as train
from fmal_torchrl.envs import make_procgen
from fmal_torchrl.envs.tasks import level_sets
from fmal_torchrl.results.results import Results

EPISODES = 2048
RUNS = {
    "maze_small": "preset=demo method=finetune tasks=[maze] num_levels=20",
    "demo": "preset=demo",
}
COMMON = "engine=openai threads=1 eval.every=0 eval.episodes=2 analysis.states=0 analysis.clip_steps=0"

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--runs", type=Path, default=Path("runs/engine_frames"))
parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results/engine_frames.json")
args = parser.parse_args()

stored = json.loads(args.results.read_text()) if args.results.exists() else {}
for name in (name for name in RUNS if name not in stored):
    train([*RUNS[name].split(), *COMMON.split(), f"out={args.runs / name}"])
    results, policy, rows = Results.load(args.runs / name), load_policy(args.runs / name), {}
    for task in results.definitions:
        for levels, played in level_sets(task, results.definitions).items():
            row = rows[f"{task.game}, {levels}"] = {}
            for engine in ("openai", "envpool"):
                returns = episode_returns(policy, make_procgen(**asdict(played), num_envs=256, engine=engine), EPISODES)
                row[engine] = [round(value.item(), 3) for value in (returns.mean(), torch.std(returns) / EPISODES**0.5)]
    stored[name] = {"options": RUNS[name], "setup": results.setup, "returns": rows}
    args.results.write_text(json.dumps(stored, indent=1) + "\n")

for name, run in stored.items():
    for played, row in run["returns"].items():
        print(f"| {name} | {played} |", " | ".join(f"{mean:.2f} ± {error:.2f}" for mean, error in row.values()), "|")
