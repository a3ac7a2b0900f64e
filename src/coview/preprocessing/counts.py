"""Normalization of counts of reads, molecules, words or events."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from coview.data.blocks import is_sparse, to_dense, with_sparse_values
from coview.data.dataset import MultiViewDataset
from coview.preprocessing.log import invert_log1p
from coview.preprocessing.step import Step, sample_view_rows
from coview.runtime.array_api import Array, convert_like, get_namespace, to_numpy
from coview.runtime.array_ops import apply_in_place, convert_if_tensor, is_tracing, replace_nan
from coview.runtime.parameters import validate_float


def get_stored_values(rows: Array) -> Array:
    """Return the explicitly stored values of a sparse block, or a dense block itself."""
    return rows.data if is_sparse(rows) else rows


def is_integer_valued(rows: Array) -> bool:
    """Return whether at least half of a sample of the nonzero values are integers."""
    values = get_stored_values(rows).ravel()
    sample = to_numpy(values[:: len(values) // 20_000 + 1])
    sample = sample[np.abs(sample) > 0]
    return bool(2 * np.count_nonzero(sample % 1) <= len(sample))


def compute_row_sums(rows: Array) -> Array:
    """Sum each row, ignoring NaN."""
    if is_sparse(rows):
        return with_sparse_values(rows, replace_nan(rows.data)) @ np.ones(rows.shape[1], rows.dtype)
    return replace_nan(rows).sum(axis=1)


@dataclass
class _CountStep(Step):
    median_row_sum: float = field(default=1.0, kw_only=True, repr=False)
    integer_valued: bool = field(default=False, kw_only=True, repr=False)
    one_unit = takes_tensors = True

    def fit(self, dataset: MultiViewDataset, view: int) -> Self:
        rows = sample_view_rows(dataset, view)
        sums = compute_row_sums(rows)
        median = float(np.median(sums[sums > 0])) if sums.any() else 1.0
        return replace(self, median_row_sum=median, integer_valued=is_integer_valued(rows))

    def _validate_counts(self, rows: Array) -> None:
        if is_tracing():
            return
        if (get_stored_values(rows) < 0).any():
            raise ValueError(f"{type(self).__name__} takes counts, but the input has negative values.")
        if self.integer_valued and not is_integer_valued(rows):
            raise ValueError(
                f"{type(self).__name__} was fitted on integer counts, but the input has fractions. Pass raw "
                "counts, not normalized or log-transformed values."
            )

    def _normalize_counts(self, rows: Array, column_weights: np.ndarray | None = None) -> Array:
        """Return log1p of the weighted counts, after scaling each row to the median row sum."""
        xp = get_namespace(rows)
        sums = compute_row_sums(rows)
        factors = convert_if_tensor(self.median_row_sum, rows) / xp.where(sums > 0, sums, 1.0)
        if is_sparse(rows):
            values = rows.data * np.repeat(factors, np.diff(rows.indptr))
        else:
            values = rows * factors[:, None]
        if column_weights is not None:
            weights = convert_like(column_weights, values)
            values *= weights[rows.indices] if is_sparse(rows) else weights
        values = apply_in_place(xp.log1p, values)
        return with_sparse_values(rows, values) if is_sparse(rows) else values


@dataclass
class Counts(_CountStep, record="counts", fields="depth median_row_sum:total integer_valued:whole"):
    """log(1 + counts), after scaling each row to the median sum of the training rows.

    Predictions are counts with that sum, and are never negative. Sparse input stays sparse.

    Args:
        depth: Normalize the row sums. Use `False` if the sum is informative, as for a panel of proteins.
    """

    depth: bool = True
    takes_sparse = True

    def apply(self, rows: Array) -> Array:
        self._validate_counts(rows)
        if self.depth:
            return self._normalize_counts(rows)
        logs = get_namespace(rows).log1p(get_stored_values(rows))
        return with_sparse_values(rows, logs) if is_sparse(rows) else logs

    def invert(self, rows: Array) -> Array:
        return invert_log1p(rows)


@dataclass
class TfIdf(_CountStep, record="tfidf", fields="weights median_row_sum:total integer_valued:whole"):
    """Like `Counts`, with columns weighted by inverse document frequency: for peaks, words and presence."""

    weights: np.ndarray = field(default_factory=lambda: np.ones(1), kw_only=True, repr=False, compare=False)
    takes_sparse = True

    def fit(self, dataset: MultiViewDataset, view: int) -> Self:
        rows = sample_view_rows(dataset, view, 20_000)
        nonzero_counts = to_dense((rows > 0).sum(axis=0)).ravel()
        return replace(super().fit(dataset, view), weights=np.log1p(rows.shape[0] / (1 + nonzero_counts)))

    def apply(self, rows: Array) -> Array:
        self._validate_counts(rows)
        return self._normalize_counts(rows, self.weights)

    def invert(self, rows: Array) -> Array:
        return invert_log1p(rows) / convert_if_tensor(self.weights, rows)


@dataclass
class CLR(_CountStep, record="clr", fields="pseudocount median_row_sum:total integer_valued:whole"):
    """Centered log-ratio transform for compositions: log(x + pseudocount) minus its mean over the row.

    Predictions have the median sum of the training rows, and are never negative.

    Args:
        pseudocount: By default 1 for integer data, and otherwise half of the smallest positive value.
    """

    pseudocount: float | None = None

    def fit(self, dataset: MultiViewDataset, view: int) -> Self:
        fitted = super().fit(dataset, view)
        if self.pseudocount is not None:
            fitted.pseudocount = validate_float("pseudocount", self.pseudocount, positive=True)
        elif fitted.integer_valued:
            fitted.pseudocount = 1.0
        else:
            values = get_stored_values(sample_view_rows(dataset, view))
            fitted.pseudocount = float(values[values > 0].min(initial=1)) / 2
        return fitted

    def apply(self, rows: Array) -> Array:
        self._validate_counts(rows)
        xp = get_namespace(rows)
        logs = xp.log(rows + convert_if_tensor(self.pseudocount, rows))
        observed_counts = convert_like(xp.sum(~xp.isnan(logs), axis=1), logs, logs.dtype)
        return logs - (compute_row_sums(logs) / observed_counts.clip(1))[:, None]

    def invert(self, rows: Array) -> Array:
        xp = get_namespace(rows)
        pseudocount = self.pseudocount or 0
        parts = xp.exp(rows - xp.max(replace_nan(rows, -np.inf), axis=1, keepdims=True))
        proportions = parts / compute_row_sums(parts)[:, None]
        return (proportions * (self.median_row_sum + pseudocount * rows.shape[1]) - pseudocount).clip(0)
