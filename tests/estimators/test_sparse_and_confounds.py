"""Sparse weights (`n_nonzero`) and partial CCA (`confounds`)."""

import numpy as np
import pandas as pd
import pytest
from references import assert_allclose_up_to_sign, compute_qr_correlations, make_factor_views

from coview import LinearCCA


@pytest.mark.parametrize("seed", range(3))
def test_recovers_support_of_10_in_2000_columns_from_200_rows(seed):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(200, 2))
    views = rng.normal(size=(2, 200, 2000))
    supports = [rng.choice(2000, (2, 10), replace=False) for _ in views]
    for view, support in zip(views, supports, strict=True):
        for factor, columns, strength in zip(factors.T, support, (1.2, 0.8), strict=True):
            view[:, columns] += strength * np.outer(factor, rng.choice([-1, 1], 10))
    model = LinearCCA(2, n_nonzero=10).fit(*views)
    for weights, support in zip(model.weights_, supports, strict=True):
        assert [set(np.flatnonzero(column)) for column in weights.T] == [set(columns) for columns in support]


def test_full_support_matches_dense_model():
    X, Y = make_factor_views()
    dense, sparse = (LinearCCA(2, reg=0, n_nonzero=size).fit(X, Y) for size in (None, 6))
    assert_allclose_up_to_sign(sparse.transform(X), dense.transform(X), 1e-3)


def make_confounded_views(row_count, width):
    rng = np.random.default_rng(0)
    batches = np.eye(3)[rng.integers(3, size=row_count)]
    confounds = pd.DataFrame(batches, columns=["batch=a", "batch=b", "batch=c"]).assign(
        age=rng.normal(50, 9, row_count)
    )
    effects = confounds.to_numpy() * [3, 3, 3, 0.2]
    views = [effects @ rng.normal(size=(4, width)) + rng.normal(size=(row_count, width)) for _ in range(2)]
    return [
        pd.DataFrame(view).add_prefix(name).join(confounds) for view, name in zip(views, "xy", strict=True)
    ]


@pytest.mark.parametrize("params", [{}, {"n_nonzero": 4}])
@pytest.mark.parametrize("width", [8, 600])
def test_adjustment_removes_confounded_association(width, params):
    X, Y = make_confounded_views(2500, width)
    unadjusted = LinearCCA(2, **params).fit(X.iloc[:500, :width], Y.iloc[:500, :width])
    assert unadjusted.correlations(X.iloc[500:, :width], Y.iloc[500:, :width]).min() > 0.8
    adjusted = LinearCCA(2, confounds=["age", "batch"], **params).fit(X[:500], Y[:500])
    assert np.abs(adjusted.correlations(X[500:], Y[500:])).max() < 3 / np.sqrt(2000)


def test_confounds_give_partial_cca():
    X, Y = (view.to_numpy() for view in make_confounded_views(300, 5))
    residuals = [v[:, :5] - v[:, 5:] @ np.linalg.lstsq(v[:, 5:], v[:, :5])[0] for v in (X, Y)]
    model = LinearCCA(5, reg=0, confounds=range(-4, 0)).fit(X, Y)
    np.testing.assert_allclose(model.correlations(X, Y), compute_qr_correlations(*residuals), atol=1e-8)


def test_confound_missing_from_a_view_is_rejected():
    X, Y = make_confounded_views(50, 3)
    with pytest.raises(ValueError, match="View 1 has no column 'age'"):
        LinearCCA(confounds="age").fit(X, Y.drop(columns="age"))


def test_missing_confound_values_are_reported():
    X, Y = make_confounded_views(50, 3)
    X.loc[:2, "age"] = np.nan
    with pytest.warns(UserWarning, match="3 rows of view 0 .* stay confounded"):
        LinearCCA(1, reg=0.1, confounds="age", missing="mean").fit(X, Y)
