"""``fmal-analyse``: draw a finished run's analyses again."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from fmal_torchrl.cli.errors import explaining_failure
from fmal_torchrl.config.code import TypedCode
from fmal_torchrl.results.results import Results
from fmal_torchrl.runs.folder import locked, stored_config
from fmal_torchrl.runs.run import analyse_run, log_results, run_description, run_name
from fmal_torchrl.tracking.mlflow_run import MlflowRun, open_store


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "fmal-analyse", description="Analyse a finished run, and log that to its MLflow run."
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="the run's folder")
    parser.add_argument("--states", default=64, help="per task and set of levels (default: 64)")
    parser.add_argument("--clip-steps", default=150, help="the length of each clip (default: 150)")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--code", nargs="+", default=[], metavar="FILE.py:NAME", help="the run's own network and games")
    args = parser.parse_args(arguments)
    with explaining_failure("fmal-analyse"):
        out = args.run.expanduser()
        results = Results.load(out)
        config = stored_config(out)
        config.analysis.states, config.analysis.clip_steps, config.device = args.states, args.clip_steps, args.device
        config.out = str(out)
        config.check()
        code = TypedCode(args.code, config.code)
        code.require(config.network, results.definitions)
        store = open_store(out, config.experiment)
        with locked(out):
            metrics, failures = analyse_run(out, config, code)
            with MlflowRun(store, out, run_name(config), run_description(config), only_adding=True) as tracker:
                log_results(out, metrics, tracker)
        if failures:
            raise ValueError("\n".join(failures))
        print(f"The analyses are in {out / 'analysis'}\nTo see the run: {store.how_to_open(tracker.run_id)}")
