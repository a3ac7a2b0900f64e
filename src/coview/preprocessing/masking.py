"""Masking of sentinel values or whole columns as missing."""

from dataclasses import dataclass

import numpy as np

from coview.data.blocks import is_sparse, with_sparse_values
from coview.preprocessing.step import Step
from coview.runtime.array_api import Array, cast_array, convert_like, get_namespace


@dataclass
class Blank(Step, record="blank", fields="value columns"):
    """Replace a sentinel value, or every value of the given columns, by NaN, which the model imputes.

    Args:
        value: The sentinel value, such as -999; `None` masks every value.
        columns: The indices of the columns; `None` is all columns.
    """

    value: float | None = None
    columns: list[int] | None = None
    takes_sparse = takes_tensors = True

    def apply(self, rows: Array) -> Array:
        indices = np.arange(rows.shape[1])
        mask = np.isin(indices, indices if self.columns is None else self.columns)
        if not is_sparse(rows):
            return self._mask_values(rows, convert_like(mask, rows), np.nan)
        # A masked column becomes zeros, which are equally uninformative and keep the block sparse.
        replacement = 0.0 if self.value is None else np.nan
        return with_sparse_values(rows, self._mask_values(rows.data, mask[rows.indices], replacement))

    def invert(self, rows: Array) -> Array:
        return rows

    def __repr__(self) -> str:
        value = "all" if self.value is None else f"{self.value:g}"
        columns = "all columns" if self.columns is None else f"{len(self.columns)} column(s)"
        return f"Blank({value} in {columns})"

    def _mask_values(self, values: Array, mask: Array, replacement: float) -> Array:
        if self.value is not None:
            # Compared in float32, a sentinel matches whichever dtype a file stores it in.
            with np.errstate(over="ignore"):
                rounded = cast_array(values, np.float32)
                mask = mask & (rounded == convert_like(float(self.value), rounded))
        return get_namespace(values).where(mask, replacement, values)
