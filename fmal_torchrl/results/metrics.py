"""Continual-learning metrics. NaN stands for a value that is undefined.

``returns[j, i]`` is the return on task ``i`` after the ``j``-th training, and ``sequence[j]`` is the task of that
training. ``untrained`` and ``final`` hold a return per task.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy  # It loads its slow parts at their first use.
from numpy.typing import NDArray

type Array = NDArray[Any]
_RESAMPLES = 10_000
# A divisor counts as zero unless it is this many standard errors above it.
_STANDARD_ERRORS = 2


def specialist_scores(final: Array, untrained: Array, gain: Array, gain_error: Array) -> Array:
    """Per task, the gain over the untrained policy as a share of the specialist's ``gain``."""
    return (final - untrained) / _clearly_positive(gain, gain_error)


def just_learned(returns: Array, sequence: Sequence[int]) -> Array:
    """Per task, the return right after its last training."""
    last = {task: stage for stage, task in enumerate(sequence)}
    return np.array([returns[last[task], task] for task in range(returns.shape[1])])


def peak_stages(returns: Array, sequence: Sequence[int]) -> Array:
    """Per task, the one of its own trainings that ended with the best return."""
    is_own = np.equal.outer(sequence, range(returns.shape[1]))
    return np.where(is_own, np.nan_to_num(returns, nan=-1e300), -np.inf).argmax(0)


def backward_transfer(returns: Array, final: Array, sequence: Sequence[int]) -> float:
    """The mean change since a task was last trained, over all tasks but the last trained."""
    return _mean(np.delete(final - just_learned(returns, sequence), sequence[-1]))


def forward_transfer(returns: Array, untrained: Array, sequence: Sequence[int]) -> float:
    """GEM's: the mean gain on a task just before its first training, over all tasks but the first."""
    tasks = set(sequence) - {sequence[0]}
    return _mean([returns[sequence.index(task) - 1, task] - untrained[task] for task in tasks])


def learning_transfer(area: Array, reference: Array) -> float:
    """Continual World's forward transfer: the mean share of the area above the reference's curve that was gained.

    Each holds, per task, the mean normalised score during its training.
    """
    return _mean((area - reference) / _clearly_positive(1 - reference))


def first_pass(sequence: Sequence[object]) -> int:
    """The number of trainings before the first that revisits a task."""
    return next((stage for stage, task in enumerate(sequence) if task in sequence[:stage]), len(sequence))


def cora_metrics(returns: Array, untrained: Array, sequence: Sequence[int], largest: Array) -> tuple[float, float]:
    """CORA's mean isolated forgetting and zero-shot transfer, up to the first training that revisits a task.

    ``largest`` is the largest absolute return seen on each task, in any seed of the method.
    """
    gains = 10 * np.diff(np.vstack([untrained, returns]), axis=0) / _clearly_positive(largest)
    count = first_pass(sequence)
    forgetting = [-gains[stage, task] for stage in range(count) for task in sequence[:stage]]
    transfer = [gains[stage, task] for stage in range(count) for task in sequence[stage + 1 : count]]
    return _mean(forgetting), _mean(transfer)


def interquartile_mean(values: Array, axis: int = 0) -> Array:
    """The mean without the lowest and the highest quarter, each rounded down."""
    return scipy.stats.trim_mean(values, 0.25, axis=axis)


def bootstrap_interval(values: Array, statistic: Callable[..., Array] = np.mean) -> tuple[Array, Array]:
    """The 95% percentile interval over the first axis. One value has none."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan), np.full(values.shape[1:], np.nan)
    rows = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, len(values)))
    resampled = np.concatenate([statistic(values[part], axis=1) for part in np.array_split(rows, 20)])
    low, high = np.quantile(resampled, [0.025, 0.975], axis=0)
    return low, high


def paired_interval(differences: Array) -> tuple[float, float]:
    """Student's 95% interval of a mean difference. One value has none."""
    if len(differences) < 2:
        return np.nan, np.nan
    radius = scipy.stats.t.ppf(0.975, len(differences) - 1) * scipy.stats.sem(differences)
    return float(differences.mean() - radius), float(differences.mean() + radius)


def map_entropy(maps: Array) -> Array:
    """Per map, the entropy in nats of its magnitudes, scaled to sum to one. An all-zero map has none."""
    with np.errstate(invalid="ignore"):
        return scipy.stats.entropy(np.abs(maps).reshape(len(maps), -1), axis=1)


def linear_cka(first: Array, second: Array) -> float:
    """Linear centred kernel alignment of two embeddings ``[N, ...]`` of the same states: 1 up to rotation and scale."""
    centred = (values - values.mean(0) for values in (first.astype(float), second.astype(float)))
    one, other = ((flat := values.reshape(len(values), -1)) @ flat.T for values in centred)
    scale = np.linalg.norm(one) * np.linalg.norm(other)
    return float((one * other).sum() / scale) if scale else np.nan


def _clearly_positive(values: Array, errors: Array | float = 0) -> Array:
    return np.where(values > _STANDARD_ERRORS * errors + 1e-6, values, np.nan)


def _mean(values: Sequence[float] | Array) -> float:
    return float(np.mean(values)) if len(values) else np.nan
