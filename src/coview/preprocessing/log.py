"""Log transform of skewed, positive measurements."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from coview.data.blocks import is_sparse, to_dense, with_sparse_values
from coview.data.dataset import MultiViewDataset
from coview.preprocessing.step import Step, sample_view_rows
from coview.runtime.array_api import Array, get_namespace
from coview.runtime.array_ops import apply_in_place, convert_if_tensor
from coview.runtime.limits import get_block_row_count

_SKEWNESS_THRESHOLD = 1.5


def find_skewed_columns(rows: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that are non-negative, have many distinct values and are right-skewed."""
    mean = np.nansum(rows, axis=0, dtype=np.float64) / np.sum(~np.isnan(rows), axis=0).clip(1)
    centered = np.nan_to_num(rows - mean, copy=False)
    centered /= np.abs(centered).max(axis=0) + 1e-300
    squares = centered * centered
    has_many_values = np.count_nonzero(np.diff(np.sort(rows[:500], axis=0), axis=0) > 0, axis=0) >= 10
    is_skewed = (squares * centered).mean(axis=0) > _SKEWNESS_THRESHOLD * squares.mean(axis=0) ** 1.5
    return (np.fmin.reduce(rows) >= 0) & has_many_values & is_skewed


def invert_log1p(values: Array) -> Array:
    """Return expm1, clipped so that it is non-negative and finite in float32."""
    return get_namespace(values).expm1(values.clip(0, 80))


@dataclass
class Log(Step, record="log", fields="only_skewed pseudocounts:knees"):
    """log(1 + x / pseudocount), where the pseudocount is the 5th percentile of a column's positive values.

    The result does not depend on a column's unit. Predictions are in that unit and are never negative.
    A negative input x gives minus the result for -x.

    Args:
        only_skewed: Transform only the columns that are right-skewed and have no negative values.
    """

    only_skewed: bool = False
    #: 0 for a column that is not transformed.
    pseudocounts: np.ndarray = field(
        default_factory=lambda: np.ones(1), kw_only=True, repr=False, compare=False
    )
    takes_sparse = takes_tensors = True

    def fit(self, dataset: MultiViewDataset, view: int) -> Self:
        rows = to_dense(sample_view_rows(dataset, view, get_block_row_count(dataset.column_counts[view])))
        if not self.only_skewed and np.any(rows < 0):
            raise ValueError(f"Log takes no negative values, but view {view} has them. Use only_skewed=True.")
        positive_counts = np.sum(rows > 0, axis=0)
        ascending = np.sort(np.where(rows > 0, rows, np.inf), axis=0)
        pseudocounts = np.take_along_axis(ascending, positive_counts[None] // 20, axis=0)[0].astype(float)
        is_defined = positive_counts > 0
        pseudocounts[~is_defined] = np.median(pseudocounts[is_defined]) if is_defined.any() else 1
        if self.only_skewed:
            pseudocounts[~find_skewed_columns(rows)] = 0
        return replace(self, pseudocounts=pseudocounts)

    def apply(self, rows: Array) -> Array:
        if is_sparse(rows):
            return with_sparse_values(rows, _compute_signed_log(rows.data, self.pseudocounts[rows.indices]))
        return _compute_signed_log(rows, convert_if_tensor(self.pseudocounts, rows))

    def invert(self, rows: Array) -> Array:
        pseudocounts = convert_if_tensor(self.pseudocounts, rows)
        return get_namespace(rows).where(pseudocounts > 0, invert_log1p(rows) * pseudocounts, rows)


def _compute_signed_log(values: Array, pseudocounts: Array) -> Array:
    xp = get_namespace(values)
    logs = apply_in_place(xp.log1p, xp.abs(values) / xp.where(pseudocounts > 0, pseudocounts, 1.0))
    logs *= xp.sign(values)
    return xp.where(pseudocounts > 0, logs, values)
