from itertools import permutations

import numpy as np
import pytest
from evaluation.planted_views import (
    TINY_NETWORK,
    make_linear_views,
    make_quadratic_views,
    make_repeated_subjects,
    make_wide_views,
)
from scipy import stats

import coview
from coview.evaluation.significance import permutation_test, significance


def assert_nominal_level(p_values):
    assert np.sum(np.asarray(p_values) <= 0.05) <= stats.binom.ppf(0.99, len(p_values), 0.05)


def compute_p_values(X, Y, n_components, reg=0.1, **options):
    return significance(coview.LinearCCA(n_components, reg=reg), X, Y, n_permutations=199, **options).p_values


@pytest.mark.parametrize(
    "test", [compute_p_values, lambda *data: permutation_test(*data, n_permutations=199)]
)
def test_only_the_two_true_components_are_significant(test):
    p_values = np.array([test(*make_linear_views(150, (0.8, 0.6), seed=seed), 5) for seed in range(200)])
    assert np.mean(p_values[:, 1] <= 0.05) >= 0.98
    assert_nominal_level(p_values[:, 2])


def test_level_holds_with_more_columns_than_rows():
    p_values = np.array([compute_p_values(*make_wide_views(60, 100, seed), 3, reg=10) for seed in range(50)])
    assert np.mean(p_values[:, 1] <= 0.05) > 0.9
    assert_nominal_level(p_values[:, 2])


def test_level_holds_with_groups_of_unequal_sizes():
    data = [make_repeated_subjects(np.arange(30) % 8 + 1, seed=seed) for seed in range(50)]
    assert_nominal_level([compute_p_values(X, Y, 1, groups=groups)[0] for X, Y, groups in data])
    assert np.mean([compute_p_values(X, Y, 1, allow="all")[0] <= 0.05 for X, Y, _ in data[:10]]) > 0.8


def test_association_within_large_groups_is_significant():
    assert compute_p_values(*make_linear_views(300), 2, groups=np.arange(300) % 3).max() < 0.05


def test_redundant_component_is_not_significant():
    X, Y = make_linear_views(1000, [0.9], widths=(2, 2))
    model = coview.LinearCCA(2).fit(X[:500], Y[:500])
    original_transform = model.transform
    model.transform = lambda rows, view, **_: original_transform(rows, view=view) @ [[1, 1], [0, 1]]
    result = significance(model, X[500:], Y[500:], new_pairs=True)
    assert result.heldout.correlations[1] > 0.3
    assert result.n_significant() == 1


def test_kernel_model_detects_nonlinear_association():
    assert significance(coview.KernelCCA(2, random_state=0), *make_quadratic_views(200)).n_significant() == 2


def test_p_value_of_one_column_equals_full_enumeration():
    x, y = np.random.default_rng(3).normal(size=(2, 6))
    shuffled = np.abs([np.corrcoef(x, order)[0, 1] for order in permutations(y)])
    exact = np.mean(shuffled >= shuffled[0] - 1e-12)
    assert permutation_test(x[:, None], y, n_permutations=20_000)[0] == pytest.approx(exact, abs=0.015)


def test_intervals_match_fishers_for_gaussian_pairs():
    X, Y = make_linear_views(900)
    result = significance(coview.LinearCCA(2).fit(X[:400], Y[:400]), X[400:], Y[400:], new_pairs=True)
    center, half_width = np.arctanh(result.heldout.correlations), 1.96 / np.sqrt(497)
    np.testing.assert_allclose(
        [result.lower, result.upper], np.tanh([center - half_width, center + half_width]), atol=0.012
    )


def test_grouped_duplicate_rows_do_not_narrow_intervals():
    X, Y = make_linear_views(300)
    model, rows = coview.LinearCCA(2).fit(X[:200], Y[:200]), np.repeat(np.arange(200, 300), 9)
    once = significance(model, X[200:], Y[200:], new_pairs=True)
    repeated = significance(model, X[rows], Y[rows], new_pairs=True, groups=rows)
    np.testing.assert_allclose(repeated.upper - repeated.lower, once.upper - once.lower, rtol=0.15)


def test_permutation_test_rejects_wide_views():
    with pytest.raises(ValueError, match="use significance"):
        permutation_test(*make_wide_views(30))


def test_level_holds_for_a_late_component_in_small_folds():
    data = (make_linear_views(70, [0.99] * 8, (10, 10), seed) for seed in range(100))
    assert_nominal_level([compute_p_values(X, Y, 9, reg=1e-3)[8] for X, Y in data])


def test_unordered_null_component_does_not_mask_the_next():
    X, Y = np.random.default_rng(0).normal(size=(2, 200, 2))
    Y[:, 1] += 3 * X[:, 1]
    model = coview.CorrAE(2, random_state=0, **TINY_NETWORK).fit(X, Y)
    model.transform = lambda rows, view, **_: rows.read_shaped()
    model.fitted_.correlations = np.array([0.1, 0.9])
    assert list(significance(model, X, Y, new_pairs=True).p_values < 0.01) == [False, True]
