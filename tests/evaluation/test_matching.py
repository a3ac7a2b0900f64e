import tracemalloc
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from coview.evaluation import matching


def make_keys(*row_counts, seed=0):
    return [np.random.default_rng([seed, view]).normal(size=(n, 4)) for view, n in enumerate(row_counts)]


def make_gaussian_keys(row_count, correlation, dimension):
    """Return keys of paired Gaussian rows whose inner products are the true log-odds, up to a constant."""
    X, noise = np.random.default_rng(0).normal(size=(2, row_count, dimension))
    Y = correlation * X + np.sqrt(1 - correlation**2) * noise
    scale = correlation / (1 - correlation**2)
    x_bias, y_bias = (-scale * correlation / 2 * np.sum(view**2, axis=1) for view in (X, Y))
    return np.c_[scale * X, x_bias, np.ones(row_count)], np.c_[Y, np.ones(row_count), y_bias]


def measure_peak_bytes(function, *arguments):
    tracemalloc.start()
    result = function(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak


@given(st.integers(1, 9), st.integers(1, 30), st.integers(1, 6), st.integers(1, 7))
def test_blocked_search_equals_full_sort(query_count, candidate_count, k, block_count):
    queries, candidates = make_keys(query_count, candidate_count)
    result = matching.best_partners(queries, iter(np.array_split(candidates, block_count)), k)
    log_odds = queries @ candidates.T
    np.testing.assert_array_equal(result.indices, np.argsort(-log_odds)[:, :k])
    np.testing.assert_allclose(result.probabilities, -np.sort(-softmax(log_odds, axis=1))[:, :k], atol=1.1e-3)


def test_memory_is_bounded_for_a_million_candidates():
    (queries,) = make_keys(50)
    blocks = (make_keys(100_000, seed=seed)[0] for seed in range(10))
    result, peak = measure_peak_bytes(matching.best_partners, queries, blocks)
    maxima = [(queries @ make_keys(100_000, seed=seed)[0].T).max(axis=1) for seed in range(10)]
    np.testing.assert_allclose(result.log_odds[:, 0], np.max(maxima, axis=0))
    assert peak < 40e6


@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 9))
def test_one_to_one_equals_exhaustive_search(query_count, candidate_count, seed):
    queries, candidates = make_keys(query_count, candidate_count, seed=seed)
    log_odds = queries @ candidates.T if query_count <= candidate_count else candidates @ queries.T
    smaller, larger = log_odds.shape
    expected = max(
        log_odds[range(smaller), columns].sum() for columns in permutations(range(larger), smaller)
    )
    result = matching.one_to_one(queries, candidates, candidate_count)
    assert np.nansum(result.log_odds) == pytest.approx(expected)
    assert len(set(result.indices[result.indices >= 0])) == smaller


def test_shortlists_give_the_exact_assignment_for_strong_signal(monkeypatch):
    queries, candidates = make_gaussian_keys(300, 0.97, 4)
    monkeypatch.setattr(matching, "BLOCK_VALUES", 0)
    expected = linear_sum_assignment(queries @ candidates.T, maximize=True)[1]
    np.testing.assert_array_equal(matching.one_to_one(queries, candidates, 300).indices[:, 0], expected)


@pytest.mark.parametrize("correlation", [0.5, 0.8, 0.95])
@pytest.mark.parametrize("max_pairs", [0, 2**22])
def test_one_to_one_probabilities_are_calibrated(monkeypatch, correlation, max_pairs):
    monkeypatch.setattr(matching, "BLOCK_VALUES", max_pairs)
    result = matching.one_to_one(*make_gaussian_keys(1000, correlation, 4), 1000)
    correct_count = np.sum(result.indices[:, 0] == np.arange(1000))
    assert np.nansum(result.probabilities) == pytest.approx(correct_count, abs=2.5 * np.sqrt(correct_count))


def test_one_to_one_memory_does_not_peak_at_the_largest_exact_size(monkeypatch):
    monkeypatch.setattr(matching, "BLOCK_VALUES", 500**2)
    exact, shortlisted = (
        measure_peak_bytes(matching.one_to_one, *make_gaussian_keys(n, 0.95, 4), n)[1] for n in (500, 1100)
    )
    assert exact < 1.1 * shortlisted


def test_missing_rows_match_nothing():
    queries, candidates = make_keys(3, 3)
    queries[0] = candidates[1] = np.nan
    indices = matching.best_partners(queries, candidates, 3).indices
    assert indices[0].tolist() == [-1, -1]
    assert sorted(indices[1]) == [0, 2]
    assert sorted(matching.one_to_one(queries, candidates, 3).indices[:, 0]) == [-1, 0, 2]
    assert matching.one_to_one(queries[:1], candidates, 3).indices.tolist() == [[-1]]


def test_rivals_normalize_each_candidates_odds():
    queries, candidates, rivals = make_keys(7, 30, 50)
    expected = queries @ candidates.T - np.log(np.exp(rivals @ candidates.T).mean(axis=0))
    result = matching.best_partners(
        queries, iter([candidates[:9], candidates[9:]]), 3, rivals=np.r_[rivals, [[np.nan] * 4]]
    )
    np.testing.assert_array_equal(result.indices, np.argsort(-expected)[:, :3])
    np.testing.assert_allclose(result.log_odds, -np.sort(-expected)[:, :3], atol=1e-6)
