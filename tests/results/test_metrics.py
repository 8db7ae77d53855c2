"""A worked example of each metric."""

import math

import numpy as np
import pytest
from scipy import stats

from fmal_torchrl.results import metrics

UNTRAINED = np.array([1.0, 2.0, 0.0])
RETURNS = np.array([[10.0, 3.0, 1.0], [6.0, 8.0, 3.0], [5.0, 4.0, 5.0]])
FINAL = np.array([9.0, 5.0, 4.0])


def test_transfer():
    assert metrics.backward_transfer(RETURNS, FINAL, [0, 1, 2]) == ((9 - 10) + (5 - 8)) / 2
    assert metrics.forward_transfer(RETURNS, UNTRAINED, [0, 1, 2]) == ((3 - 2) + (3 - 0)) / 2
    assert math.isnan(metrics.backward_transfer(RETURNS[:1, :1], FINAL[:1], [0]))
    assert math.isnan(metrics.forward_transfer(RETURNS[:1, :1], UNTRAINED[:1], [0]))


def test_cora():
    forgetting, transfer = metrics.cora_metrics(RETURNS, UNTRAINED, [0, 1, 2], np.array([10, 8, 5]))
    assert forgetting == pytest.approx(10 * (4 / 10 + 1 / 10 + 4 / 8) / 3)
    assert transfer == pytest.approx(10 * (1 / 8 + 1 / 5 + 2 / 5) / 3)


def test_continual_worlds_transfer():
    assert metrics.learning_transfer(np.array([0.6, 0.1]), np.array([0.2, 0.4])) == pytest.approx((0.5 - 0.5) / 2)
    assert metrics.learning_transfer(np.array([0.6]), np.array([0.5])) == pytest.approx(0.2)
    assert math.isnan(metrics.learning_transfer(np.array([0.6]), np.array([1.1])))


def test_with_a_revisit():
    returns, sequence = RETURNS[:, :2], [0, 1, 0]
    assert metrics.just_learned(returns, sequence).tolist() == [5, 8]
    assert metrics.backward_transfer(returns, FINAL[:2], sequence) == 5 - 8
    assert metrics.forward_transfer(returns, UNTRAINED[:2], sequence) == 3 - 2
    assert metrics.cora_metrics(returns, UNTRAINED[:2], sequence, np.array([10, 8])) == (4, 1.25)


def test_a_gain_near_zero_leaves_the_score_undefined():
    scores = metrics.specialist_scores(FINAL, UNTRAINED, np.array([16, 0.3, 0]), np.array([1, 0.2, 0]))
    np.testing.assert_equal(scores, [0.5, np.nan, np.nan])


def test_statistics_over_seeds():
    assert metrics.interquartile_mean(np.array([100, 1, 2, 3, 4, 5, 6, -50])) == 3.5
    values = np.random.default_rng(1).exponential(size=30)
    for statistic in (np.mean, metrics.interquartile_mean):
        expected = stats.bootstrap([values], statistic, method="percentile", rng=0).confidence_interval
        assert metrics.bootstrap_interval(values, statistic) == pytest.approx(tuple(expected), abs=0.03)
    assert np.isnan(metrics.bootstrap_interval(values[:1])).all()


def test_map_entropy():
    maps = np.array([[[1, -1], [1, -1]], [[0, 5], [0, 0]], [[1, 0], [0, -3]], [[0, 0], [0, 0]]], float)
    expected = [math.log(4), 0, -(0.25 * math.log(0.25) + 0.75 * math.log(0.75)), np.nan]
    np.testing.assert_allclose(metrics.map_entropy(maps), expected)


def test_linear_cka():
    first, second = np.random.default_rng(0).normal(size=(2, 20, 6))
    assert metrics.linear_cka(first, 3 * first @ stats.ortho_group.rvs(6, random_state=0) + 1) == pytest.approx(1)
    # In one dimension it is the squared correlation.
    assert metrics.linear_cka(first[:, :1], second[:, :1]) == pytest.approx(
        np.corrcoef(first[:, 0], second[:, 0])[0, 1] ** 2
    )


def test_a_peak_is_the_best_end_of_a_tasks_own_trainings():
    returns = np.array([[5, 9], [7, -3], [4, 9], [0, -1]])
    assert metrics.peak_stages(returns, [0, 1, 0, 1]).tolist() == [0, 3]
