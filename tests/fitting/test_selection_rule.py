import numpy as np
import pytest
from scipy import stats

from coview.fitting.selection_rule import select_candidate


def make_gains(t_statistic, row_count=100):
    """Per-row gains with exactly this one-sample t statistic."""
    noise = stats.zscore(np.random.default_rng(0).normal(size=row_count), ddof=1)
    return noise + t_statistic / np.sqrt(row_count)


@pytest.mark.parametrize(
    ("t_statistic", "min_z_score", "expected_index"),
    [(-3, 1, 0), (0.99, 1, 0), (1.01, 1, 1), (1.99, 2, 0), (2.01, 2, 1)],
)
def test_threshold_applies_to_paired_t_statistic(t_statistic, min_z_score, expected_index):
    # An unpaired test would find no difference under this variance between rows.
    baseline = np.random.default_rng(1).normal(scale=100, size=100)
    scores = [baseline, baseline + make_gains(t_statistic)]
    assert stats.ttest_rel(scores[1], scores[0]).statistic == pytest.approx(t_statistic)
    assert select_candidate(scores, min_z_score=min_z_score) == expected_index


def test_simplest_candidate_within_one_standard_error_is_selected():
    best = np.zeros(100)
    assert select_candidate([best - make_gains(5), best - make_gains(0.5), best, best - make_gains(0.1)]) == 1


def test_tie_selects_first_candidate():
    assert select_candidate([make_gains(3)] * 3) == 0


def test_duplicated_rows_of_one_group_count_once():
    groups = np.repeat(np.arange(100), 9)
    scores = [np.zeros(900), make_gains(0.9)[groups]]
    assert select_candidate(scores) == 1
    assert select_candidate(scores, groups) == 0
