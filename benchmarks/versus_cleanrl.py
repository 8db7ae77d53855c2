"""Steps per second of `preset=paper` on StarPilot and of CleanRL's ppo_procgen.py, run in alternation.

Both use the IMPALA CNN, 64 games x 256 steps a rollout, 3 epochs and 8 minibatches, on unlimited easy levels.
Both rates cover collection and updates, from the first step on. Run it on an otherwise idle machine.

python benchmarks/versus_cleanrl.py --cleanrl 'python path/to/ppo_procgen.py'
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROLLOUT = 64 * 256


def run(command: list[str], folder: str | None = None) -> tuple[str, float]:
    """The command's output, and its peak resident memory in GB (on Linux)."""
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{shlex.join(command)} failed:\n{output}")
    return output, usage.ru_maxrss * 1024 / 1e9


def time_ours(steps: int) -> dict[str, float]:
    options = f"preset=paper tasks=[starpilot] num_levels=0 steps_per_task={steps} out=run"
    untimed = (
        "eval.episodes=2 memory.episodes=2 memory.budget=200kB adapt.steps=1 analysis.states=0 analysis.clip_steps=0"
    )
    with tempfile.TemporaryDirectory() as folder:
        _, peak = run([str(Path(sys.executable).with_name("fmal-train")), *options.split(), *untimed.split()], folder)
        rate = json.loads(Path(folder, "run/results.json").read_text())["steps_per_second"]
    return {"steps_per_second": round(rate, 1), "peak_gb": round(peak, 2)}


def time_cleanrl(command: str, steps: int) -> dict[str, float]:
    output, peak = run([*shlex.split(command), "--env-id", "starpilot", "--total-timesteps", str(steps)])
    return {"steps_per_second": float(re.findall(r"SPS: (\d+)", output)[-1]), "peak_gb": round(peak, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cleanrl", required=True, help="the command that runs CleanRL's ppo_procgen.py")
    parser.add_argument("--rollouts", type=int, default=1, help="per run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results/versus_cleanrl.json")
    args = parser.parse_args()
    steps = args.rollouts * ROLLOUT
    runs: dict[str, list[dict[str, float]]] = {"fmal-torchrl": [], "cleanrl": []}
    for _ in range(args.repeats):
        runs["fmal-torchrl"].append(time_ours(steps))
        runs["cleanrl"].append(time_cleanrl(args.cleanrl, steps))
        print({name: results[-1] for name, results in runs.items()}, flush=True)
    medians = []
    for name, results in runs.items():
        rates = [result["steps_per_second"] for result in results]
        medians.append(statistics.median(rates))
        print(f"{name}: {medians[-1]:.0f} steps/s ({min(rates):.0f} to {max(rates):.0f})")
    print(f"ratio of medians: {medians[0] / medians[1]:.2f}")
    machine = {"cpu": torch.cpu.get_capabilities()["cpu_name"], "threads": torch.get_num_threads()}
    args.out.write_text(json.dumps({"steps": steps, "torch": torch.__version__, **machine, **runs}, indent=1) + "\n")


if __name__ == "__main__":
    main()
