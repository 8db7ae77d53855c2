"""Each task's return over a whole run."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from fmal_torchrl.training.results import Results

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
_LEVEL_SETS = (("train", "training levels", "#0072B2", "-"), ("unseen", "unseen levels", "#E69F00", "--"))


def save_forgetting_plot(results: Results, title: str, path: Path) -> None:
    """One panel per task, shaded while that task is trained, with the delivered policy as a star."""
    *curve, final = results.evaluations
    steps, length = [evaluation.step for evaluation in curve], results.steps_per_task
    figure = Figure(figsize=(8, 1.2 + 1.8 * len(results.tasks)), layout="constrained")
    panels = figure.subplots(len(results.tasks), sharex=True, squeeze=False)[:, 0]
    for index, (task, panel) in enumerate(zip(results.tasks, panels, strict=True)):
        for levels, label, colour, style in _LEVEL_SETS:
            means = [getattr(evaluation, levels)[index] for evaluation in curve]
            errors = [getattr(evaluation, f"{levels}_error")[index] for evaluation in curve]
            low = [mean - error for mean, error in zip(means, errors, strict=True)]
            high = [mean + error for mean, error in zip(means, errors, strict=True)]
            panel.plot(steps, means, style, color=colour, marker=".", label=f"{label} (± standard error)")
            panel.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
            delivered = getattr(final, levels)[index]
            panel.plot(
                final.step * 1.025,
                delivered,
                "*",
                color=colour,
                markersize=13,
                label=f"final policy, {label}",
            )
        for stage, trained in enumerate(results.sequence):
            panel.axvline((stage + 1) * length, color="0.4", linewidth=0.8)
            if trained == task:
                panel.axvspan(stage * length, (stage + 1) * length, color="0.92", zorder=0, label="task in training")
        panel.margins(y=0.12)
        panel.set_title(task, loc="left", fontsize="medium")
        panel.set(ylabel="return", xlim=(0, final.step * 1.05))
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("environment steps")
    panels[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
    handles, labels = panels[0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    figure.suptitle(title)
    figure.savefig(path, dpi=130)
