"""Figures that follow each task through the stages of a run."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fmal_torchrl.analysis.style import drawing, task_style
from fmal_torchrl.results.metrics import Array
from fmal_torchrl.results.results import LEVEL_NAMES

_MEASURES = {"drift": "distance from the stored map", "entropy": "entropy of the map (nats)", "cka": "linear CKA"}


def save_return_matrix(stages: Sequence[str], tasks: Sequence[str], returns: Array, path: Path) -> None:
    """Games score on different scales, so each task's column has the whole range of colour."""
    span = np.ptp(returns, axis=0)
    shade = (returns - returns.min(0)) / np.where(span > 0, span, 1)
    with drawing(path, 3.6 + 0.7 * len(tasks), 1.6 + 0.4 * len(stages)) as figure:
        panel = figure.subplots()
        image = panel.imshow(shade, cmap="cividis", vmin=0, vmax=1, aspect="auto")
        for (row, column), value in np.ndenumerate(returns):
            colour = "white" if shade[row, column] < 0.6 else "black"
            panel.text(
                column,
                row,
                f"{value:.{1 + (abs(value) < 10)}f}",
                ha="center",
                va="center",
                color=colour,
                in_layout=False,
            )
        panel.set_xticks(range(len(tasks)), tasks, rotation=30, ha="right")
        panel.set_yticks(range(len(stages)), stages)
        panel.set(xlabel="task played", ylabel="policy", title="Mean return")
        bar = figure.colorbar(image, label="within the task")
        bar.set_ticks([0, 1], labels=["lowest", "highest"])


def save_measures(stages: Sequence[str], measures: Mapping[str, Mapping[str, Mapping[str, Array]]], path: Path) -> None:
    """``measures[task][levels][name]`` has a value per stage."""
    sets = [levels for levels in LEVEL_NAMES if any(levels in measured for measured in measures.values())]
    with drawing(path, max(9.0, 0.6 * len(stages)), 1.6 + 2 * len(sets) + 0.2 * (len(measures) // 5)) as figure:
        panels = figure.subplots(len(sets), len(_MEASURES), sharex=True, sharey="col", squeeze=False)
        for row, levels in zip(panels, sets, strict=True):
            for panel, (name, label) in zip(row, _MEASURES.items(), strict=True):
                for index, (task, measured) in enumerate(measures.items()):
                    panel.plot(measured[levels][name] if levels in measured else [], label=task, **task_style(index))
                panel.set(title=LEVEL_NAMES[levels] * (len(sets) > 1), ylabel=label)
                panel.set_xticks(range(len(stages)), stages, rotation=30 if len(stages) < 9 else 90, ha="right")
        figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
        figure.suptitle("Maps and embeddings of each task's states, against those at the end of that task")


def save_embeddings(stages: Sequence[str], embeddings: Mapping[str, Array], path: Path) -> None:
    """``embeddings[task]`` is ``[stages, states, features]``. One fit places them all, so the panels compare."""
    from sklearn.decomposition import PCA  # These take seconds to load.
    from sklearn.manifold import TSNE

    together = np.concatenate(list(embeddings.values()), axis=1)
    flat = together.reshape(-1, together.shape[-1])
    # Features grow in training. Unscaled, each stage would be a cluster of its own for that reason alone.
    flat = flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(1e-30)
    reduced = PCA(min(50, *flat.shape), random_state=0).fit_transform(flat)
    fit = TSNE(perplexity=min(30, (len(flat) - 1) / 3), max_iter=500, random_state=0)
    points = fit.fit_transform(reduced).reshape(*together.shape[:-1], 2)
    by_task = np.split(points, np.cumsum([each.shape[1] for each in embeddings.values()])[:-1], axis=1)
    columns = min(len(stages), 4)
    rows = math.ceil(len(stages) / columns)
    with drawing(path, 0.4 + 2.6 * columns, 1.0 + 2.6 * rows + 0.2 * (len(embeddings) // 4)) as figure:
        panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flatten()
        for stage, (panel, title) in enumerate(zip(panels, stages, strict=False)):
            for index, task in enumerate(embeddings):
                panel.scatter(*by_task[index][stage].T, s=12, alpha=0.8, linewidths=0, label=task, **task_style(index))
            panel.set(title=title, xticks=[], yticks=[], xlabel="t-SNE 1", ylabel="t-SNE 2")
        for unused in panels[len(stages) :]:
            unused.remove()
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, markerscale=1.6)
        figure.suptitle("The CNN's output on each task's states, scaled to unit length")
