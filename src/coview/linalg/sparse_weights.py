"""Sparse canonical weights, by alternating hard-thresholding pursuit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from coview.linalg.supervision import compute_column_basis
from coview.runtime.limits import get_block_row_count
from coview.runtime.parameters import validate_n_components

_COLUMN_INIT_COUNT = 8
# Choosing initial columns compares each with every column of another view; above this, rows are subsampled.
_MAX_SCREENING_OPERATIONS = 2e11


def fit_sparse_weights(
    views: Sequence[np.ndarray],
    nonzero_counts: Sequence[int],
    ridges: Sequence[float],
    n_components: int,
    targets: np.ndarray | None = None,
    max_iter: int = 100,
    warm_start: Sequence[np.ndarray] | None = None,
) -> list[np.ndarray]:
    """Return each view's weights, of shape (columns, components).

    A view's weights are a sparse ridge regression of the other views' variates on its columns. Those variates
    are first deflated by the earlier components.

    Args:
        views: With centered columns.
        nonzero_counts: Per view, the maximum number of nonzero weights in a component.
        ridges: Per view.
        n_components: As in `solve_cca`.
        targets: From `compute_supervision_targets`. Covariance that they explain has a greater weight.
        max_iter: The maximum number of iterations from each initialization.
        warm_start: Weights from a similar problem, which replace the multiple initializations.
    """
    row_count = len(views[0])
    variances = [np.einsum("ij,ij->j", view, view) / (row_count - 1) for view in views]
    basis = np.empty((row_count, 0))
    targets = basis if targets is None else targets
    components = []
    for component in range(n_components):
        if warm_start is not None and component < warm_start[-1].shape[1]:
            initial_variates = [views[-1] @ warm_start[-1][:, component]]
        else:
            initial_variates = [*_iter_initial_variates(views, basis), *targets.T[:_COLUMN_INIT_COUNT]]
        solver = _AlternatingRegression(views, variances, nonzero_counts, ridges, basis, targets)
        fits = [solver.fit(variate, max_iter) for variate in initial_variates]
        score, weights = max(fits, key=lambda fit: fit[0])
        if not score > 1e-10:
            validate_n_components(n_components, component, "the views share no further direction")
            break
        components.append(weights)
        variates = np.column_stack(list(map(np.matmul, views, weights)))
        basis = compute_column_basis(np.hstack([basis, variates / row_count**0.5]))
    return [np.column_stack(weights) for weights in zip(*components, strict=True)]


def _project_out(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return values - basis @ (basis.T @ values)


def _iter_initial_variates(views: Sequence[np.ndarray], basis: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the last view's dense PLS variate, and its columns that covary most with columns of view 0."""
    first = views[0]
    last = _project_out(views[-1], basis)
    dense = last @ np.einsum("ij,ij->j", last, last)
    for _ in range(20):
        dense = last @ (last.T @ (first @ (first.T @ dense)))
        dense /= np.linalg.norm(dense) or 1
    yield dense
    rows = slice(None, None, int(first.size * last.shape[1] / _MAX_SCREENING_OPERATIONS) + 1)
    step = get_block_row_count(first.shape[1])
    blocks = (last[rows, start : start + step] for start in range(0, last.shape[1], step))
    scores = np.concatenate([np.square(np.square(block.T @ first[rows])).sum(axis=1) for block in blocks])
    yield from last[:, np.argsort(-scores)[:_COLUMN_INIT_COUNT]].T


@dataclass
class _AlternatingRegression:
    """Fits one component. `basis` spans the variates of the earlier components."""

    views: Sequence[np.ndarray]
    variances: Sequence[np.ndarray]
    nonzero_counts: Sequence[int]
    ridges: Sequence[float]
    basis: np.ndarray
    targets: np.ndarray

    def fit(self, initial_variate: np.ndarray, max_iter: int) -> tuple[float, list[np.ndarray]]:
        """Return the highest regularized correlation over the iterations, and its weights."""
        weights = [np.zeros(view.shape[1]) for view in self.views]
        variates = [np.zeros(len(initial_variate)) for _ in self.views[1:]] + [initial_variate]
        norms = np.zeros(len(self.views))
        best = (0.0, weights.copy())
        for _ in range(max_iter):
            previous_variate = variates[0]
            for view in range(len(self.views)):
                response = self._compute_response(np.sum(variates[:view] + variates[view + 1 :], axis=0))
                residual = response - variates[view] * norms[view]
                support = self._select_support(view, weights[view] * norms[view], residual)
                columns = self.views[view][:, support]
                coefficients, norms[view] = _fit_ridge_regression(columns, response, self.ridges[view])
                weights[view] = np.zeros_like(weights[view])
                weights[view][support] = coefficients / norms[view]
                variates[view] = columns @ weights[view][support]
            products = (self._compute_response(first) @ second for first, second in combinations(variates, 2))
            score = sum(products) / (len(initial_variate) - 1)
            # Among scores that differ only by rounding, the later iteration is closer to convergence.
            if score > best[0] - 1e-12:
                best = (score, weights.copy())
            if np.abs(variates[0] - previous_variate).max() < 1e-10:
                break
        return best

    def _compute_response(self, variate: np.ndarray) -> np.ndarray:
        deflated = _project_out(variate, self.basis)
        if self.targets.size == 0:
            return deflated
        return deflated + _project_out(self.targets @ (self.targets.T @ deflated), self.basis)

    def _select_support(self, view: int, coefficients: np.ndarray, residual: np.ndarray) -> np.ndarray:
        """Return the columns that would reduce the loss most if each were refitted alone."""
        variances = self.variances[view]
        covariances = self.views[view].T @ residual / (len(residual) - 1) + variances * coefficients
        gains = covariances**2 / np.where(variances > 0, variances + self.ridges[view], np.inf)
        return np.argsort(-gains, kind="stable")[: self.nonzero_counts[view]]


def _fit_ridge_regression(
    columns: np.ndarray, response: np.ndarray, ridge: float
) -> tuple[np.ndarray, float]:
    """Return the coefficients, and their norm under the regularized covariance (1 if that is 0)."""
    covariance = columns.T @ columns / (len(columns) - 1) + ridge * np.eye(columns.shape[1])
    cross_covariance = columns.T @ response / (len(columns) - 1)
    if ridge > 1e-8:
        coefficients = np.linalg.solve(covariance, cross_covariance)
    else:
        coefficients = np.linalg.lstsq(covariance, cross_covariance)[0]
    return coefficients, np.sqrt(max(coefficients @ covariance @ coefficients, 0)) or 1
