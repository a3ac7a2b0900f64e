"""Permutations and bootstrap samples of paired scores that respect folds and groups."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

_BATCH_ELEMENTS = 2**20
# One in this many circular shifts of a permutation is used; those are nearly independent.
_ROWS_PER_CIRCULAR_SHIFT = 3

ScorePair = tuple[np.ndarray, np.ndarray]
"""Two views' scores, (rows, components) each, with mean 0 and variance 1 in every fold."""


@dataclass(frozen=True)
class GroupLayout:
    """Each row's fold and group, as consecutive integers from 0. An independent row is a group by itself."""

    fold_ids: np.ndarray
    group_ids: np.ndarray

    def sum_by_group(self, rows: np.ndarray) -> np.ndarray:
        starts = np.flatnonzero(np.diff(self.group_ids, prepend=-1))
        return rows if len(starts) == len(rows) else np.add.reduceat(rows, starts)


def compute_mean_correlations(pairs: Sequence[ScorePair]) -> np.ndarray:
    """Each component's correlation, averaged over the pairs of views."""
    return np.mean([(left * right).mean(axis=0) for left, right in pairs], axis=0)


def compute_permuted_correlations(
    pairs: Sequence[ScorePair], layout: GroupLayout, n_draws: int, rng: np.random.Generator
) -> np.ndarray:
    """(draws, components): the permutation null of `compute_mean_correlations`.

    An inner product is the sum of a between-group and a within-group term. The groups' means are permuted
    within their fold. The residuals are shifted circularly within each group, which preserves their
    autocorrelation. So groups may have any size, and independent rows get an ordinary permutation.
    """
    sizes = np.bincount(layout.group_ids)
    starts = np.cumsum(sizes) - sizes
    groups_by_fold = [np.flatnonzero(layout.fold_ids[starts] == fold) for fold in np.unique(layout.fold_ids)]
    grouped_rows = np.flatnonzero(sizes[layout.group_ids] > 1)
    shifted_groups, shift_indices = np.unique(layout.group_ids[grouped_rows], return_inverse=True)
    row_starts = starts[shifted_groups][shift_indices]
    row_sizes = sizes[shifted_groups][shift_indices]

    def sample_shifted_rows(count: int) -> np.ndarray:
        shifts = rng.integers(sizes[shifted_groups], size=(count, len(shifted_groups)))
        return row_starts + (grouped_rows - row_starts + shifts[:, shift_indices]) % row_sizes

    total = np.zeros((n_draws, pairs[0][0].shape[1]))
    for left, right in pairs:
        left_sums = layout.sum_by_group(left)
        right_means = layout.sum_by_group(right) / sizes[:, None]
        for groups in groups_by_fold:
            total += _compute_permuted_products(left_sums[groups], right_means[groups], n_draws, rng)
        if len(grouped_rows) == 0:
            continue
        left_rows = left[grouped_rows]
        residuals = right - right_means[layout.group_ids]
        for draws, count in iter_draw_batches(n_draws, left_rows.size):
            total[draws] += np.einsum("nk,dnk->dk", left_rows, residuals.take(sample_shifted_rows(count), 0))
    return total / (len(pairs) * len(layout.group_ids))


def _compute_permuted_products(
    left: np.ndarray, right: np.ndarray, n_draws: int, rng: np.random.Generator
) -> np.ndarray:
    """The columns' inner products under random permutations of the rows.

    Every circular shift of a random permutation is one too, and an FFT computes all of them at once.
    """
    row_count = len(left)
    # Autocorrelated rows would make consecutive shifts similar.
    spectrum = np.fft.rfft(rng.permutation(left), axis=0).conj()
    shift_count = -(-row_count // _ROWS_PER_CIRCULAR_SHIFT)
    products = []
    for _, count in iter_draw_batches(-(-n_draws // shift_count), left.size):
        orders = rng.permuted(np.tile(np.arange(row_count), (count, 1)), axis=1)
        shifted = np.fft.irfft(np.fft.rfft(right[orders], axis=1) * spectrum, row_count, axis=1)
        products.append(shifted[:, rng.permutation(row_count)[:shift_count]].reshape(-1, left.shape[1]))
    return rng.permutation(np.vstack(products))[:n_draws]


def bootstrap_correlations(
    pairs: Sequence[ScorePair], layout: GroupLayout, n_draws: int, rng: np.random.Generator
) -> np.ndarray:
    """(draws, components): the correlations of samples of the groups, drawn with replacement."""
    terms = np.array([[np.ones_like(a), a, b, a * a, b * b, a * b] for a, b in pairs])
    sums = layout.sum_by_group(terms.transpose(2, 1, 0, 3).reshape(len(layout.group_ids), -1))
    correlations = []
    for _, count in iter_draw_batches(n_draws, len(sums)):
        samples = rng.integers(len(sums), size=(count, len(sums)))
        totals = np.array([np.bincount(sample, minlength=len(sums)) for sample in samples], float) @ sums
        n, a, b, aa, bb, ab = totals.reshape(count, 6, len(pairs), -1).swapaxes(0, 1)
        scale = np.sqrt(((n * aa - a * a) * (n * bb - b * b)).clip(0))
        pearson = np.divide(n * ab - a * b, scale, out=np.zeros_like(scale), where=scale > 1e-9 * n * n)
        correlations.append(pearson.mean(axis=1))
    return np.concatenate(correlations).clip(-1, 1)


def iter_draw_batches(n_draws: int, elements_per_draw: int) -> Iterator[tuple[slice, int]]:
    """The slice and the length of each batch of draws that fits the CPU cache."""
    batch_size = max(1, _BATCH_ELEMENTS // elements_per_draw)
    for start in range(0, n_draws, batch_size):
        yield slice(start, start + batch_size), min(batch_size, n_draws - start)
