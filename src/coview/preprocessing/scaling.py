"""Centering, scaling, clipping and mean imputation of one view's columns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from coview.data.blocks import CenteredSparseMatrix, should_stay_sparse, to_dense, with_sparse_values
from coview.data.summary import ColumnSummary
from coview.preprocessing.step import Step
from coview.runtime.array_api import Array, cast_array, convert_like, get_namespace
from coview.runtime.array_ops import apply_in_place, convert_if_tensor, may_have_nan, replace_nan

ScalingMethod = Literal["none", "standard", "robust", "channel", "common"]

#: A mean of more standard deviations than this must be subtracted before rounding to float32.
MAX_FLOAT32_OFFSET = 100
# "robust" divides a column by at least this fraction of its range. Otherwise a column that is rarely
# nonzero, such as a pixel at the edge of an image, would dominate distances whenever it is nonzero.
_MIN_SCALE_RANGE_FRACTION = 1 / 4
# A column is rare if its mean is within this fraction of its range from the minimum or the maximum.
_RARE_COLUMN_FRACTION = 0.03
# A column is near-constant if only this fraction of the rows, and from 1 to 3 rows, differ from the rest.
_NEAR_CONSTANT_ROW_FRACTION = 0.003


@dataclass
class Scaler(
    Step,
    record="scaler",
    fields="center:centre scale_factor:factor fill_values:fill variance clip_bounds:fences",
):
    """Computes `(rows - center) * scale_factor`, after imputing `fill_values` and clipping."""

    center: np.ndarray
    scale_factor: np.ndarray
    fill_values: np.ndarray
    #: The total variance of the scaled training columns.
    variance: float
    #: The lower and upper bound of each column, shaped (2, columns); `None` if no column is clipped.
    clip_bounds: np.ndarray | None = None
    takes_tensors = True

    @classmethod
    def from_summary(
        cls,
        summary: ColumnSummary,
        method: ScalingMethod,
        channels: int = 1,
        *,
        clip_rare_columns: bool = True,
    ) -> "Scaler":
        """Fit a scaler from column statistics.

        "standard" gives each column unit variance; "robust" shrinks heavy-tailed columns and gives unit
        variance on average; "channel" standardizes each image channel; "common" divides all columns by one
        number; "none" only centers. `clip_rare_columns` clips rare columns and drops near-constant ones.
        """
        varies = summary.nonconstant_mask
        variances = np.where(varies, summary.variance, 0)
        center = summary.mean
        factor = varies.astype(np.float64)
        clip_bounds = None
        if method == "channel":
            means = summary.mean.reshape(channels, -1)
            stds = np.sqrt(variances.reshape(channels, -1).mean(axis=1) + means.var(axis=1))
            center = np.repeat(means.mean(axis=1), means.shape[1])
            factor = np.repeat(1 / np.where(stds > 0, stds, np.inf), means.shape[1])
        elif method == "common" and varies.any():
            factor /= np.sqrt(variances[varies].mean())
        elif method != "none" and varies.any():
            stds = np.sqrt(variances)
            if method == "robust":
                stds = np.fmax(stds, _compute_ranges(summary) * _MIN_SCALE_RANGE_FRACTION)
            weights = varies / summary.count_duplicates()
            if clip_rare_columns:
                clip_bounds = _compute_clip_bounds(summary)
                near_constant = _find_near_constant_columns(summary)
                if weights[~near_constant].any():
                    weights[near_constant] = 0
            factor = np.sqrt(weights) / np.where(varies, stds, 1)
            factor *= np.sqrt(weights.sum() / (variances @ factor**2))
        fill_values = np.where(summary.observed_count > 0, summary.mean, np.nan)
        return cls(center, factor, fill_values, float(variances @ factor**2), clip_bounds)

    def __call__(self, rows: Array, dtype: type = np.float64) -> Any:
        if should_stay_sparse(rows) and self.preserves_zeros:
            return self.scale_sparse(rows, dtype)
        xp = get_namespace(rows)
        use_float32 = rows.dtype == xp.float32 and dtype == np.float32 and self.suits_float32
        working_dtype = xp.float32 if use_float32 else xp.float64
        rows = self.clip_and_impute(to_dense(rows), working_dtype)
        scaled = rows - convert_like(self.center, rows, working_dtype)
        scaled *= convert_like(self.scale_factor, scaled)
        return cast_array(scaled, dtype)

    def clip_and_impute(self, rows: Array, fill_dtype: Any = None) -> Array:
        """Impute and clip dense rows, without scaling them."""
        xp = get_namespace(rows)
        if may_have_nan(rows):
            fill_values = replace_nan(convert_like(self.fill_values, rows, fill_dtype or xp.float64))
            rows = xp.where(xp.isnan(rows), fill_values, rows)
        if self.clip_bounds is None:
            return rows
        low, high = convert_like(self.clip_bounds, rows)
        return apply_in_place(xp.minimum, xp.maximum(rows, low), high)

    def scale_sparse(self, rows: Any, dtype: type) -> CenteredSparseMatrix:
        """Scale CSR rows without converting them to dense; requires `preserves_zeros`."""
        values = rows.data
        if may_have_nan(values):
            values = replace_nan(values, np.nan_to_num(self.fill_values)[rows.indices])
        if self.clip_bounds is not None:
            values = values.clip(*self.clip_bounds[:, rows.indices])
        scaled = with_sparse_values(rows, values * self.scale_factor[rows.indices])
        offset = self.center * self.scale_factor
        return center_sparse_rows(scaled, offset, np.abs(offset) >= MAX_FLOAT32_OFFSET, dtype)

    @cached_property
    def preserves_zeros(self) -> bool:
        """Whether clipping leaves zeros unchanged."""
        if self.clip_bounds is None:
            return True
        low, high = self.clip_bounds
        return bool(np.all((low <= 0) & (high >= 0)))

    @cached_property
    def suits_float32(self) -> bool:  # type: ignore[override]
        """Whether the offsets are small, and the squared values are far from the limits of float32."""
        exponents = np.log10(self.scale_factor[self.scale_factor != 0])
        offsets = self.center * self.scale_factor
        return bool(np.abs(offsets).max() < MAX_FLOAT32_OFFSET and np.abs(exponents).max(initial=0) < 12)

    def invert(self, rows: Array) -> Array:
        """Undo the scaling. A constant column gets its value, and one that was entirely missing gets NaN."""
        xp = get_namespace(rows)
        factor = convert_like(self.scale_factor, rows, xp.float64)
        unscaled = rows / xp.where(factor != 0, factor, 1.0)
        unscaled += convert_if_tensor(self.center, unscaled)
        return xp.where(factor != 0, unscaled, convert_if_tensor(self.fill_values, unscaled))


def center_sparse_rows(
    rows: Any, mean: np.ndarray, has_large_offset: np.ndarray, dtype: type
) -> CenteredSparseMatrix:
    """Return `rows - mean` in `dtype`, with the subtraction deferred so that CSR `rows` stay sparse.

    Deferring it would cancel the significant digits of the columns in the mask `has_large_offset`, so those
    are centered at once. They have almost no zeros, so that adds almost no stored values.
    """
    if has_large_offset.any():
        large_means = np.where(has_large_offset, mean, 0)
        rows = rows - type(rows)(np.ones((rows.shape[0], 1))) @ type(rows)(large_means[None])
        mean = mean - large_means
    values: np.ndarray = rows.data.astype(dtype, copy=False)
    return CenteredSparseMatrix(with_sparse_values(rows, values), mean.astype(dtype))


def _compute_ranges(summary: ColumnSummary) -> np.ndarray:
    return summary.maximum.astype(np.float64) - summary.minimum


def _find_rare_columns(summary: ColumnSummary, fraction: float) -> np.ndarray:
    distances = np.minimum(summary.mean - summary.minimum, summary.maximum - summary.mean)
    return distances < fraction * _compute_ranges(summary)


def _find_near_constant_columns(summary: ColumnSummary) -> np.ndarray:
    """Two such columns that differ in the same row correlate perfectly, under any reasonable ridge."""
    if summary.row_count < 30:
        # With so few rows, every skewed column would qualify.
        return np.zeros(len(summary.mean), bool)
    max_rows = np.clip(summary.row_count * _NEAR_CONSTANT_ROW_FRACTION, 1, 3)
    return _find_rare_columns(summary, (max_rows + 0.5) / summary.row_count)


def _compute_clip_bounds(summary: ColumnSummary) -> np.ndarray | None:
    """Return bounds one range beyond the training values of each rare column.

    A few rows cannot determine such a column's scale: a pixel that was dim in training can be a thousand
    times brighter in a new row, and would dominate all other columns.
    """
    is_rare = _find_rare_columns(summary, _RARE_COLUMN_FRACTION)
    margins = np.where(is_rare, _compute_ranges(summary), np.inf)
    return np.stack([summary.minimum - margins, summary.maximum + margins]) if is_rare.any() else None
