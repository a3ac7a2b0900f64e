"""Innovations: the residuals of a series given its trend, its seasons and its own past.

Unrelated series correlate through all three. Their innovations do not, and can be permuted.
"""

from dataclasses import replace
from itertools import permutations

import numpy as np
import scipy

from coview.data.autocorrelation import MAX_DENSE_COLUMNS, select_autocorrelated_columns
from coview.data.dataset import MultiViewDataset

_MAX_TIME_REGRESSORS, _MIN_ROWS_PER_REGRESSOR = 24, 8
_FFT_PADDING_FACTOR = 16
_MAX_COMPARED_COMPONENTS, _LAG_SIGNIFICANCE_LEVEL = 16, 0.1


def build_time_regressors(dataset: MultiViewDataset) -> np.ndarray:
    """(rows, regressors): a polynomial trend, and sinusoids of each season that two views have."""
    assert dataset.time_indices is not None
    times = dataset.time_indices - dataset.time_indices.min()
    regressors = np.polynomial.legendre.legvander(2 * times / times.max() - 1, 3 if len(times) < 400 else 5)
    views = _select_columns(dataset)
    fft_size = scipy.fft.next_fast_len(_FFT_PADDING_FACTOR * (int(times.max()) + 1))
    while regressors.shape[1] < min(_MAX_TIME_REGRESSORS, len(times) // _MIN_ROWS_PER_REGRESSOR):
        powers = np.array([_compute_relative_power(view, regressors, times, fft_size) for view in views])
        is_shared = (powers >= 1).sum(axis=0) >= 2
        if not is_shared.any():
            break
        phases = 2 * np.pi * (powers.sum(axis=0) * is_shared).argmax() / fft_size * times
        regressors = np.column_stack([regressors, np.cos(phases), np.sin(phases)])
    return regressors


def compute_innovations(
    scores: np.ndarray, regressors: np.ndarray, test_rows: np.ndarray | None = None
) -> np.ndarray:
    """Each column of time-ordered scores, minus what the regressors and its earlier values predict.

    With `test_rows`, only those rows. A model makes the scores of its training rows agree, and so their
    trends, which would leak into the test rows of every view. The trend is therefore rescaled on those rows.
    """
    lag_count = int(np.clip(len(scores) // 30, 2, 12))
    centered = np.nan_to_num(scores - np.nanmean(scores, axis=0)).astype(np.float64)
    trend = regressors @ np.linalg.lstsq(regressors, centered)[0]
    # The autoregression is fitted to the detrended scores, and filters the trend as well.
    series = np.stack([centered - trend, trend])
    filtered = np.zeros_like(series)
    for column in range(centered.shape[1]):
        past = np.lib.stride_tricks.sliding_window_view(series[:, :-1, column], lag_count, axis=1)
        present = series[:, lag_count:, column]
        filtered[:, lag_count:, column] = present - past @ np.linalg.lstsq(past[0], present[0])[0]
    if test_rows is None:
        return filtered[0]
    innovations, trend = filtered[:, test_rows] - filtered[:, test_rows].mean(axis=1, keepdims=True)
    return innovations - trend * np.sum(innovations * trend, axis=0) / (np.sum(trend**2, axis=0) + 1e-300)


def find_max_significant_lag(dataset: MultiViewDataset, max_lag: int) -> int:
    """The largest lag up to `max_lag` at which two views' innovations correlate significantly, or 0."""
    row_count = len(dataset)
    regressors = build_time_regressors(replace(dataset, time_indices=np.arange(row_count)))
    # Principal components, so that the products of correlated columns do not count as independent.
    bases = []
    for view in _select_columns(dataset):
        basis, singular_values, _ = np.linalg.svd(compute_innovations(view, regressors), full_matrices=False)
        bases.append(basis[:, singular_values > 1e-3 * singular_values[0]][:, :_MAX_COMPARED_COMPONENTS])
    level = _LAG_SIGNIFICANCE_LEVEL / (4 * max_lag * len(bases) ** 2)
    for lag in range(min(max_lag, row_count // _MIN_ROWS_PER_REGRESSOR), 0, -1):
        for later, earlier in permutations(bases, 2):
            chi_squares = row_count * (later[lag:].T @ earlier[:-lag]) ** 2
            if chi_squares.size and (
                scipy.special.chdtrc(chi_squares.size, chi_squares.sum()) < level
                or scipy.special.chdtrc(1, chi_squares.max()) < level / chi_squares.size
            ):
                return lag
    return 0


def _select_columns(dataset: MultiViewDataset) -> list[np.ndarray]:
    return list(map(select_autocorrelated_columns, dataset.select_columns(MAX_DENSE_COLUMNS).read_rows()))


def _compute_relative_power(
    view: np.ndarray, regressors: np.ndarray, times: np.ndarray, fft_size: int
) -> np.ndarray:
    """The periodogram of the view's residuals, scaled so that noise rarely exceeds 1."""
    residuals = view - regressors @ np.linalg.lstsq(regressors, view)[0]
    # Prewhitened, since autocorrelation would make every low frequency look like a season.
    autocorrelations = np.sum(residuals[1:] * residuals[:-1], axis=0) / (np.sum(residuals**2, axis=0) + 1e-12)
    whitened = np.zeros((times.max() + 1, view.shape[1]), np.float32)
    whitened[times[1:]] = residuals[1:] - autocorrelations * residuals[:-1]
    powers = np.abs(scipy.fft.rfft(whitened, fft_size, axis=0)) ** 2
    powers /= np.median(powers[::_FFT_PADDING_FACTOR], axis=0) / np.log(2) + 1e-12
    # The power of noise is exponential. A season is strong in one column, or weak in many.
    threshold = np.log(len(times)) / 2 + 3
    strongest = powers.max(axis=1) / (threshold + np.log(view.shape[1]))
    pooled = powers.mean(axis=1)
    median, upper = np.quantile(pooled[::_FFT_PADDING_FACTOR], [0.5, 0.84])
    return np.maximum(strongest, (pooled - median) / ((upper - median + 1e-12) * threshold))
