"""Print every table of the study from the stored results, and draw its figures.

python benchmarks/study_report.py [--results FOLDER] [--figures FOLDER]
"""

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from matplotlib.ticker import EngFormatter, NullLocator
from study import RESULTS
from study_plan import (
    ADAPTING,
    FEW_SEEDS,
    FM_WITH_EQUAL_STATES,
    KEPT_OUTPUTS,
    ROOMY,
    TRIALS,
    TUNING_SEED,
    Run,
    plan,
    under_both_settings,
)

from fmal_torchrl.analysis.style import drawing, method_styles
from fmal_torchrl.report.differences import paired
from fmal_torchrl.report.figures import save_scores
from fmal_torchrl.report.scores import METRICS, score
from fmal_torchrl.report.selection import TOLD, Found, Row, make_rows
from fmal_torchrl.report.tables import Estimate, Table

COLUMNS = ("specialist_score", "worst_task", "plasticity", "megabytes", "minutes")
COMPARISONS = [
    ("fmal", "lm"),
    ("fmal", "fm_lm"),
    ("fmal", FM_WITH_EQUAL_STATES),
    ("fam", "fm"),
    ("fmal", "distill"),
    ("fmal", "gem fresh_outputs=false"),
    ("fmal", "agem fresh_outputs=false"),
    ("fmal", "der fresh_outputs=false"),
    ("experts", "fmal"),
    ("fmal_plus", "fmal"),
    ("fmal_plus", "distill"),
    ("fmal_plus", "lm"),
    ("fam+fmal_plus", "fmal_plus"),
    ("fmal", "fmal fresh_outputs=false"),
    ("finetune", "finetune fresh_outputs=false"),
    ("fmal_plus", "fmal_plus consolidate.teacher_share=0"),
    ("fmal_plus", "fmal_plus memory.selection=even"),
    ("fmal_plus", "fmal_plus memory.frame_bytes=0"),
]


class Scores:
    """The rows of some runs by label, each with its metrics by seed. A run that adapts gives two rows."""

    def __init__(self, runs: Iterable[Run], results: Path) -> None:
        variants: dict[str, Found] = {}
        for run in runs:
            if (path := run.stored(results)).exists():
                variants.setdefault(run.method, Found()).read(run.name, path)
        self.rows: dict[str, Row] = {}
        for words, found in variants.items():
            options = [word for word in words.split()[1:] if word != ROOMY]
            for row in make_rows(found):
                own = row.method == row.trials[0].results.method
                label = " ".join([words.split()[0] if own else row.method, *options])
                row.label = label + TOLD * row.trials[0].results.told_task
                self.rows.setdefault(label, row)

    def of(self, label: str, metric: str = "specialist_score") -> dict[int, float]:
        scores = score(row := self.rows[label], list(self.rows.values()), "train")
        return {trial.seed: each[metric] for trial, each in zip(row.trials, scores, strict=True)}

    def columns(self, labels: Iterable[str], metrics: Iterable[str]) -> dict[str, list[list[float]]]:
        return {METRICS[key][0]: [list(self.of(label, key).values()) for label in labels] for key in metrics}

    def ranked(self) -> list[str]:
        """Of a method that does not adapt, only the better setting of fresh_outputs."""
        best: dict[str, str] = {}
        for label in sorted(self.rows, key=lambda label: -np.mean(list(self.of(label).values()))):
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

    def returns(self, labels: list[str], unseen: bool = False) -> Table:
        rows = [self.rows[label] for label in labels]
        suffixes = {"train": "", "unseen": ", unseen"} if unseen else {"train": ""}
        columns = {
            task + suffix: [[getattr(trial.final, levels)[index] for trial in row.trials] for row in rows]
            for levels, suffix in suffixes.items()
            for index, task in enumerate(rows[0].trials[0].results.tasks)
        }
        return Table.over_seeds("", "", rows, columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=RESULTS / "study")
    parser.add_argument("--figures", type=Path, default=Path("report"))
    args = parser.parse_args()
    runs = plan(args.results)

    def scores(*parts: str) -> Scores:
        return Scores((run for part in parts for run in runs[part]), args.results)

    methods = scores("main", "others", "related", "experts")
    everything = scores("main", "others", "related", "experts", "ablations", "budgets")
    curves, seeds = budget_curves(everything)
    tables = {
        "Tuning": tuning_table(scores("tuning", "outputs"), args.results),
        "Methods": methods.table(methods.ranked()),
        "Returns": methods.returns(methods.ranked()),
        "Differences": differences_table(everything),
        f"Budgets, {seeds} seeds": budgets_table(curves),
    }
    if (levels := scores("levels")).rows:
        tables["Levels"] = levels.table(levels.ranked())
    if (impala := scores("impala")).rows:
        tables["IMPALA"] = impala.returns(list(impala.rows), unseen=True)
    for title, table in tables.items():
        print(f"{title}\n\n{table.markdown()}".replace("\\_", "_"))
    ranked = methods.ranked()
    save_scores([methods.rows[label] for label in ranked], methods.columns(ranked, COLUMNS[:3]), args.figures / "study")
    save_budgets(curves, seeds, args.figures / "budgets")


def tuning_table(scores: Scores, results: Path) -> Table:
    def shown(words: str) -> str:
        label = words.replace(f" {ROOMY}", "")
        return f"{scores.of(label)[TUNING_SEED]:.2f}" if label in scores.rows else "not run"

    rows = []
    for method, (option, values) in TRIALS.items():
        other = [] if method.split()[0] in ADAPTING else under_both_settings(method, results)[1:]
        trials = (f"{value:g}: {shown(f'{method} {option}={value:g}')}" for value in values)
        rows.append([method, option, *trials, "".join(map(shown, other))])
    return Table("", "", ["Method", "Option", "", "", "", "The best, with the other fresh_outputs"], rows)


def differences_table(scores: Scores) -> Table:
    """Two methods of a seed share its first task and its evaluation levels, so they are compared seed by seed."""
    rows = []
    for pair in (pair for pair in COMPARISONS if scores.rows.keys() >= set(pair)):
        mean, gaps = paired(*map(scores.of, pair))
        rows.append([" \u2212 ".join(pair), mean, f"{sum(gap > 0 for gap in gaps.values())} of {len(gaps)}"])
    return Table("", "", ["Difference", "Specialist score", "Seeds above zero"], rows)


def budget_curves(scores: Scores) -> tuple[dict[str, dict[int, Estimate]], int]:
    """Per method the score at each budget, on the seeds that all of them have, and the number of those."""
    curves: dict[str, dict[int, dict[int, float]]] = {name: {} for name in ("fmal", "lm")}
    for label, row in scores.rows.items():
        if row.method in curves and all(word.startswith("memory.budget") for word in label.split()[1:]):
            curves[row.method][row.trials[0].settings["memory.budget"]] = scores.of(label)
    curves = {name: curve for name, curve in curves.items() if len(curve) > 1}
    seeds = set(FEW_SEEDS).intersection(*(point for curve in curves.values() for point in curve.values()))
    return {
        name: {budget: Estimate.over_seeds([curve[budget][seed] for seed in seeds]) for budget in sorted(curve)}
        for name, curve in curves.items()
    }, len(seeds)


def budgets_table(curves: Mapping[str, Mapping[int, Estimate]]) -> Table:
    budgets = sorted({budget for curve in curves.values() for budget in curve})
    rows = [[name, *(curve.get(budget, "") for budget in budgets)] for name, curve in curves.items()]
    return Table("", "", ["Method", *map(EngFormatter("B"), budgets)], rows)


def save_budgets(curves: Mapping[str, Mapping[int, Estimate]], seeds: int, path: Path) -> None:
    with drawing(path, 5, 3.2) as figure:
        panel = figure.subplots()
        for name, curve in curves.items():
            values, lows, highs = np.array([(each.value, each.low, each.high) for each in curve.values()]).T
            panel.plot(list(curve), values, label=name, **(style := method_styles([name])[0]))
            panel.fill_between(list(curve), lows, highs, color=style["color"], alpha=0.12, linewidth=0)
        panel.axhline(1, color="0.6", linewidth=0.8)
        panel.set(xscale="log", xlabel="memory budget", ylabel="specialist score", xticks=list(curves["lm"]))
        panel.xaxis.set(major_formatter=EngFormatter("B"), minor_locator=NullLocator())
        panel.legend()
        figure.suptitle(f"Means of {seeds} seeds, with 95% intervals" if seeds > 1 else "One seed")


if __name__ == "__main__":
    main()
