"""Each row's metrics, seed by seed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from fmal_torchrl.report.selection import Row, Trial
from fmal_torchrl.results import metrics
from fmal_torchrl.results.metrics import Array
from fmal_torchrl.results.results import Evaluation

# Each metric's title and meaning.
METRICS = {
    "specialist_score": (
        "Specialist score",
        "The final gain over the untrained policy as a share of a specialist's gain, averaged over tasks.",
    ),
    "worst_task": ("Worst task", "The lowest such share of any task."),
    "plasticity": ("Plasticity", "The same share just after each task's own training, averaged over tasks."),
    "performance": (
        "Normalised performance",
        "The final return as a share of each task's range of scores, averaged over tasks.",
    ),
    "backward_transfer": ("Backward transfer", "On that scale, the change in an old task since its training."),
    "forward_transfer": ("Forward transfer", "On that scale, the gain on a task before its first training."),
    "cora_forgetting": (
        "CORA forgetting",
        "What one more task takes from the delivered policy on an earlier one, in tenths of its largest return.",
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
    finals = [np.mean([trial.final.train for trial in row.trials], 0) for row in specialists]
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


def score(trial: Trial, levels: str, gain: tuple[Array, Array]) -> dict[str, Any]:
    """Every entry of ``METRICS``."""
    results = trial.results
    sequence = [results.tasks.index(name) for name in results.sequence]
    (untrained, final), _ = _measured([results.evaluations[0], trial.final], levels)
    returns, _ = _measured(results.of_kind("after_task"), levels)
    delivered = _measured(trial.policies, levels)[0] if trial.policies else np.full_like(returns, np.nan)
    forgetting, _ = metrics.cora_metrics(delivered, untrained, sequence, *_peaks(trial, trial.policies, levels))
    _, transfer = metrics.cora_metrics(returns, untrained, sequence, *_peaks(trial, [], levels))
    shares = metrics.specialist_scores(final, untrained, *gain)
    low, high = np.array([task.score_range or (np.nan, np.nan) for task in results.definitions]).T
    scaled_returns, scaled_untrained, scaled_final = (
        (each - low) / (high - low) for each in (returns, untrained, final)
    )
    return {
        "specialist_score": shares.mean(),
        "worst_task": shares.min(),
        "plasticity": metrics.specialist_scores(metrics.just_learned(returns, sequence), untrained, *gain).mean(),
        "performance": scaled_final.mean(),
        "backward_transfer": metrics.backward_transfer(scaled_returns, scaled_final, sequence),
        "forward_transfer": metrics.forward_transfer(scaled_returns, scaled_untrained, sequence),
        "cora_forgetting": forgetting,
        "cora_transfer": transfer,
        "megabytes": trial.memory_bytes / 1e6,
        "minutes": trial.seconds / 60,
    }


def _peaks(trial: Trial, others: Sequence[Evaluation], levels: str) -> tuple[Array, Array]:
    """Per task, the largest absolute return of the learner and in ``others``, and its standard error."""
    means, errors = _measured([*trial.results.evaluations[:-1], *others], levels)
    peak = np.nan_to_num(np.abs(means), nan=-1).argmax(0), np.arange(means.shape[1])
    return np.abs(means[peak]), errors[peak]


def _measured(evaluations: Sequence[Evaluation], levels: str) -> tuple[Array, Array]:
    """Means and standard errors as ``[evaluations, tasks]``."""
    means, errors = ([getattr(each, key) for each in evaluations] for key in (levels, f"{levels}_error"))
    return np.array(means, float), np.array(errors, float)
