"""Kills runs with SIGKILL at seeded random moments, resumes them, and checks their results and their MLflow runs.

python scripts/kill_and_resume.py [--kills 50] [--seed 0] [--methods fmal ...]
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)

# Each start forks from this process, so that the slow imports happen once.
import envpool  # noqa: F401
import mlflow.store.tracking.sqlalchemy_store

import fmal_torchrl.analysis.run_analysis  # noqa: F401
from fmal_torchrl.cli.train import main as train
from fmal_torchrl.methods.names import METHODS
from fmal_torchrl.results.results import Results

OPTIONS = ["preset=smoke", "threads=1", "checkpoint_minutes=0.003", "eval.episodes=2", "analysis.states=0"]
OPTIONS += ["episode_limit=100", "memory.episodes=4"]
# Each phase, what the terminal shows when it begins, and the longest wait in seconds from then to the kill.
PHASES = {
    "start": ("", 1.0),
    "training": ("task ", 0.2),
    "checkpoint": ("", 0.005),
    "recording": ("recording", 0.1),
    "evaluation": ("evaluating", 0.3),
    "adaptation": ("adapting", 0.1),
    "analysis": ("analysing", 0.5),
}


def run_logged(out: Path, method: str) -> None:
    with out.with_suffix(".log").open("w", buffering=1) as log:
        sys.stdout = sys.stderr = log
        try:
            train([*OPTIONS, f"method={method}", f"out={out}"])
        except BaseException as error:
            print(repr(error))
            os._exit(1)


def start(out: Path, method: str) -> BaseProcess:
    out.with_suffix(".log").write_text("")
    process = multiprocessing.get_context("fork").Process(target=run_logged, args=(out, method))
    process.start()
    return process


def kill_in(phase: str, out: Path, method: str, rng: random.Random) -> bool:
    """Start or resume the run, and kill it soon after the phase begins. False if it finished first."""
    process, (sign, longest_wait) = start(out, method), PHASES[phase]
    occurrence = rng.randint(1, 2) if phase in ("training", "recording", "evaluation") else 1

    def begun() -> bool:
        if phase == "checkpoint":
            return any(path.stat().st_mtime > started for path in out.glob("checkpoints/*.partial"))
        return out.with_suffix(".log").read_text(errors="replace").count(sign) >= occurrence

    started = time.time()
    while process.is_alive():
        try:
            if begun():
                break
        except FileNotFoundError:  # The checkpoint was complete before it could be looked at.
            pass
        time.sleep(max(0.005, longest_wait / 10))
    process.join(rng.uniform(0, longest_wait))
    process.kill()
    process.join()
    assert process.exitcode <= 0, out.with_suffix(".log").read_text()
    return process.exitcode < 0


def check(out: Path, client: mlflow.MlflowClient) -> None:
    results = Results.load(out)
    assert [each.step for each in results.evaluations] == [0, 512, 1024, 1536, 2048, 2048]
    run = client.get_run(results.mlflow_run_id)
    assert run.info.status == "FINISHED"
    assert json.loads((out / "tracking.json").read_text())["fully_logged"]
    history = {key: client.get_metric_history(run.info.run_id, key) for key in run.data.metrics}
    assert all(len({point.step for point in points}) == len(points) for points in history.values())
    assert [point.step for point in history["train/grad_norm"]] == [512, 1024, 1536, 2048]
    for index, task in enumerate(results.tasks):
        points = [point for kind in ("return", "return_periodic", "final") for point in history[f"{kind}/{task}"]]
        logged = [point.value for point in sorted(points, key=lambda point: point.step)]
        assert logged == [each.train[index] for each in results.evaluations]
    assert {"results.json", "analysis"} <= {file.path for file in client.list_artifacts(run.info.run_id)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    args = parser.parse_args()
    rng, kills, outs = random.Random(args.seed), Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        while kills.total() < args.kills:
            method = args.methods[len(outs) % len(args.methods)]
            outs.append(out := Path(f"run{len(outs)}"))
            phases = sorted(rng.sample(list(PHASES), min(4, args.kills - kills.total())), key=list(PHASES).index)
            killed = [phase for phase in phases if kill_in(phase, out, method, rng)]
            kills.update(killed)
            (process := start(out, method)).join()
            assert process.exitcode == 0, out.with_suffix(".log").read_text()
            print(f"{method}: finished after kills in {', '.join(killed)}", flush=True)
        client = mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db")
        for out in outs:
            check(out, client)
        assert len(client.search_runs([client.get_experiment_by_name("fmal").experiment_id])) == len(outs)
    print(f"{kills.total()} kills {dict(kills)}: all {len(outs)} runs are complete, with one MLflow run each.")


if __name__ == "__main__":
    main()
