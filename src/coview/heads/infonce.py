"""The InfoNCE estimate of mutual information, and weighted scores fitted to its contrastive loss.

A score matrix is square, with the positive pairs on its diagonal.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from coview.runtime.array_api import Array, get_namespace
from coview.runtime.array_ops import map_row_batches
from coview.runtime.limits import get_block_row_count

#: The assumed fraction of mispaired rows. It bounds the influence of an outlier.
MISMATCH_RATE = 1e-3
# Smaller exponentials are negligible, and lead to slow subnormal arithmetic.
_MIN_EXPONENT = -60.0
# Of the Gaussian prior on the term weights, which determines them when the pairs are separable.
_PRIOR_PRECISION = 4.0
_MAX_NEWTON_STEPS = 25
# In nats per row. The last step is still taken, so the remaining error is far smaller.
_NEWTON_TOLERANCE = 1e-3
_HESSIAN_ROWS = 200


class _Exponentials(NamedTuple):
    """exp(scores - shift), with sums along one axis and the log-sum-exp of the scores along that axis."""

    values: np.ndarray
    sums: np.ndarray
    log_sums: np.ndarray


def compute_softmax(scores: Array) -> tuple[Array, Array]:
    """Return the softmax and the log-sum-exp of each row."""
    xp = get_namespace(scores)
    maxima = xp.max(scores, axis=1, keepdims=True)
    probabilities = xp.exp((scores - maxima).clip(min=_MIN_EXPONENT))
    sums = probabilities.sum(axis=1, keepdims=True)
    return probabilities / sums, (maxima + xp.log(sums))[:, 0]


def compute_log_mean_odds(keys: Array, other_keys: Array) -> Array:
    """For each row of `keys`, return the log of its mean odds with the rows of `other_keys`."""
    block_size = get_block_row_count(len(other_keys))
    log_sums = map_row_batches(lambda block: compute_softmax(block @ other_keys.T)[1], keys, block_size)
    return log_sums - float(np.log(len(other_keys)))


def compute_infonce_bits(log_odds: np.ndarray) -> np.ndarray:
    """Return each positive pair's InfoNCE term in bits, averaged over both directions.

    The usual bound cannot exceed log2(rows), because the positive pair is in its own denominator. Calibrated
    odds average 1 over all candidates, so here its contribution to that mean is capped at 1. Terms far above
    the median are clipped, to limit the influence of outliers.
    """
    positives = log_odds.diagonal().astype(np.float64)
    log_row_count = np.log(len(log_odds))
    negatives = log_odds.copy()
    np.fill_diagonal(negatives, np.finfo(negatives.dtype).min / 2)
    log_sums = [direction.log_sums for direction in _exponentiate_in_place(negatives)]
    log_means = np.logaddexp(log_sums, np.minimum(positives, log_row_count)) - log_row_count
    nats = _apply_mismatch_floor(positives - log_means).mean(axis=0)
    return nats.clip(max=log_row_count + 2 * max(np.median(nats), 0)) / np.log(2)


def compute_z_score(values: np.ndarray, groups: np.ndarray | None = None) -> float:
    """Return the mean of `values` over its standard error, which is cluster-robust if `groups` is given."""
    deviations = values - values.mean()
    if groups is not None:
        deviations = np.bincount(np.unique(groups, return_inverse=True)[1], deviations)
    return float(values.sum() * np.sqrt(1 - 1 / len(deviations)) / (np.linalg.norm(deviations) + 1e-12))


def fit_term_weights(blocks: Sequence[np.ndarray], prior_mean: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Minimise the contrastive loss of a non-negative sum of score matrices by projected Newton steps.

    Args:
        blocks: Each shaped (terms, rows, rows).
        prior_mean: Of the weights.
        start: The initial weights.
    """
    row_count = sum(terms.shape[1] for terms in blocks)
    hessian_stride = -(-row_count // _HESSIAN_ROWS)

    def evaluate_loss(weights: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        deviation = weights - prior_mean
        prior = (deviation @ deviation / 2, deviation, np.eye(len(weights)))
        parts = [_compute_cross_entropy_derivatives(terms, weights, hessian_stride) for terms in blocks]
        loss, gradient, hessian = (
            sum(values, _PRIOR_PRECISION * penalty) for penalty, *values in zip(prior, *parts, strict=True)
        )
        return loss, gradient, hessian

    weights = start
    step_size = 1.0
    loss, gradient, hessian = evaluate_loss(weights)
    for _ in range(_MAX_NEWTON_STEPS):
        eigenvalues, eigenvectors = np.linalg.eigh(hessian)
        root = np.sqrt(eigenvalues.clip(_PRIOR_PRECISION))[:, None] * eigenvectors.T
        minimum = scipy.optimize.nnls(root, root @ weights - np.linalg.solve(root.T, gradient))[0]
        step = step_size * (minimum - weights)
        if -gradient @ step < _NEWTON_TOLERANCE * row_count:
            return weights + step
        trial = evaluate_loss(weights + step)
        if trial[0] < loss:
            loss, gradient, hessian = trial
            weights = weights + step
            step_size = 1.0
        else:
            step_size /= 3
    return weights


def combine_terms(terms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sum of score matrices shaped (terms, rows, rows)."""
    return (weights.astype(terms.dtype) @ terms.reshape(len(terms), -1)).reshape(terms.shape[1:])


def _apply_mismatch_floor(nats: np.ndarray) -> np.ndarray:
    return np.logaddexp(nats + np.log1p(-MISMATCH_RATE), np.log(MISMATCH_RATE))


def _exponentiate_in_place(scores: np.ndarray) -> list[_Exponentials]:
    """Return the exponentials for the softmax of each column, and for that of each row."""

    def exponentiate(shifted: np.ndarray) -> np.ndarray:
        return np.exp(np.maximum(shifted, _MIN_EXPONENT, out=shifted), out=shifted)

    column_shift = scores.max(axis=0)
    row_shift = scores.max(axis=1)
    maximum = row_shift.max()
    # One exponential serves both directions if the clipping stays negligible in every row and column.
    if min(column_shift.min(), row_shift.min()) - maximum > 2 / 3 * _MIN_EXPONENT:
        column_shift = row_shift = maximum
        by_column = by_row = exponentiate(np.subtract(scores, maximum, out=scores))
    else:
        by_column = exponentiate(scores - column_shift)
        by_row = exponentiate(np.subtract(scores, row_shift[:, None], out=scores))
    ones = np.ones(len(scores), scores.dtype)
    column_sums = ones @ by_column
    row_sums = by_row @ ones
    return [
        _Exponentials(by_column, column_sums, column_shift + np.log(column_sums)),
        _Exponentials(by_row, row_sums, row_shift + np.log(row_sums)),
    ]


def _compute_cross_entropy_derivatives(
    terms: np.ndarray, weights: np.ndarray, hessian_stride: int
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return one block's loss, its gradient, and the convex part of its Hessian from a subset of rows."""
    row_count = terms.shape[1]
    positives = terms.diagonal(axis1=1, axis2=2)
    columns, rows = _exponentiate_in_place(combine_terms(terms, weights))
    nats = weights @ positives + np.log(row_count) - np.array([columns.log_sums, rows.log_sums])
    floored = _apply_mismatch_floor(nats)
    # The posterior probability that a pair is not a mismatch.
    inliers = 1 - MISMATCH_RATE * np.exp(-floored)
    column_means = np.einsum("tij,ij->tj", terms, columns.values) / columns.sums
    row_means = np.vecdot(terms, rows.values) / rows.sums
    gradient = (column_means - positives) @ inliers[0] + (row_means - positives) @ inliers[1]

    subset = slice(None, None, hessian_stride)
    centered = terms[:, subset] - row_means[:, subset, None]
    row_weights = (inliers[1, subset] / rows.sums[subset]).astype(terms.dtype)
    weighted = centered * (rows.values[subset] * row_weights[:, None])
    hessian = np.vecdot(weighted.reshape(len(terms), 1, -1), centered.reshape(len(terms), -1))
    return -floored.sum() / 2, gradient / 2, hessian * (row_count / len(row_weights))
