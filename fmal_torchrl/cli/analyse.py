"""``fmal-analyse``: draw a finished run's analyses again."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from fmal_torchrl.cli.errors import explaining_failure
from fmal_torchrl.runs.folder import locked, stored_config
from fmal_torchrl.runs.run import analyse_run, log_results, run_name
from fmal_torchrl.tracking.mlflow_run import MlflowRun, open_store
from fmal_torchrl.training.results import Results


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "fmal-analyse", description="Analyse a finished run, and log that to its MLflow run."
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="the run's folder")
    parser.add_argument("--states", default=64, help="per task and set of levels (default: 64)")
    parser.add_argument("--clip-steps", default=150, help="the length of each clip (default: 150)")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    args = parser.parse_args(arguments)
    with explaining_failure("fmal-analyse"):
        out = args.run.expanduser()
        Results.load(out)
        config = stored_config(out)
        config.analysis.states, config.analysis.clip_steps, config.device = args.states, args.clip_steps, args.device
        config.check()
        store = open_store(out, config.experiment)
        with locked(out):
            metrics = analyse_run(out, config)  # First, so that a failure here does not mark the run as failed.
            with MlflowRun(store, out, run_name(config)) as tracker:
                log_results(out, metrics, tracker)
        print(f"The analyses are in {out / 'analysis'}\nTo see the run: {store.how_to_open(tracker.run_id)}")
