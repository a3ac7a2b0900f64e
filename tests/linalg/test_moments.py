import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from references import compute_pearson, make_factor_views
from scipy import sparse

from coview.data.blocks import CenteredSparseMatrix
from coview.linalg.missing_views import PairwiseCompleteMoments, mask_missing_views
from coview.linalg.moments import (
    Moments,
    RunningMoments,
    compute_column_correlations,
    compute_component_correlations,
)
from coview.linalg.supervision import compute_supervision_targets, supervise_moments


def assert_moments_of_rows(moments, rows, to_numpy=np.asarray, atol=1e-10):
    assert moments.row_count == len(rows)
    np.testing.assert_allclose(to_numpy(moments.scatter) / (len(rows) - 1), np.cov(rows.T), atol=atol, rtol=0)
    np.testing.assert_allclose(to_numpy(moments.mean), rows.mean(axis=0), atol=atol, rtol=1e-12)


@settings(max_examples=30)
@given(st.integers(0, 1000), st.lists(st.integers(1, 30), min_size=2, max_size=5), st.sampled_from([0, 1e8]))
def test_blocks_merge_to_the_moments_of_all_rows(backend, seed, sizes, offset):
    rng = np.random.default_rng(seed)
    blocks = [rng.normal(size=(size, 4)) + rng.normal() + offset for size in sizes]
    running = RunningMoments([4])
    for block in blocks:
        running.add_block([backend.convert(block)])
    merged = sum((backend.compute_moments([block]) for block in blocks), Moments.zeros([4]))
    for moments in (running.to_moments(), merged):
        assert_moments_of_rows(moments, np.vstack(blocks), backend.to_numpy, atol=1e-6 if offset else 1e-10)


def test_subtracting_a_fold_leaves_the_other_rows(backend):
    rows = np.random.default_rng(0).normal(size=(30, 3)).cumsum(axis=0)
    remainder = backend.compute_moments([rows]) - backend.compute_moments([rows[:8]])
    assert_moments_of_rows(remainder, rows[8:], backend.to_numpy)


def test_selection_and_rescaling_match_the_same_operations_on_rows(backend):
    X, Y = make_factor_views()
    indices = np.arange(0, 200, 3)
    center = np.arange(4.0)
    factor = np.array([1, -2, 3, 0.5])
    moments = Moments.from_rows([backend.convert(X), backend.convert(Y)], indices)
    expected = (np.hstack([X[indices, :2], Y[indices, :2]]) - center) * factor
    assert_moments_of_rows(
        moments.select_leading_columns(2).rescale_columns(center, factor), expected, backend.to_numpy
    )


@pytest.mark.parametrize(("dtype", "atol"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_device_accumulation_returns_numpy(device, dtype, atol):
    X, Y = make_factor_views()
    X += 1e5
    running = RunningMoments([6, 5], dtype, device)
    for rows in (slice(0), slice(120), slice(120, None)):
        running.add_block([X[rows], Y[rows, ::-1]])
    moments = running.to_moments()
    assert isinstance(moments.scatter, np.ndarray)
    assert moments.scatter.dtype == np.float64
    assert_moments_of_rows(moments, np.hstack([X, Y[:, ::-1]]), atol=atol)


@pytest.mark.parametrize("is_second_view_sparse", [False, True])
def test_sparse_and_dense_blocks_can_be_mixed(device, is_second_view_sparse):
    rng = np.random.default_rng(0)
    X, Y = (sparse.random_array((60, 500), density=0.02, format="csr", rng=rng) for _ in range(2))
    offset = rng.random(500)
    running = RunningMoments([500, 500], device=device)
    running.add_block(
        [CenteredSparseMatrix(X[:30], offset), Y[:30] if is_second_view_sparse else Y[:30].toarray()]
    )
    running.add_block([X[30:].toarray() - offset, Y[30:]])
    assert_moments_of_rows(running.to_moments(), np.hstack([X.toarray() - offset, Y.toarray()]))


def test_correlations_match_pearson_and_are_zero_for_a_constant(backend):
    X, Y = make_factor_views(widths=(4, 4))
    expected = [*compute_pearson(X[:, :3], Y[:, :3]), 0]
    X[:, 3] = 2
    from_rows = compute_column_correlations(backend.convert(X), backend.convert(Y))
    from_moments = compute_component_correlations(backend.compute_moments([X, Y]))
    for correlations in (from_rows, from_moments):
        np.testing.assert_allclose(backend.to_numpy(correlations), expected, atol=1e-12)


def test_pairwise_complete_moments_sum_over_the_observed_pairs(backend):
    views = make_factor_views(50, (3, 2, 2))
    masks = np.random.default_rng(0).random((3, 50)) < 0.7
    means = [view.mean(axis=0) for view in views]
    running = PairwiseCompleteMoments([backend.convert(mean) for mean in means])
    running.add_block(mask_missing_views([backend.convert(view) for view in views], list(masks)))
    moments = running.to_moments()
    scatter = backend.to_numpy(moments.scatter)
    X, Y = (views[view] - means[view] for view in (0, 1))
    complete_rows = [masks[0] & masks[other] for other in (1, 2)]
    assert moments.row_count == np.sum(masks.sum(axis=0) > 1)
    np.testing.assert_allclose(scatter[3:5, :3], Y[complete_rows[0]].T @ X[complete_rows[0]])
    np.testing.assert_allclose(
        scatter[:3, :3], np.mean([X[rows].T @ X[rows] for rows in complete_rows], axis=0)
    )


def test_supervision_adds_the_cross_covariance_of_the_fitted_values(backend):
    X, Y, outcome = (view - view.mean(axis=0) for view in make_factor_views(widths=(4, 3, 2)))
    targets = compute_supervision_targets(backend.convert(outcome), 3.0)
    moments = supervise_moments(
        backend.compute_moments([X, Y]), backend.convert(np.hstack([X, Y])).T @ targets
    )
    fitted_x, fitted_y = (outcome @ np.linalg.lstsq(outcome, view)[0] for view in (X, Y))
    scatter = backend.to_numpy(moments.scatter)
    np.testing.assert_allclose(scatter[:4, 4:], X.T @ Y + 3 * fitted_x.T @ fitted_y)
    np.testing.assert_allclose(scatter[:4, :4], X.T @ X)


def test_supervision_targets_are_zero_for_a_missing_outcome(backend):
    outcome = np.array([[1.0], [np.nan], [3.0]])
    targets = backend.to_numpy(compute_supervision_targets(backend.convert(outcome), 2.0))
    np.testing.assert_allclose(np.abs(targets), [[1], [0], [1]], atol=1e-12)
