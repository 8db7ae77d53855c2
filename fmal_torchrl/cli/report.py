"""``fmal-report``: compare methods across seeds."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from fmal_torchrl.cli.errors import explaining_failure
from fmal_torchrl.report.selection import Found, find_in_folders, find_in_mlflow, make_rows
from fmal_torchrl.report.writing import write_report
from fmal_torchrl.tracking.store import Store
from fmal_torchrl.tracking.terminal import aligned

_PRINTED = ("Method", "Seeds", "Specialist score", "Normalised performance", "Backward transfer", "MB kept")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("fmal-report", description="Compare the methods of many runs across seeds.")
    parser.add_argument("folders", nargs="*", type=Path, metavar="DIR", help="folders with runs, at any depth")
    parser.add_argument("--experiment", help="an MLflow experiment to read runs from")
    parser.add_argument("--out", type=Path, required=True, metavar="REPORT", help="the folder to write")
    parser.add_argument("--no-mlflow", action="store_true", help="do not log the report to MLflow")
    args = parser.parse_args(arguments)
    if not args.folders and not args.experiment:
        parser.error("name a folder of runs, or --experiment")
    with explaining_failure("fmal-report"):
        found, out = Found(), args.out.expanduser()
        find_in_folders([folder.expanduser() for folder in args.folders], found)
        if args.experiment:
            find_in_mlflow(Store(args.experiment, create=False), found)
        rows = make_rows(found) if found.runs else []
        for name, reason in sorted(found.left_out.items()):
            print(f"Left out {name}: {reason}")
        if not rows:
            raise ValueError("Found no finished run.")
        tables, notes = write_report(rows, found.left_out, out)
        shown = [tables["mean"].header.index(title) for title in _PRINTED]
        print(aligned([[row[column] for column in shown] for row in tables["mean"].text()]), *notes, sep="\n")
        print(f"\nThe report is {out / 'index.html'}")
        if not args.no_mlflow:
            _log(out, Store(args.experiment or rows[0].trials[0].results.config["experiment"]))


def _log(out: Path, store: Store) -> None:
    with store.explaining_errors():
        run_id = store.client.create_run(store.experiment_id, run_name=f"report {out.resolve().name}").info.run_id
        for name in ("index.html", "tables", "figures"):
            store.client.log_artifact(run_id, str(out / name))
        store.client.set_terminated(run_id)
    print(f"To see it in MLflow: {store.how_to_open(run_id)}")
