"""Each row's metrics, seed by seed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from fmal_torchrl.report.selection import Row, Trial
from fmal_torchrl.results import metrics
from fmal_torchrl.results.metrics import Array
from fmal_torchrl.results.results import Evaluation, Results

type ByTask = dict[str, list[list[float]]]  # For each task and row, a value per seed.

# Each metric's title and meaning.
METRICS = {
    "specialist_score": (
        "Specialist score",
        "The final gain over the untrained policy as a share of a specialist's gain, averaged over tasks.",
    ),
    "worst_task": ("Worst task", "The lowest such share of any task."),
    "plasticity": ("Plasticity", "The same share just after each task's own training, averaged over tasks."),
    "kept": (
        "Share of peak",
        "The final gain as a share of the learner's at the end of its best training on a task, averaged over tasks.",
    ),
    "least_kept": ("Least share of peak", "The lowest such share of any task."),
    "performance": (
        "Normalised performance",
        "The final return as a share of each task's range of scores, averaged over tasks.",
    ),
    "backward_transfer": ("Backward transfer", "On that scale, the change in an old task since its training."),
    "forward_transfer": ("Forward transfer", "On that scale, the gain on a task before its first training."),
    "learning_transfer": (
        "Continual World transfer",
        "On that scale, the gain over specialists while a task is learned, as a share of what they fall short of 1.",
    ),
    "cora_forgetting": (
        "CORA forgetting",
        "What one more task takes from the delivered policy on an earlier one, in tenths of its largest return in "
        "any of the method's seeds.",
    ),
    "cora_transfer": (
        "CORA zero-shot transfer",
        "What one task's training adds to the learner on a later task, in the same unit.",
    ),
    "megabytes": ("MB kept", "All that the method keeps besides one network."),
    "minutes": ("Minutes", "Wall time of training, recording, evaluation, adaptation and checkpoints."),
}


def reference_row(rows: Sequence[Row]) -> Row | None:
    """The specialists that scores are shares of. Of several settings, the one with the best mean rank on the tasks."""
    if not (specialists := [row for row in rows if row.method == "specialists"]):
        return None
    finals = [
        np.mean([getattr(each.final, each.results.scored_levels) for each in row.trials], 0) for row in specialists
    ]
    return specialists[stats.rankdata(finals, axis=0).sum(1).argmax()]


def specialist_gain(rows: Sequence[Row], levels: str) -> tuple[Array, Array]:
    """Per task, the specialists' mean gain over the untrained policy, and its standard error. NaN without them."""
    if (reference := reference_row(rows)) is None:
        return (unknown := np.full(len(rows[0].trials[0].results.tasks), np.nan)), unknown
    trials = reference.trials
    (before, before_error), (after, after_error) = (
        _measured(evaluations, levels)
        for evaluations in ([trial.results.evaluations[0] for trial in trials], [trial.final for trial in trials])
    )
    gains = after - before
    of_episodes = np.sqrt((before_error**2 + after_error**2).sum(0)) / len(trials)
    of_seeds = gains.std(0, ddof=1) / np.sqrt(len(trials)) if len(trials) > 1 else 0
    return gains.mean(0), np.maximum(of_episodes, of_seeds)


def score(row: Row, rows: Sequence[Row], levels: str) -> list[dict[str, Any]]:
    """For each seed of ``row``, every entry of ``METRICS``. The specialists are among ``rows``."""
    gain, largest, reference = specialist_gain(rows, levels), _largest(row, levels), reference_row(rows)
    areas = np.mean([_areas(trial.results, levels) for trial in reference.trials], 0) if reference else gain[0]
    return [_score(trial, levels, gain, largest, areas) for trial in row.trials]


def returns_by_task(rows: Sequence[Row], levels: str) -> ByTask:
    return _by_task(rows, lambda trial: np.array(getattr(trial.final, levels), float))


def scores_by_task(rows: Sequence[Row], levels: str) -> ByTask:
    """The specialists are among ``rows``."""
    gain = specialist_gain(rows, levels)
    return _by_task(rows, lambda trial: _specialist_scores(trial, levels, gain))


def peaks_by_task(rows: Sequence[Row], levels: str) -> ByTask:
    return _by_task(rows, lambda trial: _shares_of_peaks(trial, levels))


def _by_task(rows: Sequence[Row], measure: Callable[[Trial], Array]) -> ByTask:
    values = [np.array([*map(measure, row.trials)]) for row in rows]
    return {task: [each[:, at].tolist() for each in values] for at, task in enumerate(rows[0].trials[0].results.tasks)}


def _specialist_scores(trial: Trial, levels: str, gain: tuple[Array, Array]) -> Array:
    (untrained, final), _ = _measured([trial.results.evaluations[0], trial.final], levels)
    return metrics.specialist_scores(final, untrained, *gain)


def _shares_of_peaks(trial: Trial, levels: str) -> Array:
    results = trial.results
    (untrained, final), (untrained_error, _) = _measured([results.evaluations[0], trial.final], levels)
    returns, errors = _measured(results.of_kind("after_task"), levels)
    peaks = metrics.peak_stages(returns, [*map(results.tasks.index, results.sequence)]), range(len(final))
    return metrics.specialist_scores(
        final, untrained, returns[peaks] - untrained, np.hypot(errors[peaks], untrained_error)
    )


def _score(trial: Trial, levels: str, gain: tuple[Array, Array], largest: Array, areas: Array) -> dict[str, Any]:
    results = trial.results
    sequence = [results.tasks.index(name) for name in results.sequence]
    (untrained, final), _ = _measured([results.evaluations[0], trial.final], levels)
    returns, _ = _measured(results.of_kind("after_task"), levels)
    delivered = _measured(trial.policies, levels)[0] if trial.policies else np.full_like(returns, np.nan)
    forgetting, _ = metrics.cora_metrics(delivered, untrained, sequence, largest)
    _, transfer = metrics.cora_metrics(returns, untrained, sequence, largest)
    shares = _specialist_scores(trial, levels, gain)
    kept = _shares_of_peaks(trial, levels)
    scaled_returns, scaled_untrained, scaled_final = (
        _normalised(each, results) for each in (returns, untrained, final)
    )
    return {
        "specialist_score": shares.mean(),
        "worst_task": shares.min(),
        "plasticity": metrics.specialist_scores(metrics.just_learned(returns, sequence), untrained, *gain).mean(),
        "kept": kept.mean(),
        "least_kept": kept.min(),
        "performance": scaled_final.mean(),
        "backward_transfer": metrics.backward_transfer(scaled_returns, scaled_final, sequence),
        "forward_transfer": metrics.forward_transfer(scaled_returns, scaled_untrained, sequence),
        "learning_transfer": metrics.learning_transfer(_areas(results, levels), areas),
        "cora_forgetting": forgetting,
        "cora_transfer": transfer,
        "megabytes": trial.memory_bytes / 1e6,
        "minutes": trial.seconds / 60,
    }


def _largest(row: Row, levels: str) -> Array:
    """Per task, the largest absolute return of any seed's learner or delivered policy."""
    seen = [each for trial in row.trials for each in (*trial.results.evaluations[:-1], *trial.policies)]
    return np.nan_to_num(np.abs(_measured(seen, levels)[0])).max(0)


def _areas(results: Results, levels: str) -> Array:
    """Per task, the learner's mean normalised return within and after its first training. NaN if only after."""
    areas = np.full(len(results.tasks), np.nan)
    for index, name in enumerate(results.tasks):
        start = results.sequence.index(name) * results.steps_per_task
        during = [each for each in results.evaluations[:-1] if 0 < each.step - start <= results.steps_per_task]
        if len(during) > 1:
            areas[index] = _normalised(_measured(during, levels)[0], results)[:, index].mean()
    return areas


def _normalised(returns: Array, results: Results) -> Array:
    low, high = np.array([task.score_range or (np.nan, np.nan) for task in results.definitions]).T
    return (returns - low) / (high - low)


def _measured(evaluations: Sequence[Evaluation], levels: str) -> tuple[Array, Array]:
    """Means and standard errors as ``[evaluations, tasks]``."""
    means, errors = ([getattr(each, key) for each in evaluations] for key in (levels, f"{levels}_error"))
    return np.array(means, float), np.array(errors, float)
