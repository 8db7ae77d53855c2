"""The stored runs of a study as rows with scores."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from small_plan import ADAPTING, ROOMY
from study_runs import KEPT_OUTPUTS, Run

from fmal_torchrl.methods.redefined import labelled
from fmal_torchrl.report.scores import METRICS, ByTask, peaks_by_task, returns_by_task, score, scores_by_task
from fmal_torchrl.report.selection import TOLD, Found, Row, make_rows
from fmal_torchrl.report.tables import Table

COLUMNS = ("specialist_score", "worst_task", "plasticity", "least_kept", "megabytes", "minutes")


class Scores:
    """The rows of some runs by label, each with its metrics by seed. A run that adapts gives two rows."""

    def __init__(self, runs: Iterable[Run], results: Path, levels: str) -> None:
        self.levels = levels
        variants: dict[str, Found] = {}
        for run in runs:
            if (path := run.stored(results)).exists():
                variants.setdefault(run.method, Found()).read(run.name, path)
        self.rows: dict[str, Row] = {}
        for words, found in variants.items():
            options = [word for word in words.split()[1:] if word != ROOMY]
            for row in make_rows(found):
                own = row.method == row.trials[0].results.method
                # The options of a last step do not describe the training before it.
                spare = () if own else ("adapt.", *["memory."] * (row.method == "finetune"))
                shown = (word for word in options if not word.startswith(spare))
                label = labelled(" ".join([words.split()[0] if own else row.method, *shown]), row.trials[0].settings)
                row.label = label + TOLD * row.trials[0].results.told_task
                self.rows.setdefault(label, row)

    def of(self, label: str, metric: str = "specialist_score") -> dict[int, float]:
        scores = score(row := self.rows[label], list(self.rows.values()), self.levels)
        return {trial.seed: each[metric] for trial, each in zip(row.trials, scores, strict=True)}

    def columns(self, labels: Iterable[str], metrics: Iterable[str]) -> dict[str, list[list[float]]]:
        return {METRICS[key][0]: [list(self.of(label, key).values()) for label in labels] for key in metrics}

    def ranked(self) -> list[str]:
        """Of a method that does not adapt, only the better setting of fresh_outputs."""
        best: dict[str, str] = {}
        for label in sorted(self.rows, key=lambda label: -np.nan_to_num(np.mean(list(self.of(label).values())))):
            best.setdefault(
                label if self.rows[label].method in ADAPTING else label.replace(f" {KEPT_OUTPUTS}", ""), label
            )
        return list(best.values())

    def table(self, labels: list[str]) -> Table:
        table = Table.over_seeds("", "", [self.rows[label] for label in labels], self.columns(labels, COLUMNS))
        for label, row in zip(labels, table.rows, strict=True):
            row[-2:] = [float(np.median(list(self.of(label, key).values()))) for key in COLUMNS[-2:]]
            if slow := sum(trial.results.setup["precision"] == "float32" for trial in self.rows[label].trials):
                row[0] = f"{row[0]} ({slow} in float32)"
        return table

    def returns(self, labels: list[str], *level_sets: str) -> Table:
        rows, suffixes = [self.rows[label] for label in labels], {"train": "", "unseen": ", unseen"}
        columns = {
            task + suffixes[levels]: values
            for levels in level_sets or [self.levels]
            for task, values in returns_by_task(rows, levels).items()
        }
        return Table.over_seeds("", "", rows, columns)

    def by_game(self, labels: list[str]) -> ByTask:
        """The specialist score, and that of each game. The specialists must be among ``labels``."""
        games = scores_by_task([self.rows[label] for label in labels], self.levels)
        return self.columns(labels, COLUMNS[:1]) | games

    def peaks(self, labels: list[str]) -> Table:
        rows = [self.rows[label] for label in labels]
        return Table.over_seeds("", "", rows, peaks_by_task(rows, self.levels))
