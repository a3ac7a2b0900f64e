import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import (
    assert_allclose_up_to_sign,
    compute_pearson,
    compute_qr_correlations,
    make_factor_views,
    solve_ridge_cca,
    standardize,
)
from scipy import linalg, sparse
from sklearn.linear_model import LinearRegression

import coview
from coview import LinearCCA


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(30, 300), st.integers(1, 9), st.integers(1, 9))
def test_unregularized_cca_matches_qr(seed, row_count, x_width, y_width):
    X, Y = make_factor_views(row_count, (x_width, y_width), seed=seed)
    model = LinearCCA(min(x_width, y_width), reg=0).fit(X, Y)
    np.testing.assert_allclose(model.correlations_, compute_qr_correlations(X, Y), atol=1e-8)
    variates = np.hstack([model.transform(X), model.transform(Y, view=1)])
    expected = np.kron([[0, 1], [1, 0]], np.diag(model.correlations_)) + np.eye(2 * min(x_width, y_width))
    np.testing.assert_allclose(np.cov(variates.T), expected, atol=1e-8)
    np.testing.assert_allclose(variates.mean(axis=0), 0, atol=1e-8)


@pytest.mark.parametrize("widths", [(6, 5), (150, 5), (150, 120)])
@pytest.mark.parametrize("scale", [True, False])
def test_ridge_cca_matches_reference_on_tall_and_wide_views(widths, scale):
    X, Y = make_factor_views(60, widths)
    model = LinearCCA(3, reg=(0.5, 2.0), scale=scale).fit(X, Y)
    views = [standardize(view) if scale else view for view in (X, Y)]
    _, *weights = solve_ridge_cca(*views, (0.5, 2.0))
    for index, (raw, view, view_weights) in enumerate(zip((X, Y), views, weights, strict=True)):
        features = model.transform(raw, view=index)
        assert_allclose_up_to_sign(features, standardize(view @ view_weights[:, :3]), 1e-8)
        np.testing.assert_allclose((raw - raw.mean(axis=0)) @ model.weights_[index], features, atol=1e-9)
        np.testing.assert_allclose(
            model.loadings_[index], np.corrcoef(raw.T, features.T)[:-3, -3:], atol=1e-9
        )
    np.testing.assert_allclose(
        model.correlations_, compute_pearson(model.transform(X), model.transform(Y, 1))
    )


def test_predict_with_all_components_matches_least_squares():
    X, Y = make_factor_views(100, (6, 4))
    Y = Y * [1, 10, 1e3, 1e-3] + 50
    predicted = LinearCCA(4, reg=0).fit(X, Y).predict(X)
    np.testing.assert_allclose(predicted, LinearRegression().fit(X, Y).predict(X), rtol=1e-8)


@pytest.mark.parametrize(("row_count", "widths"), [(40, (30, 25)), (150, (400, 20)), (3000, (20, 10))])
def test_selected_ridge_is_near_optimal(row_count, widths):
    X, Y = make_factor_views(row_count + 2000, widths, noise=4.0)
    scores = [
        LinearCCA(3, reg=ridge).fit(X[:row_count], Y[:row_count]).score(X[row_count:], Y[row_count:])
        for ridge in np.logspace(-4, 2, 7)
    ]
    assert LinearCCA(3).fit(X[:row_count], Y[:row_count]).score(X[row_count:], Y[row_count:]) > 0.9 * max(
        scores
    )


def test_groups_prevent_leakage_in_ridge_search():
    X, Y = make_factor_views(1040, (60, 60), noise=5.0)
    subjects = np.repeat(np.arange(40), 5)
    leaky, grouped = (
        LinearCCA(2).fit(X[subjects], Y[subjects], groups=groups) for groups in (np.arange(200), subjects)
    )
    assert grouped.score(X[40:], Y[40:]) > leaky.score(X[40:], Y[40:]) + 0.1


def test_default_score_on_tcga(data_dir):
    data = np.load(data_dir / "tables" / "breast_tcga.npz")
    model = LinearCCA(3).fit(data["mrna_train"], data["mirna_train"])
    assert model.score(data["mrna_test"], data["mirna_test"]) >= 2.4


def test_wide_views_have_bounded_memory():
    X, Y = make_factor_views(80, (50_000, 20_000))
    tracemalloc.start()
    model = LinearCCA(2).fit(X[:40], Y[:40])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e8
    assert model.correlations(X[40:], Y[40:]).min() > 0.9


def test_view_above_row_and_column_limit_is_rejected():
    with pytest.raises(ValueError, match=r"past the limit of 20,000.*Reduce"):
        LinearCCA().fit(np.broadcast_to(0.0, (20_001, 20_001)), np.zeros((20_001, 2)))


def test_float32_matches_float64():
    X, Y = (view.astype(np.float32) for view in make_factor_views(12_000, (500, 450), noise=20.0))
    single, double = (
        LinearCCA(3, reg=0.01).fit(X.astype(dtype), Y.astype(dtype)) for dtype in (np.float32, np.float64)
    )
    np.testing.assert_allclose(single.correlations_, double.correlations_, atol=1e-6)
    np.testing.assert_allclose(single.transform(X), double.transform(X), atol=1e-3)


@pytest.mark.parametrize("first_method", ["fit", "partial_fit"])
def test_partial_fit_equals_fit(first_method):
    X, Y = make_factor_views()
    model = getattr(LinearCCA(3, reg=0.1), first_method)(X[:50], Y[:50])
    for rows in (slice(50, 51), slice(51, 200)):
        model.partial_fit(X[rows], Y[rows])
    np.testing.assert_allclose(model.transform(X), LinearCCA(3, reg=0.1).fit(X, Y).transform(X), atol=1e-10)


def test_partial_fit_selects_ridge_from_single_row_batches():
    X, Y = make_factor_views(1060, (40, 40), noise=4.0)
    model = LinearCCA(2)
    for row in range(60):
        model.partial_fit(X[row : row + 1], Y[row : row + 1])
    assert model.score(X[60:], Y[60:]) > 0.95 * LinearCCA(2).fit(X[:60], Y[:60]).score(X[60:], Y[60:])


def test_sparse_input_equals_dense():
    X, Y = (np.maximum(view, 0) for view in make_factor_views())
    model = LinearCCA(2).fit(sparse.coo_array(X), sparse.csc_matrix(Y))
    np.testing.assert_allclose(model.transform(sparse.csr_array(X)), LinearCCA(2).fit(X, Y).transform(X))


def test_truncate_and_correlation_power():
    X, Y = make_factor_views()
    model = LinearCCA(3, reg=0.1).fit(X, Y)
    direct = LinearCCA(2, reg=0.1).fit(X, Y)
    np.testing.assert_allclose(model.truncate(2).predict(X), direct.predict(X), atol=1e-10)
    unweighted = model.transform(X)
    np.testing.assert_allclose(
        model.set_params(correlation_power=2).transform(X), unweighted * model.correlations_**2
    )


@pytest.mark.parametrize("ridge", [0, 0.3])
def test_three_views_match_generalized_eigenproblem(ridge):
    views = [standardize(view) for view in make_factor_views(150, (6, 5, 4))]
    covariance = np.cov(np.hstack(views).T)
    within = linalg.block_diag(*(np.cov(view.T) for view in views))
    vectors = linalg.eigh(covariance - within, within + ridge * np.eye(15))[1][:, :-4:-1]
    model = LinearCCA(3, reg=ridge).fit(views[0], coview.Views(*views[1:]))
    for index, weights in enumerate(np.split(vectors, [6, 11])):
        expected = standardize(views[index] @ weights)
        assert_allclose_up_to_sign(model.transform(views[index], view=index), expected, 1e-8)
