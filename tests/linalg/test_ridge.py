from itertools import product

import numpy as np
import pytest
from references import compute_pearson, make_factor_views, solve_ridge_cca
from sklearn.cross_decomposition import CCA

from coview.heads.pair_scorer import compute_held_out_bits
from coview.linalg.eigensolvers import approximate_leading_directions
from coview.linalg.moments import Moments
from coview.linalg.ridge import RidgeSearch


def make_split(views, train_count, compute_moments=Moments.from_views):
    return tuple(
        compute_moments([view[rows] for view in views])
        for rows in (slice(train_count), slice(train_count, None))
    )


def make_views_with_decaying_spectrum(signal_axis, row_count=600, width=80):
    """The views share one latent variable, along the principal axis `signal_axis` of each."""
    rng = np.random.default_rng(0)
    latent = rng.normal(size=row_count)
    views = rng.normal(size=(2, row_count, width))
    views[:, :, signal_axis] += 1.5 * latent
    return list(views * np.logspace(0, -2, width))


def score_ridges(views, train_count, ridges):
    """The validation correlation of an exact solve."""
    _, *weights = solve_ridge_cca(*(view[:train_count] for view in views), ridges)
    return compute_pearson(
        *(view[train_count:] @ matrix[:, :1] for view, matrix in zip(views, weights, strict=True))
    )[0]


def test_best_projections_match_scikit_learn(backend):
    X, Y = make_factor_views(600)
    expected = CCA(2, tol=1e-14, max_iter=10_000).fit(X[:400], Y[:400]).transform(X[400:], Y[400:])
    split = make_split([X, Y], 400, backend.compute_moments)
    (projections,) = RidgeSearch([1e-9] * 2, [split], 2).compute_best_projections(per_view=False)
    for projection, view, variates in zip(projections, (X, Y), expected, strict=True):
        actual = backend.to_numpy(projection(backend.convert(view[400:])))
        np.testing.assert_allclose(np.abs(compute_pearson(actual, variates)), 1, atol=1e-4)


@pytest.mark.parametrize("signal_axis", [0, 20, 79])
def test_search_is_as_good_as_an_exhaustive_exact_search(signal_axis):
    views = make_views_with_decaying_spectrum(signal_axis, row_count=1200)
    ridges = RidgeSearch([None, None], [make_split(views, 600)], 1).select_ridges()
    best = max(score_ridges(views, 600, pair) for pair in product(np.logspace(-7, 2, 10), repeat=2))
    assert score_ridges(views, 600, ridges) > best - 0.01


def test_search_finds_the_better_of_two_modes():
    views = make_views_with_decaying_spectrum(79, row_count=2000)
    weak_latent = np.random.default_rng(1).normal(size=2000)
    for view in views:
        view[:, 0] += weak_latent
    ridges = RidgeSearch([None, None], [make_split(views, 1000)], 1).select_ridges()
    assert 0.4 < score_ridges(views, 1000, [1, 1]) < 0.55
    assert score_ridges(views, 1000, ridges) > 0.6


@pytest.mark.parametrize("widths", [(90, 70), (60, 50, 40)])
@pytest.mark.parametrize("has_penalty", [False, True])
def test_backends_select_the_same_ridges(backend, widths, has_penalty):
    views = make_factor_views(300, widths, noise=5)
    penalties = [np.eye(width) + 0.1 if has_penalty else None for width in widths]
    actual, expected = (
        RidgeSearch(
            [None] * len(views), [(*make_split(views, 200, compute_moments), penalties)], 3
        ).select_ridges()
        for compute_moments in (backend.compute_moments, Moments.from_views)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-8)


@pytest.mark.parametrize("noise", [3, 1000])
@pytest.mark.parametrize("widths", [(90, 70), (200, 150)])
def test_selection_ignores_row_order_column_order_and_units(widths, noise):
    views = make_factor_views(160, widths, noise=noise)
    rng = np.random.default_rng(0)
    rows = np.concatenate([rng.permutation(120), 120 + rng.permutation(40)])
    factors = np.array([1e30, 1e-30])
    changed = [
        rng.permutation(view[rows], axis=1) * factor for view, factor in zip(views, factors, strict=True)
    ]
    actual, expected = (
        RidgeSearch([None, None], [make_split(data, 120)], 3).select_ridges() for data in (changed, views)
    )
    np.testing.assert_allclose(actual / factors**2, expected, rtol=1e-8)


def test_folds_may_differ_in_width_and_rank_and_a_fixed_ridge_is_kept():
    X, Y = make_factor_views(300)
    splits = [make_split(views, 200) for views in ([X, Y], [X[:, :2], Y], [X, np.zeros((300, 2))])]
    search = RidgeSearch([None, 0.5], splits, 3)
    assert search.select_ridges()[1] == 0.5
    shapes = [projections[0].weights.shape for projections in search.compute_best_projections(per_view=False)]
    assert shapes == [(6, 3), (2, 2), (6, 0)]


@pytest.mark.parametrize(("top_correlation", "expected"), [(0.5, False), (1.0, True)])
def test_warm_start_among_overfitted_directions_is_unresolved(top_correlation, expected):
    correlations = top_correlation * (1 - np.linspace(0, 0.9, 100) ** 4)
    start = np.random.default_rng(0).normal(size=(100, 7))
    scales = [np.ones((100, 1))] * 2
    assert (
        approximate_leading_directions({(0, 1): np.diag(correlations)}, scales, 1, start, 3).is_unresolved
        == expected
    )


@pytest.mark.parametrize("duplicate_count", [0, 1])
def test_memorizing_features_have_no_mutual_information(duplicate_count):
    features = (np.arange(500) < duplicate_count)[:, None].astype(float)
    assert compute_held_out_bits([[features - features.mean()] * 2]).mean() < 0.02
