"""From rows of runs to the report's files."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from fmal_torchrl.config.schema import RunConfig
from fmal_torchrl.config.syntax import written
from fmal_torchrl.core.files import replacing
from fmal_torchrl.methods.redefined import outdated
from fmal_torchrl.report.differences import differences_table, find_pairs
from fmal_torchrl.report.figures import save_curves, save_scores
from fmal_torchrl.report.scores import (
    METRICS,
    peaks_by_task,
    reference_row,
    returns_by_task,
    score,
    scores_by_task,
    specialist_gain,
)
from fmal_torchrl.report.selection import TOLD, Row, protocol_of
from fmal_torchrl.report.settings import beyond_defaults, shared_settings
from fmal_torchrl.report.tables import Cell, Table
from fmal_torchrl.results.metrics import interquartile_mean, specialist_scores
from fmal_torchrl.results.results import LEVEL_NAMES

SUFFIXES = {"train": "", "unseen": "_unseen"}  # Of the names of tables and figures.
_DECIDED_BY = {"times": ("device", "threads", "precision", "fmal-torchrl"), "frames": ("engine", "envpool")}
_PLOTTED = ("specialist_score", "plasticity", "performance", "backward_transfer")


def write_report(
    rows: Sequence[Row], left_out: Mapping[str, str], out: Path, compare: Sequence[Sequence[str]] = ()
) -> tuple[dict[str, Table], list[str]]:
    """Write ``index.html``, ``tables/`` and ``figures/``. Returns the tables by name, and notes for the reader."""
    results, pairs = rows[0].trials[0].results, find_pairs(rows, compare)
    shared = protocol_of(results) | shared_settings(rows)
    protocol: list[list[Cell]] = [[key, str(value)] for key, value in shared.items()]
    tables = [
        Table("left_out", "Runs left out", ["Run", "Reason"], [[*entry] for entry in sorted(left_out.items())]),
        Table("protocol", "The protocol, and the options on which the rows agree", ["Setting", "Value"], protocol),
    ]
    for levels in LEVEL_NAMES if results.has_levels else ["train"]:
        suffix, where = SUFFIXES[levels], f" on {LEVEL_NAMES[levels]}" * results.has_levels
        scores = [score(row, rows, levels) for row in rows]
        columns = {title: [[each[key] for each in row] for row in scores] for key, (title, _) in METRICS.items()}
        returns = returns_by_task(rows, levels)
        compared = {METRICS[key][0]: columns[METRICS[key][0]] for key in ("specialist_score", "performance")}
        if compare or np.isnan([each[0][0] for each in compared.values()]).all():
            compared |= {f"Return on {task}": values for task, values in returns.items()}
        tables += [
            Table.over_seeds(f"mean{suffix}", f"Means{where}", rows, columns),
            Table.over_seeds(f"iqm{suffix}", f"Interquartile means{where}", rows, columns, interquartile_mean),
            Table.over_seeds(f"returns{suffix}", f"Mean final returns{where}", rows, returns),
            Table.over_seeds(f"tasks{suffix}", f"Specialist scores by task{where}", rows, scores_by_task(rows, levels)),
            Table.over_seeds(f"peaks{suffix}", f"Shares of peaks{where}", rows, peaks_by_task(rows, levels)),
            differences_table(f"differences{suffix}", f"Differences seed by seed{where}", rows, pairs, compared),
        ]
        save_curves(rows, levels, out / f"figures/curves{suffix}")
        if levels == results.scored_levels:
            save_scores(rows, {METRICS[key][0]: columns[METRICS[key][0]] for key in _PLOTTED}, out / "figures/scores")
            trials: list[list[Cell]] = [
                [row.label, trial.seed, trial.name, *map(float, values.values())]
                for row, of_row in zip(rows, scores, strict=True)
                for trial, values in zip(row.trials, of_row, strict=True)
            ]
            tables.append(Table("runs", f"Each seed{where}", ["Method", "Seed", "Run", *columns], trials))
    for table in tables:
        # The BOM is how Excel knows a CSV file for UTF-8.
        _write(out / f"tables/{table.name}.csv", csv := table.csv(), "utf-8" if csv.isascii() else "utf-8-sig")
        _write(out / f"tables/{table.name}.md", table.markdown())
        _write(out / f"tables/{table.name}.tex", table.latex())
    by_name, notes = {table.name: table for table in tables}, _notes(rows)
    templates = jinja2.Environment(loader=jinja2.PackageLoader("fmal_torchrl", "report"), autoescape=True)
    page = templates.get_template("page.html.jinja").render(
        tasks=results.tasks,
        used=len({trial.name for row in rows for trial in row.trials}),
        notes=notes,
        lead=SUFFIXES[results.scored_levels],
        tables=by_name,
        images={path.stem: _embedded(path) for path in (out / "figures").glob("*.png")},
        unadapted=[row for row in rows if row.adapted_as],
        metrics=METRICS,
        zip=zip,
    )
    _write(out / "index.html", page)
    return by_name, notes


def _notes(rows: Sequence[Row]) -> list[str]:
    trials, notes = [trial for row in rows for trial in row.trials], []
    if (reference := reference_row(rows)) is None:
        notes.append("Specialist scores are undefined: add a run with method=specialists and the same protocol.")
    else:
        if sum(row.method == "specialists" for row in rows) > 1:
            notes.append(f"Specialist scores are shares of the best specialists, {reference.label}.")
        tasks, (gain, error) = trials[0].results.tasks, specialist_gain(rows, trials[0].results.scored_levels)
        if unclear := np.array(tasks)[np.isnan(specialist_scores(gain, 0 * gain, gain, error))].tolist():
            notes.append(f"Specialist scores are undefined: specialists gained nothing clear on {', '.join(unclear)}.")
    if (evaluation := RunConfig.stored(trials[0].results.config).eval).in_full == "score":
        notes.append(
            f"With eval.in_full=score, returns have only {min(evaluation.periodic_episodes, evaluation.episodes)} "
            "episodes where no score or share of a peak reads them, and on training levels if a task has unseen ones."
        )
    if changed := beyond_defaults(rows, preset := trials[0].results.config["preset"]):
        words = " ".join(f"{key}={written(value)}" for key, value in changed.items())
        notes.append(f"Every row that reads these options has them changed from preset={preset}: {words}.")
    if told := [row.label.removesuffix(TOLD) for row in rows if row.trials[0].results.told_task]:
        notes.append(f"These are told which task they are playing, and the others are not: {', '.join(told)}.")
    if old := [row.label for row in rows if outdated(row.trials[0].settings)]:
        notes.append(f"These ran wholly or partly under an earlier definition of their method: {', '.join(old)}.")
    if over := [row.label for row in rows if any(trial.results.over_budget for trial in row.trials)]:
        notes.append(f"These kept more than their memory.budget: {', '.join(over)}.")
    if cut := [row.label for row in rows if any(trial.results.cut_episodes for trial in row.trials)]:
        notes.append(f"Episodes were cut at episode_limit for: {', '.join(cut)}.")
    if len({tuple(trial.seed for trial in row.trials) for row in rows}) > 1:
        notes.append("The methods were not all run on the same seeds.")
    for what, keys in _DECIDED_BY.items():
        for key in keys:
            values = sorted({setup[key] for trial in trials for setup in trial.results.setups if key in setup})
            if len(values) > 1:
                notes.append(f"The runs differ in {key} ({', '.join(values)}), so their {what} may not compare.")
    return notes


def _embedded(path: Path) -> dict[str, str | int]:
    """A figure, and the width in a page below which its text would be too small to read."""
    with Image.open(path) as image:
        return {"data": base64.b64encode(path.read_bytes()).decode(), "least_width": round(0.6 * image.width)}


def _write(path: Path, text: str, encoding: str = "utf-8") -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode(encoding, "backslashreplace"))
