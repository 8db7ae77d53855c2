"""``fmal-report``: compare methods across seeds."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from fmal_torchrl.cli.errors import explaining_failure
from fmal_torchrl.core.text import aligned
from fmal_torchrl.report.selection import Found, Row, find_in_folders, find_in_mlflow, make_rows
from fmal_torchrl.report.writing import SUFFIXES, write_report
from fmal_torchrl.tracking.mlflow_run import database_of
from fmal_torchrl.tracking.store import Store

_PRINTED = ("Method", "Seeds", "Specialist score", "Normalised performance", "Backward transfer", "MB kept")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("fmal-report", description="Compare the methods of many runs across seeds.")
    parser.add_argument("folders", nargs="*", type=Path, metavar="DIR", help="folders with runs, at any depth")
    parser.add_argument("--experiment", help="an MLflow experiment to read runs from")
    parser.add_argument("--out", type=Path, required=True, metavar="REPORT", help="the folder to write")
    parser.add_argument(
        "--compare", nargs=2, action="append", default=[], metavar=("A", "B"), help="two rows to subtract seed by seed"
    )
    parser.add_argument("--no-mlflow", action="store_true", help="do not log the report to MLflow")
    args = parser.parse_args(arguments)
    if not args.folders and not args.experiment:
        parser.error("name a folder of runs, or --experiment")
    with explaining_failure("fmal-report"):
        found, out = Found(), args.out.expanduser()
        find_in_folders([folder.expanduser() for folder in args.folders], found)
        database = next(filter(None, map(database_of, found.folders)), None)
        if args.experiment:
            find_in_mlflow(Store(args.experiment, create=False), found)
            database = None
        rows = make_rows(found) if found.runs else []
        for name, reason in sorted(found.left_out.items()):
            print(f"Left out {name}: {reason}")
        if not rows:
            raise ValueError("Found no finished run.")
        tables, notes = write_report(rows, found.left_out, out, args.compare)
        means = tables[f"mean{(lead := SUFFIXES[rows[0].trials[0].results.scored_levels])}"]
        shown = [means.header.index(title) for title in _PRINTED]
        print(means.title, aligned([[row[column] for column in shown] for row in means.text()]), *notes, sep="\n")
        if args.compare:
            print(f"\n{aligned([row[:4] for row in tables[f'differences{lead}'].text()])}")
        print(f"\nThe report is {out / 'index.html'}")
        if args.no_mlflow:
            return
        if database or args.experiment or os.environ.get("MLFLOW_TRACKING_URI", "").strip():
            _log(out, rows, Store(args.experiment or rows[0].trials[0].results.config["experiment"], database=database))
        else:
            print("It is not in MLflow, since these runs have no database here. Set MLFLOW_TRACKING_URI to log it.")


def _log(out: Path, rows: Sequence[Row], store: Store) -> None:
    tasks, labels = rows[0].trials[0].results.tasks, (row.label for row in rows)
    description = f"A comparison of {', '.join(labels)} on {', '.join(tasks)}. Open index.html among the artifacts."
    with store.explaining_errors():
        run_id = store.create_run(f"report {out.resolve().name}", description).info.run_id
        for name in ("index.html", "tables", "figures"):
            store.client.log_artifact(run_id, str(out / name))
        store.client.set_terminated(run_id)
    print(f"To see it in MLflow: {store.how_to_open(run_id, 'artifacts')}")
