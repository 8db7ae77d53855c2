"""Each study's tables and figures, from the runs that are stored so far."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

import bench_plan
import numpy as np
import small_plan
from matplotlib.ticker import EngFormatter, NullLocator
from small_plan import FM_WITH_EQUAL_STATES, ROOMY
from study_runs import TUNING_SEED, Tuning
from study_scores import COLUMNS, Scores

from fmal_torchrl.analysis.style import drawing, method_styles
from fmal_torchrl.report.differences import paired
from fmal_torchrl.report.figures import save_scores
from fmal_torchrl.report.tables import Estimate, Table

type Curves = Mapping[str, Mapping[int, Estimate]]
SMALL_COMPARISONS = [
    *(("fmal", other) for other in ("lm", "fm_lm", FM_WITH_EQUAL_STATES, "distill", "experts", "fmal_plus")),
    *(("fmal", f"{other} fresh_outputs=false") for other in ("fmal", "gem", "agem", "der")),
    ("fam", "fm"),
    ("finetune", "finetune fresh_outputs=false"),
]


def bench_report(results: Path, figures: Path) -> dict[str, Table]:
    runs, tables = bench_plan.plan(results), {}
    if (trials := Scores(runs["tuning"], results, "unseen")).rows:
        tuning = bench_plan.tuning_so_far(results)
        tables["Tuning"] = tuning_table(trials, tuning, lambda each: bench_plan.finalists(each, results))
    for part in ("tuning", "main", "eight", *bench_plan.FURTHER):
        if not (scores := Scores(runs[part], results, "train" if part == "atari" else "unseen")).rows:
            continue
        ranked = scores.ranked()
        tables[f"{part}: scores"], tables[f"{part}: returns"] = scores.table(ranked), scores.returns(ranked)
        rows, games = [scores.rows[label] for label in ranked], scores.by_game(ranked)
        tables[f"{part}: scores by game"] = Table.over_seeds("", "", rows, games)
        tables[f"{part}: shares of peaks"] = scores.peaks(ranked)
        if part == "main":
            leading = [label for label in ranked if scores.rows[label].method in ("fmal_plus", "fmal")]
            tables["Differences"] = differences_table(scores, [(a, b) for a in leading for b in ranked if a != b])
            save_scores(rows, games, figures / "bench", shares_of="a specialist's gain on unseen levels")
    return tables | budgets(Scores([*runs["main"], *runs["budgets"]], results, "unseen"), figures / "bench_budgets")


def small_report(results: Path, figures: Path) -> dict[str, Table]:
    runs, tuning = small_plan.plan(results), small_plan.TUNING

    def scores(*parts: str) -> Scores:
        return Scores((run for part in parts for run in runs[part]), results, "train")

    def finalists(method: str) -> list[str]:
        return tuning.under_both_settings(method, results) if method in small_plan.NOT_ADAPTING else []

    if not (methods := scores("main", "others", "related", "ours")).rows:
        return {}
    everything = scores("main", "others", "related", "ours", "ablations", "budgets")
    tables = {
        "Tuning": tuning_table(scores("tuning", "outputs"), tuning, finalists),
        "Methods": methods.table(methods.ranked()),
        "Returns": methods.returns(methods.ranked()),
        "Differences": differences_table(everything, SMALL_COMPARISONS),
    }
    if (levels := scores("levels")).rows:
        tables["Levels"] = levels.table(levels.ranked())
    if (impala := scores("impala")).rows:
        tables["IMPALA"] = impala.returns(list(impala.rows), "train", "unseen")
    ranked = methods.ranked()
    save_scores([methods.rows[label] for label in ranked], methods.columns(ranked, COLUMNS[:3]), figures / "small")
    return tables | budgets(everything, figures / "small_budgets")


def tuning_table(scores: Scores, tuning: Tuning, finalists: Callable[[str], list[str]]) -> Table:
    def shown(words: str) -> str:
        label = words.replace(f" {ROOMY}", "")
        return f"{scores.of(label)[TUNING_SEED]:.2f}" if label in scores.rows else "not run"

    rows = []
    for method, (option, values) in tuning.trials.items():
        trials = (f"{value:g}: {shown(words)}" for value, words in zip(values, tuning.variants(method), strict=True))
        others = (f"{words}: {shown(words)}" for words in finalists(method)[1:])
        rows.append([method, option, "; ".join(trials), "; ".join(others)])
    return Table("", "", ["Method", "Option", "Trials", "Variants of the best"], rows)


def differences_table(scores: Scores, pairs: Iterable[Collection[str]]) -> Table:
    """Two methods of a seed share its first task and its evaluation levels, so they are compared seed by seed."""
    rows = []
    for pair in (pair for pair in pairs if scores.rows.keys() >= set(pair)):
        mean, gaps = paired(*map(scores.of, pair))
        rows.append([" \u2212 ".join(pair), mean, f"{sum(gap > 0 for gap in gaps.values())} of {len(gaps)}"])
    return Table("", "", ["Difference", "Specialist score", "Seeds above zero"], rows)


def budgets(scores: Scores, path: Path) -> dict[str, Table]:
    """The score of each method that ran at several budgets, on the seeds that all of those runs have."""
    found: dict[str, dict[int, dict[int, float]]] = {}
    for label, row in scores.rows.items():
        if not row.adapted_as and (budget := row.trials[0].settings.get("memory.budget")):
            name = " ".join(word for word in label.split() if not word.startswith("memory.budget"))
            found.setdefault(name, {})[budget] = scores.of(label)
    points = {name: curve for name, curve in found.items() if len(curve) > 1}
    if not points or not (seeds := set.intersection(*({*at} for curve in points.values() for at in curve.values()))):
        return {}
    curves = {
        name: {budget: Estimate.over_seeds([curve[budget][seed] for seed in seeds]) for budget in sorted(curve)}
        for name, curve in points.items()
    }
    ticks = sorted({budget for curve in curves.values() for budget in curve})
    save_budgets(curves, ticks, len(seeds), path)
    rows = [[name, *(curve.get(budget, "") for budget in ticks)] for name, curve in curves.items()]
    return {f"Budgets, on seeds {sorted(seeds)}": Table("", "", ["Method", *map(EngFormatter("B"), ticks)], rows)}


def save_budgets(curves: Curves, ticks: list[int], seeds: int, path: Path) -> None:
    with drawing(path, 5, 3.2) as figure:
        panel = figure.subplots()
        for name, curve in curves.items():
            values, lows, highs = np.array([(each.value, each.low, each.high) for each in curve.values()]).T
            panel.plot(list(curve), values, label=name, **(style := method_styles(name.split()[:1])[0]))
            panel.fill_between(list(curve), lows, highs, color=style["color"], alpha=0.12, linewidth=0)
        panel.axhline(1, color="0.6", linewidth=0.8)
        panel.set(xscale="log", xlabel="memory budget", ylabel="specialist score", xticks=ticks)
        panel.xaxis.set(major_formatter=EngFormatter("B"), minor_locator=NullLocator())
        panel.legend()
        figure.suptitle(f"Means of {seeds} seeds, with 95% intervals" if seeds > 1 else "One seed")
