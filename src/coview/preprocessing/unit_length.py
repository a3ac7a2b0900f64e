"""L2 normalization of rows."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from coview.data.blocks import to_dense
from coview.data.dataset import MultiViewDataset
from coview.preprocessing.step import Step, sample_view_rows
from coview.runtime.array_api import Array, get_namespace
from coview.runtime.array_ops import replace_nan


@dataclass
class UnitLength(Step, record="unit_length", fields="median_norm:length"):
    """Divide each row by its L2 norm, as is common for embeddings. Predictions have the median norm."""

    median_norm: float = field(default=1.0, kw_only=True, repr=False)
    one_unit = takes_tensors = True

    def fit(self, dataset: MultiViewDataset, view: int) -> Self:
        norms = _compute_row_norms(to_dense(sample_view_rows(dataset, view, 1000)))
        return replace(self, median_norm=float(np.median(norms)))

    def apply(self, rows: Array) -> Array:
        return rows / _compute_row_norms(rows)

    def invert(self, rows: Array) -> Array:
        return rows * self.median_norm


def _compute_row_norms(rows: Array) -> Array:
    xp = get_namespace(rows)
    norms = xp.sqrt(xp.sum(xp.square(replace_nan(rows)), axis=1, keepdims=True))
    return xp.where(norms > 0, norms, 1.0)
