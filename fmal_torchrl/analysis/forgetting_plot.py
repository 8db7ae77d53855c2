"""Each task's return over a whole run."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from fmal_torchrl.analysis.style import TASK_COLOURS, drawing
from fmal_torchrl.training.results import Results

_LEVEL_SETS = (("train", "training levels", TASK_COLOURS[0], "-"), ("unseen", "unseen levels", TASK_COLOURS[1], "--"))


def save_forgetting_plot(results: Results, title: str, path: Path) -> None:
    """One panel per task, shaded while that task is trained, with the delivered policy as a star."""
    with drawing(path, 8, 1.4 + 1.8 * len(results.tasks), formats=["png"]) as figure:
        panels = figure.subplots(len(results.tasks), sharex=True, squeeze=False)[:, 0]
        for index, panel in enumerate(panels):
            _draw_task(panel, results, index)
        panels[-1].set_xlabel("environment steps")
        panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
        handles, labels = panels[0].get_legend_handles_labels()
        legend = dict(zip(labels, handles, strict=True))
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3)
        figure.suptitle(f"{title}: mean returns with standard errors")


def _draw_task(panel: Axes, results: Results, index: int) -> None:
    *curve, final = results.evaluations
    task, length = results.tasks[index], results.steps_per_task
    for levels, label, colour, style in _LEVEL_SETS:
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
            name = f"{label}, {known[0].episodes} episodes"
            panel.errorbar([e.step for e in known], means, errors, linestyle=line, color=colour, label=name, **look)
        delivered = getattr(final, levels)[index]
        panel.plot(final.step * 1.025, delivered, "*", color=colour, markersize=13, label=f"final policy, {label}")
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
