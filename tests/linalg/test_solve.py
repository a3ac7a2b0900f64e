import numpy as np
import pytest
from references import assert_allclose_up_to_sign, compute_qr_correlations, make_factor_views, solve_ridge_cca
from scipy import linalg

from coview.linalg.moments import Moments, compute_component_correlations
from coview.linalg.solve import Whitener, project_moments, solve_cca
from coview.runtime.parameters import UpperBound


def assert_projection_along(backend, projection, view, expected_weights):
    expected = (view - view.mean(axis=0)) @ expected_weights
    actual = backend.to_numpy(projection(backend.convert(view)))
    assert_allclose_up_to_sign(actual, expected / expected.std(axis=0, ddof=1), 1e-8)


@pytest.mark.parametrize("widths", [(6, 5), (12, 4), (4, 12)])
def test_ridge_cca_matches_the_svd(backend, widths):
    views = make_factor_views(widths=widths)
    _, *expected_weights = solve_ridge_cca(*views, [0.1, 2.0])
    projections = solve_cca(backend.compute_moments(views), [0.1, 2.0], 3)
    for projection, view, weights in zip(projections, views, expected_weights, strict=True):
        assert_projection_along(backend, projection, view, weights[:, :3])


def test_three_views_with_penalties_match_the_generalized_eigenproblem(backend):
    views = make_factor_views(widths=(4, 4, 4))
    penalty = np.eye(4) + 0.5
    covariance = np.cov(np.hstack(views).T)
    within_views = linalg.block_diag(*(np.cov(view.T) for view in views))
    ridge_terms = 0.3 * linalg.block_diag(penalty, np.eye(4), penalty)
    eigenvectors = linalg.eigh(covariance - within_views, within_views + ridge_terms)[1][:, :-3:-1]
    projections = solve_cca(backend.compute_moments(views), [0.3] * 3, 2, penalties=[penalty, None, penalty])
    for projection, view, weights in zip(projections, views, np.split(eigenvectors, 3), strict=True):
        assert_projection_along(backend, projection, view, weights)


def test_dependent_and_constant_columns_do_not_change_the_correlations(backend):
    X, Y = make_factor_views()
    redundant = np.column_stack([X[:, 0] + X[:, 1], np.ones(200), X * np.logspace(-6, 6, 6)])
    moments = backend.compute_moments([redundant, Y])
    correlations = compute_component_correlations(project_moments(moments, solve_cca(moments, [0, 0], 5)))
    np.testing.assert_allclose(backend.to_numpy(correlations), compute_qr_correlations(X, Y), atol=1e-9)


def test_whitener_drops_a_nearly_dependent_column(backend):
    X, noise = make_factor_views(widths=(3, 1), factors=1)
    covariance = np.cov(np.hstack([X, X[:, :1] + 1e-5 * noise]).T)
    assert Whitener.from_matrix(backend.convert(covariance)).rank == 4
    assert Whitener.from_matrix(backend.convert(covariance), 1e-6).rank == 3


def test_component_count_is_limited_by_the_rank(backend):
    X, Y = make_factor_views()
    moments = backend.compute_moments([np.tile(X[:, :2], 3), Y])
    with pytest.raises(ValueError, match="view 0 have rank 2"):
        solve_cca(moments, [0.1, 0.1], 3)
    assert solve_cca(moments, [0.1, 0.1], UpperBound(3))[1].weights.shape == (5, 2)


def test_uploaded_moments_give_the_same_projections(device):
    X, Y = make_factor_views()
    moments = Moments.from_views([X, Y])
    projection = solve_cca(moments.to_device(device), [0.1, 0.1], 3)[0].to_numpy()
    assert isinstance(projection.weights, np.ndarray)
    assert_allclose_up_to_sign(projection(X), solve_cca(moments, [0.1, 0.1], 3)[0](X), 1e-9)
