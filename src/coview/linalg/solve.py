"""The CCA solve: from moments to each view's projection."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from coview.linalg.backend import compute_pivoted_cholesky, solve_triangular
from coview.linalg.eigensolvers import compute_leading_directions
from coview.linalg.moments import Moments, compute_component_correlations
from coview.runtime.array_api import Array, cast_array, convert_like, get_namespace, is_tensor, to_numpy
from coview.runtime.parameters import validate_n_components
from coview.serialization.records import Serializable


@dataclass
class Projection(Serializable, record="projection", fields="weights offset"):
    """Maps features to `features @ weights - offset`."""

    weights: Array
    offset: Array

    def __call__(self, features: Array) -> Array:
        if not is_tensor(features):
            return features @ to_numpy(self.weights) - to_numpy(self.offset)
        # PyTorch does not promote the operands of a matrix product.
        features = cast_array(features, np.float64)
        return features @ convert_like(self.weights, features) - convert_like(self.offset, features)

    def to_numpy(self) -> "Projection":
        return Projection(to_numpy(self.weights), to_numpy(self.offset))

    def compose_with(self, second: "Projection") -> "Projection":
        """Return the projection that applies this one and then `second`."""
        return Projection(self.weights @ second.weights, self.offset @ second.weights + second.offset)

    def select_components(self, components: slice | np.ndarray, factor: Array = 1.0) -> "Projection":
        """Return the projection to the selected components, multiplied by `factor`."""
        return Projection(self.weights[:, components] * factor, self.offset[components] * factor)


@dataclass
class Whitener:
    """A pivoted Cholesky factorization, restricted to the linearly independent columns `pivot_indices`."""

    pivot_indices: np.ndarray
    cholesky_factor: Array
    n_features: int

    @classmethod
    def from_matrix(cls, matrix: Array, tolerance: float = 0.0) -> "Whitener":
        """Factorize a positive semidefinite matrix.

        A column is dropped if the others explain all but a fraction `tolerance` of its variance, so the
        result does not depend on the columns' units.
        """
        xp = get_namespace(matrix)
        variances = matrix.diagonal()
        std = xp.sqrt(xp.where(variances > 0, variances, np.inf))
        correlations = matrix / std
        correlations /= std[:, None]
        tolerance = max(tolerance, 1e-13, 4 * len(matrix) * float(np.finfo(np.float64).eps))
        pivots, lower = compute_pivoted_cholesky(correlations, tolerance)
        lower *= std[pivots, None]
        return cls(pivots, lower, len(matrix))

    @property
    def rank(self) -> int:
        return len(self.pivot_indices)

    def whiten_columns(self, columns: Array) -> Array:
        """Map column vectors with one entry per feature to whitened coordinates."""
        return solve_triangular(self.cholesky_factor, columns[self.pivot_indices])

    def compute_weights(self, directions: Array) -> Array:
        """Map directions in whitened coordinates to weights on the features."""
        xp = get_namespace(directions)
        weights = xp.zeros((self.n_features, directions.shape[1]), dtype=xp.float64, device=directions.device)
        weights[self.pivot_indices] = solve_triangular(
            self.cholesky_factor, xp.asarray(directions, copy=True), transpose=True
        )
        return weights


def solve_cca(
    moments: Moments,
    ridges: Sequence[float],
    n_components: int,
    *,
    penalties: Sequence[Array | None] | None = None,
    tolerance: float = 0.0,
) -> list[Projection]:
    """Return each view's projection to centered, unit-variance canonical variates, strongest first.

    Args:
        moments: Of two or more views' features. The projections have their namespace and device.
        ridges: Added to the diagonal of each view's covariance.
        n_components: The number of variates; a `parameters.UpperBound` is lowered to the views' rank.
        penalties: Per view, a matrix that replaces the identity in the ridge term: the landmarks' kernel
            matrix, when the features are kernel values.
        tolerance: The relative rounding error of the moments.
    """
    # The narrowest view comes first, so that an error states the tightest limit.
    for view in np.argsort(moments.column_counts, kind="stable").tolist():
        covariance = moments.compute_covariance(view, view)
        n_components = _limit_components_to_rank(covariance, view, n_components, tolerance)
    whiteners = []
    for view, ridge in enumerate(ridges):
        covariance = moments.compute_covariance(view, view)
        if penalties is None or penalties[view] is None:
            diagonal = np.arange(len(covariance))
            covariance[diagonal, diagonal] += ridge
        else:
            covariance += ridge * convert_like(penalties[view], covariance)
        whiteners.append(Whitener.from_matrix(covariance, tolerance))
        del covariance
    unregularized_rank = sum(whiteners[view].rank for view, ridge in enumerate(ridges) if ridge == 0)
    if unregularized_rank >= moments.row_count - 1:
        raise ValueError(
            f"reg=0 needs more rows than features: with {moments.row_count} rows and {unregularized_rank} or "
            "more independent features, even noise reaches a correlation of 1. Use reg='auto' or a positive "
            "reg."
        )
    cross_covariances = {
        (i, j): whiteners[i].whiten_columns(whiteners[j].whiten_columns(moments.compute_covariance(j, i)).T)
        for i, j in combinations(range(len(ridges)), 2)
    }
    directions = compute_leading_directions(cross_covariances, n_components)
    return standardize_weights(moments, list(map(Whitener.compute_weights, whiteners, directions)))


def standardize_weights(moments: Moments, weights: Sequence[Array]) -> list[Projection]:
    """Return the projections along each view's `weights` whose outputs have zero mean and unit variance."""
    xp = get_namespace(moments.scatter)
    projections = []
    for columns, view_weights in zip(moments.view_slices, weights, strict=True):
        unscaled = convert_like(view_weights, moments.scatter)
        squares = (unscaled * (moments.scatter[columns, columns] @ unscaled)).sum(axis=0)
        scaled = unscaled / xp.sqrt(xp.where(squares > 0, squares / (moments.row_count - 1), 1))
        projections.append(Projection(scaled, moments.mean[columns] @ scaled))
    return projections


def sort_by_correlation(moments: Moments) -> list[Projection]:
    """Return projections that standardize the columns and sort them by correlation, without rotation."""
    order = np.argsort(-to_numpy(compute_component_correlations(moments)), kind="stable")
    return standardize_weights(moments, [np.eye(len(order))[:, order]] * len(moments.column_counts))


def project_moments(moments: Moments, projections: Sequence[Projection]) -> Moments:
    """Return the moments of the projected views."""
    result = Moments.zeros([projection.weights.shape[1] for projection in projections], like=moments.mean)
    result.row_count = moments.row_count
    inputs, outputs = moments.view_slices, result.view_slices
    weights = [convert_like(projection.weights, moments.mean) for projection in projections]
    for j, projection in enumerate(projections):
        result.mean[outputs[j]] = projection(moments.mean[inputs[j]])
        products = moments.scatter[: inputs[j].stop, inputs[j]] @ weights[j]
        for i in range(j + 1):
            block = weights[i].T @ products[inputs[i]]
            result.scatter[outputs[j], outputs[i]] = block.T
            result.scatter[outputs[i], outputs[j]] = block
    return result


def _limit_components_to_rank(covariance: Array, view: int, n_components: int, tolerance: float) -> int:
    # A few columns nearly always show that the rank suffices, which saves a full factorization.
    columns = np.argsort(-to_numpy(covariance.diagonal()))[: 2 * n_components + 8]
    if Whitener.from_matrix(covariance[columns[:, None], columns], max(tolerance, 1e-8)).rank >= n_components:
        return n_components
    rank = Whitener.from_matrix(covariance, tolerance).rank
    return validate_n_components(n_components, rank, f"the features of view {view} have rank {rank}")


def compute_embedding_ridges(moments: Moments) -> list[float]:
    """Return ridges just large enough to keep rounding errors out of the CCA of learned embeddings."""
    variances = moments.scatter.diagonal() / (moments.row_count - 1)
    return [1e-8 * float(variances[columns].mean()) for columns in moments.view_slices]
