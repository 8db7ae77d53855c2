"""The report's figures."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter

from fmal_torchrl.analysis.metrics import bootstrap_interval
from fmal_torchrl.analysis.style import drawing, method_style
from fmal_torchrl.methods.names import short_name
from fmal_torchrl.report.selection import Row
from fmal_torchrl.report.tables import Estimate


def save_scores(rows: Sequence[Row], columns: Mapping[str, Sequence[Sequence[float]]], path: Path) -> None:
    """A panel per metric: each method's mean, interval and seeds."""
    longest = max(len(row.label) for row in rows)
    with drawing(path, 0.6 + 0.065 * longest + 2.1 * len(columns), 1.1 + 0.27 * len(rows)) as figure:
        panels = figure.subplots(1, len(columns), sharey=True)
        for panel, (title, values) in zip(panels, columns.items(), strict=True):
            for place, (row, seeds) in enumerate(zip(rows, values, strict=True)):
                estimate, style = Estimate.over_seeds(seeds), _style(row)
                if math.isnan(estimate.value):
                    panel.text(0.5, place, "undefined", transform=panel.get_yaxis_transform(), ha="center", va="center")
                    continue
                panel.plot(seeds, [place] * len(seeds), "|", color=style["color"], markersize=7)
                panel.plot([estimate.low, estimate.high], [place, place], color=style["color"], linewidth=2, alpha=0.6)
                panel.plot(estimate.value, place, **style)
            panel.set(xlabel=title, ylim=(len(rows) - 0.5, -0.5))
            panel.grid(axis="y", color="0.92")
        panels[0].set_yticks(range(len(rows)), [row.label for row in rows])
        figure.suptitle("Means on training levels, with 95% intervals and a tick for each seed")


def save_curves(rows: Sequence[Row], levels: str, path: Path) -> None:
    """A panel per task: the network in training, and to the right of it each method's final policy."""
    results = rows[0].trials[0].results
    length, total = results.steps_per_task, results.steps_per_task * len(results.sequence)
    dashes: dict[str, Any] = defaultdict(lambda: itertools.cycle(["-", "--", ":", "-."]))
    styles = [_style(row) | {"linestyle": next(dashes[row.method]), "markersize": 4.5} for row in rows]
    columns = max(1, min(6, 120 // (8 + max(len(row.label) for row in rows))))
    with drawing(path, 9, 0.9 + 2.4 * len(results.tasks) + 0.2 * math.ceil(len(rows) / columns)) as figure:
        panels = figure.subplots(len(results.tasks), 2, sharex="col", sharey="row", squeeze=False, width_ratios=[4, 1])
        for place, (row, style) in enumerate(zip(rows, styles, strict=True)):
            steps = np.array([evaluation.step for evaluation in row.trials[0].results.evaluations[:-1]])
            by_seed = [[*trial.results.evaluations[:-1], trial.final] for trial in row.trials]
            values = np.array([[getattr(evaluation, levels) for evaluation in each] for each in by_seed], float)
            mean, (low, high) = values.mean(0), bootstrap_interval(values)
            for task, (curve, final) in enumerate(panels):
                known = np.flatnonzero(~np.isnan(mean[:-1, task]))  # An extended run lacks some points.
                every = max(1, len(known) // 12)
                curve.plot(steps[known], mean[known, task], label=row.label, linewidth=1.2, markevery=every, **style)
                band = {"color": style["color"], "alpha": 0.15, "linewidth": 0}
                curve.fill_between(steps[known], low[known, task], high[known, task], **band)
                final.plot([place, place], [low[-1, task], high[-1, task]], color=style["color"])
                final.plot(place, mean[-1, task], **style)
        for name, (curve, final) in zip(results.tasks, panels, strict=True):
            for stage in (stage for stage, trained in enumerate(results.sequence) if trained == name):
                curve.axvspan(stage * length, (stage + 1) * length, color="0.94", zorder=0)
            curve.set(title=f"{name} (shaded while it is trained)", ylabel="return", xlim=(-total / 100, total * 1.01))
            final.set(title="final policy", xticks=[], xlim=(-1, len(rows)))
        panels[-1, 0].set_xlabel("environment steps")
        panels[-1, 0].xaxis.set_major_formatter(EngFormatter(sep=""))
        handles = panels[0, 0].get_lines()
        figure.legend(handles, [row.label for row in rows], loc="outside lower center", ncols=columns)
        where = "training" if levels == "train" else levels
        figure.suptitle(f"Mean return on {where} levels, with 95% intervals over seeds")


def _style(row: Row) -> dict[str, Any]:
    return dict(method_style(short_name(row.method)))
