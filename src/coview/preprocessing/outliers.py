"""Robust scaling, so that a few outliers do not determine a column's scale."""

from dataclasses import replace

import numpy as np

from coview.data.blocks import to_dense
from coview.data.dataset import MultiViewDataset
from coview.data.summary import ColumnSummary
from coview.preprocessing.scaling import Scaler
from coview.preprocessing.step import MAX_SAMPLE_VALUES, MIN_ROWS_TO_ESTIMATE, sample_view_rows

_TAIL_FRACTION = 0.025
# An outlier is this many central ranges beyond the central range: 14 standard deviations if Gaussian.
_OUTLIER_THRESHOLD = 3


def fit_robust_scaler(dataset: MultiViewDataset, summary: ColumnSummary) -> Scaler:
    """Fit the "robust" scaler of a one-view dataset, winsorizing the columns that have outliers.

    Such a column is clipped one range beyond its central 95%. Otherwise a single typing error would shrink
    it until kernels and networks ignored it. Columns with an interquartile range of zero are not clipped.
    """
    # 2,000 rows put 50 in each tail. The sample is dense, so its budget counts every column.
    sample = to_dense(sample_view_rows(dataset, 0, min(2000, MAX_SAMPLE_VALUES // dataset.column_counts[0])))
    ascending = np.sort(sample, axis=0)
    last = np.maximum(np.sum(~np.isnan(ascending), axis=0) - 1, 0)
    tail = np.ceil(_TAIL_FRACTION * last).astype(np.intp)
    ranks = np.stack([tail, last // 4, last - last // 4, last - tail])
    low, first_quartile, third_quartile, high = np.take_along_axis(ascending, ranks, axis=0).astype(float)
    central_range = high - low
    excess = np.fmax(summary.maximum - high, low - summary.minimum)
    has_outliers = (last >= MIN_ROWS_TO_ESTIMATE) & (first_quartile < third_quartile)
    has_outliers &= excess > _OUTLIER_THRESHOLD * central_range
    if not has_outliers.any():
        return Scaler.from_summary(summary, "robust")

    bounds = np.stack([low - central_range, high + central_range])[:, has_outliers]
    winsorized = np.clip(sample[:, has_outliers], *bounds)
    robust = replace(
        summary,
        mean=summary.mean.astype(float),
        sum_of_squares=summary.sum_of_squares.astype(float),
        minimum=np.where(has_outliers, low, summary.minimum),
        maximum=np.where(has_outliers, high, summary.maximum),
        sketch=summary.sketch.copy(),
    )
    sum_of_squares = np.nanvar(winsorized, axis=0) * summary.observed_count[has_outliers]
    robust.mean[has_outliers] = np.nanmean(winsorized, axis=0)
    robust.sum_of_squares[has_outliers] = sum_of_squares
    # The sketch scales with the standard deviation, so that duplicate columns are still detected.
    robust.sketch[:, has_outliers] *= np.sqrt(sum_of_squares / summary.sum_of_squares[has_outliers])
    scaler = Scaler.from_summary(robust, "robust")
    if scaler.clip_bounds is None:
        scaler.clip_bounds = np.repeat([[-np.inf], [np.inf]], len(has_outliers), axis=1)
    scaler.clip_bounds[:, has_outliers] = bounds
    return scaler
