"""Supervision of a CCA by an outcome."""

from dataclasses import replace

from coview.linalg.moments import Moments
from coview.runtime.array_api import Array, convert_like, get_namespace


def compute_supervision_targets(outcome: Array, weight: float) -> Array:
    """Return centered, orthogonal columns of norm sqrt(weight) that span `outcome`; 0 where it is NaN."""
    xp = get_namespace(outcome)
    is_observed = ~xp.isnan(outcome[:, 0])
    mean = outcome[is_observed].sum(axis=0) / max(int(is_observed.sum()), 1)
    return compute_column_basis(xp.where(is_observed[:, None], outcome - mean, 0)) * weight**0.5


def compute_column_basis(matrix: Array) -> Array:
    """Return an orthonormal basis of the column space of `matrix`."""
    basis, singular_values, _ = get_namespace(matrix).linalg.svd(matrix, full_matrices=False)
    return basis[:, singular_values > 1e-8 * singular_values[0]]


def supervise_moments(moments: Moments, outcome_cross_covariance: Array | None) -> Moments:
    """Return moments in which the cross-covariance that the outcome explains has a greater weight.

    `outcome_cross_covariance` is `features.T @ compute_supervision_targets(...)`. The rest of the
    cross-covariance remains, so the outcome does not limit the number of components.
    """
    if outcome_cross_covariance is None:
        return moments
    products = convert_like(outcome_cross_covariance, moments.scatter)
    scatter = products @ products.T
    for columns in moments.view_slices:
        scatter[columns, columns] = 0
    scatter += moments.scatter
    return replace(moments, scatter=scatter)
