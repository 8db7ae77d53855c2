"""The report's figures."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from fmal_torchrl.analysis.style import drawing, method_styles
from fmal_torchrl.methods.names import short_name
from fmal_torchrl.report.selection import Row
from fmal_torchrl.report.tables import Estimate
from fmal_torchrl.results.metrics import bootstrap_interval
from fmal_torchrl.results.results import LEVEL_NAMES, episodes_in


def save_scores(
    rows: Sequence[Row], columns: Mapping[str, Sequence[Sequence[float]]], path: Path, shares_of: str = ""
) -> None:
    """A panel per column: each method's mean, interval and seeds. Shares of one thing have one scale, with 1 marked."""
    counts = {len(row.trials) for row in rows}
    # Among rows with intervals, one seed would otherwise look like many that agree.
    labels = [row.label + f" (n={len(row.trials)})" * (len(counts) > 1) for row in rows]
    longest, width = max(map(len, labels)), 1.4 if shares_of else 2.1
    with drawing(path, 0.6 + 0.065 * longest + width * len(columns), 1.1 + 0.27 * len(rows)) as figure:
        panels = figure.subplots(1, len(columns), sharex=bool(shares_of), sharey=True)
        for panel, (title, values) in zip(panels, columns.items(), strict=True):
            for place, (style, seeds) in enumerate(zip(_styles(rows), values, strict=True)):
                estimate = Estimate.over_seeds(seeds)
                if math.isnan(estimate.value):
                    panel.text(0.5, place, "undefined", transform=panel.get_yaxis_transform(), ha="center", va="center")
                    continue
                panel.plot(seeds, [place] * len(seeds), "|", color=style["color"], markersize=7)
                panel.plot([estimate.low, estimate.high], [place, place], color=style["color"], linewidth=2, alpha=0.6)
                panel.plot(estimate.value, place, **style)
            if shares_of:
                panel.axvline(1, color="0.6", linewidth=0.8, zorder=0)
            panel.set(xlabel=title, ylim=(len(rows) - 0.5, -0.5))
            panel.xaxis.set_major_locator(MaxNLocator(3, min_n_ticks=2))
            panel.grid(axis="y", color="0.92")
        panels[0].set_yticks(range(len(rows)), labels)
        spread = "Means, with 95% intervals and a tick for each seed" if max(counts) > 1 else "One seed"
        figure.suptitle(f"Shares of {shares_of}. {spread}" if shares_of else spread)


def save_curves(rows: Sequence[Row], levels: str, path: Path) -> None:
    """A panel per task: the network in training, and to the right of it each method's final policy."""
    results = rows[0].trials[0].results
    length, total = results.steps_per_task, results.steps_per_task * len(results.sequence)
    dashes: dict[str, Any] = defaultdict(lambda: itertools.cycle(["-", "--", ":", "-."]))
    styles: list[dict[str, Any]] = [
        style | {"linestyle": next(dashes[row.method]), "markersize": 5.5}
        for row, style in zip(rows, _styles(rows), strict=True)
    ]
    # The training of a run that adapted has that run's curve, and would hide it.
    twins = [next(other for other in _adapting_first(rows) if other.runs >= row.runs) for row in rows]
    labels = [
        row.label + f" (curve of {twin.label})" * (twin is not row) for row, twin in zip(rows, twins, strict=True)
    ]
    for row, twin, style in zip(rows, twins, styles, strict=True):
        style |= {} if twin is row else {"linestyle": ""}
    columns = max(1, min(6, 120 // (8 + max(map(len, labels)))))
    with drawing(path, 9, 0.9 + 2.4 * len(results.tasks) + 0.2 * math.ceil(len(rows) / columns)) as figure:
        panels = figure.subplots(len(results.tasks), 2, sharex="col", sharey="row", squeeze=False, width_ratios=[4, 1])
        for place, (row, style) in enumerate(zip(rows, styles, strict=True)):
            evaluations = row.trials[0].results.evaluations[:-1]
            steps = np.array([each.step for each in evaluations])
            whole = np.array([each.kind != "periodic" for each in evaluations])
            by_seed = [[*trial.results.evaluations[:-1], trial.final] for trial in row.trials]
            values = np.array([[getattr(evaluation, levels) for evaluation in each] for each in by_seed], float)
            mean, (low, high) = values.mean(0), bootstrap_interval(values)
            for task, (curve, final) in enumerate(panels):
                final.plot([place, place], [low[-1, task], high[-1, task]], color=style["color"])
                final.plot(place, mean[-1, task], **style)
                if twins[place] is not row:
                    continue
                known = ~np.isnan(mean[:-1, task])  # An extended run lacks some points.
                line = known if whole.all() else known & ~whole
                faint = {"marker": "", "linewidth": 1.2, "alpha": 1 if whole.all() else 0.6}
                curve.plot(steps[line], mean[:-1][line, task], **style | faint)
                band = {"color": style["color"], "alpha": 0.15, "linewidth": 0}
                curve.fill_between(steps[line], low[:-1][line, task], high[:-1][line, task], **band)
                curve.plot(steps[whole], mean[:-1][whole, task], **style | {"linestyle": ""})
                curve.vlines(steps[whole], low[:-1][whole, task], high[:-1][whole, task], style["color"], linewidth=1)
        for name, (curve, final) in zip(results.tasks, panels, strict=True):
            for stage in (stage for stage, trained in enumerate(results.sequence) if trained == name):
                curve.axvspan(stage * length, (stage + 1) * length, color="0.94", zorder=0)
            title = f"{name}: the network in training (shaded while on this task)"
            curve.set(title=title, ylabel="return", xlim=(-total / 100, total * 1.01))
            final.set(title="final policy", xticks=[], xlim=(-1, len(rows)))
        panels[-1, 0].set_xlabel("environment steps")
        panels[-1, 0].xaxis.set_major_formatter(EngFormatter(sep=""))
        handles = [Line2D([], [], **style) for style in styles]
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)
        where = f" on {LEVEL_NAMES[levels]}" * results.has_levels
        sizes = f"Markers: {episodes_in((each for each in results.evaluations if each.kind != 'periodic'), levels)}."
        sizes += "".join(f" Lines: {each.episodes} episodes." for each in results.of_kind("periodic")[:1])
        figure.suptitle(f"Mean return{where}, with 95% intervals over seeds. {sizes}")


def _adapting_first(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: bool(row.adapted_as))


def _styles(rows: Sequence[Row]) -> list[dict[str, Any]]:
    return method_styles([short_name(row.method) for row in rows])
