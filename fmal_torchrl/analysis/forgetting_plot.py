"""Each task's return over a whole run."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from fmal_torchrl.analysis.style import TASK_COLOURS, drawing
from fmal_torchrl.results.results import LEVEL_NAMES, Results, episodes_in

_LOOKS = {"train": (TASK_COLOURS[0], "-"), "unseen": (TASK_COLOURS[1], "--")}


def save_forgetting_plot(results: Results, title: str, path: Path) -> None:
    """A panel per task, shaded while it is trained, with the learner as dots and what was delivered as stars."""
    with drawing(path, 8, 1.6 + 1.8 * len(results.tasks), formats=["png"]) as figure:
        panels = figure.subplots(len(results.tasks), sharex=True, squeeze=False)[:, 0]
        for index, panel in enumerate(panels):
            _draw_task(panel, results, index)
        panels[-1].set_xlabel("environment steps")
        panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
        entries = (zip(*panel.get_legend_handles_labels(), strict=True) for panel in panels)
        legend = {label: handle for each in entries for handle, label in each}
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=2 + (not results.has_levels))
        figure.suptitle(f"{title}: mean returns with standard errors")


def _draw_task(panel: Axes, results: Results, index: int) -> None:
    *curve, final = results.evaluations
    task, length = results.tasks[index], results.steps_per_task
    for levels, (colour, style) in _LOOKS.items():
        where = f", {LEVEL_NAMES[levels]}" * results.has_levels
        # Samples of two sizes are not one series: the small ones get a faint line, and the large ones stand alone.
        for periodic in (True, False):
            known = [e for e in curve if (e.kind == "periodic") == periodic and getattr(e, levels)[index] is not None]
            if not known:
                continue
            means, errors = ([getattr(each, key)[index] for each in known] for key in (levels, f"{levels}_error"))
            line = style if periodic or not results.of_kind("periodic") else ""
            look: dict[str, Any] = (
                {"marker": ".", "alpha": 0.55, "linewidth": 1} if periodic else {"marker": "o", "capsize": 3}
            )
            name = f"learner{where}, {episodes_in(known, levels)}"
            panel.errorbar([e.step for e in known], means, errors, linestyle=line, color=colour, label=name, **look)
        if known := [each for each in results.deliveries or [final] if getattr(each, levels)[index] is not None]:
            means, errors = ([getattr(each, key)[index] for each in known] for key in (levels, f"{levels}_error"))
            beside = [each.step + min(0.015 * final.step, length / 4) for each in known]
            panel.errorbar(beside, means, errors, fmt="*:", color=colour, markersize=12, label=f"delivered{where}")
    panel.vlines(
        length * (1 + np.arange(len(results.sequence))),
        0,
        1,
        "0.4",
        linewidth=0.8,
        transform=panel.get_xaxis_transform(),
    )
    for stage in (stage for stage, trained in enumerate(results.sequence) if trained == task):
        panel.axvspan(stage * length, (stage + 1) * length, color="0.92", zorder=0, label="task in training")
    panel.margins(y=0.12)
    panel.set_title(task, loc="left")
    panel.set(ylabel="return", xlim=(0, final.step * 1.05))
