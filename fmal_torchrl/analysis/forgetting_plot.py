"""Each task's return over a whole run."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from fmal_torchrl.analysis.style import TASK_COLOURS, drawing
from fmal_torchrl.training.results import Results

_LEVEL_SETS = (("train", "training levels", TASK_COLOURS[0], "-"), ("unseen", "unseen levels", TASK_COLOURS[1], "--"))


def save_forgetting_plot(results: Results, title: str, path: Path) -> None:
    """One panel per task, shaded while that task is trained, with the delivered policy as a star."""
    with drawing(path, 8, 1.2 + 1.8 * len(results.tasks), formats=["png"]) as figure:
        panels = figure.subplots(len(results.tasks), sharex=True, squeeze=False)[:, 0]
        for index, panel in enumerate(panels):
            _draw_task(panel, results, index)
        panels[-1].set_xlabel("environment steps")
        panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
        handles, labels = panels[0].get_legend_handles_labels()
        legend = dict(zip(labels, handles, strict=True))
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3)
        figure.suptitle(title)


def _draw_task(panel: Axes, results: Results, index: int) -> None:
    *curve, final = results.evaluations
    task, length = results.tasks[index], results.steps_per_task
    for levels, label, colour, style in _LEVEL_SETS:
        points = [(each.step, getattr(each, levels)[index], getattr(each, f"{levels}_error")[index]) for each in curve]
        steps, means, errors = np.array([point for point in points if point[1] is not None]).T
        panel.plot(steps, means, style, color=colour, marker=".", label=f"{label} (± standard error)")
        panel.fill_between(steps, means - errors, means + errors, color=colour, alpha=0.2, linewidth=0)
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
