"""Loadings, stability selection, textbook CCA statistics and clusters."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import make_factor_views, make_small_model
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from statsmodels.multivariate.cancorr import CanCorr
from statsmodels.multivariate.manova import MANOVA

import coview
from benchmarks.analysis import make_planted_support
from coview.evaluation.clusters import find_clusters
from coview.evaluation.stability import stability
from coview.evaluation.textbook import textbook_cca
from coview.preprocessing import Reduce


@settings(max_examples=25)
@given(st.integers(30, 200), st.integers(2, 6), st.integers(2, 6), st.integers(0, 99))
def test_textbook_statistics_equal_statsmodels(n, p, q, seed):
    X, Y = make_factor_views(n, (p, q), noise=3, seed=seed)
    result, reference = textbook_cca(X, Y), CanCorr(Y, X)
    columns = (
        result.correlations,
        result.wilks_lambda,
        result.numerator_df,
        result.denominator_df,
        result.f_values,
        result.p_values,
    )
    # CanCorr's degrees of freedom are Rao's only for views of equal width.
    compared = slice(None if p == q else 3)
    expected = reference.corr_test().stats.to_numpy(float)
    np.testing.assert_allclose(
        np.transpose(columns)[:, compared], expected[:, compared], rtol=1e-6, atol=1e-12
    )
    first = (
        MANOVA(Y, np.c_[X, np.ones(n)]).mv_test([("X", np.eye(p, p + 1))])["X"]["stat"].loc["Wilks' lambda"]
    )
    np.testing.assert_allclose(
        [column[0] for column in columns[1:]], first.to_numpy(float), rtol=1e-6, atol=1e-12
    )
    structure, cross = (
        np.corrcoef(X.T, variates.T)[:p, p:]
        for variates in ((X - X.mean(0)) @ reference.x_cancoef, (Y - Y.mean(0)) @ reference.y_cancoef)
    )
    np.testing.assert_allclose(np.abs(result.structure[0]), np.abs(structure), atol=1e-7)
    np.testing.assert_allclose(result.redundancy[0], np.mean(cross**2, axis=0), atol=1e-7)


@pytest.mark.parametrize(
    ("method", "params"),
    [("cca", {}), ("kcca", {}), ("dcca", {}), ("autocca", {}), ("cca", {"preprocess": Reduce(6)})],
)
def test_loadings_are_the_columns_correlations(method, params):
    X, Y = make_factor_views(400, (12, 9))
    model = make_small_model(method, **params).fit(X * 7 + 3, Y)
    expected = np.corrcoef(X.T, model.transform(X * 7 + 3).T)[:12, 12:]
    np.testing.assert_allclose(model.column_loadings(0), expected, atol=0.02)
    np.testing.assert_allclose(model.variance_explained_[0], np.mean(expected**2, axis=0), atol=0.02)
    if (weights := model.column_weights(0)) is not None:
        np.testing.assert_allclose(7 * (X - X.mean(axis=0)) @ weights, model.transform(X * 7 + 3), atol=0.05)


@pytest.mark.parametrize("n_nonzero", ["auto", None])
@pytest.mark.parametrize("strength", [1, 0])
def test_only_true_columns_are_stable(n_nonzero, strength):
    X, Y = make_planted_support(7, strength)
    model = coview.LinearCCA(1, n_nonzero=n_nonzero).fit(X, Y)
    stable = stability(model, X, Y, n_splits=8).stable[0][:, 0]
    assert stable[:10].sum() >= 9 and stable[10:].sum() <= 1 if strength else not stable.any()


def test_components_that_swap_between_refits_are_matched():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(300, 2)).repeat(5, axis=1)
    X, Y = (np.pad(factors, ((0, 0), (0, 40))) + rng.normal(size=(300, 50)) for _ in range(2))
    result = stability(coview.LinearCCA(2, n_nonzero=5).fit(X, Y), X, Y)
    sets = sorted(np.flatnonzero(mask).tolist() for mask in result.stable[0].T)
    assert sets == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]] and result.likeness.min() > 0.95


def test_stability_adjusts_for_covariates():
    rng = np.random.default_rng(0)
    batch = rng.integers(3, size=200)
    factor = np.pad(rng.normal(size=(200, 1)).repeat(6, axis=1), ((0, 0), (0, 14)))
    X, Y = (factor + rng.normal(size=(200, 20)) + 10 * rng.normal(size=(3, 20))[batch] for _ in range(2))
    covariates = {"batch": batch.astype(str)}
    model = coview.LinearCCA(1).fit(X, Y, covariates=covariates)
    for stable in stability(model, X, Y, covariates=covariates, n_splits=5).stable:
        assert np.flatnonzero(stable).tolist() == list(range(6))


def test_clusters_are_counted_and_numbered_by_size():
    points, expected = make_blobs([20, 60, 40], centers=[[0, 0], [9, 0], [0, 9]], random_state=0)
    result = find_clusters(np.vstack([points, [np.nan] * 2]))
    assert adjusted_rand_score(expected, result[:-1]) == 1 and np.bincount(result + 1).tolist() == [
        1,
        60,
        40,
        20,
    ]
