"""Duplicate columns: one quantity in two views, under any name, unit or rounding."""

from itertools import combinations
from typing import Any

import numpy as np
import scipy

from coview.checks import append_allow_hint, get_check_sample_size
from coview.data.dataset import MultiViewDataset
from coview.data.standardization import compute_column_quantiles, standardize_columns
from coview.preprocessing.confounds import resolve_column_indices
from coview.runtime.limits import get_block_row_count

_MIN_CORRELATION = 0.85
_MAX_SEARCH_OPERATIONS, _MIN_SEARCH_ROWS = 5e9, 64
# A column with fewer distinct values is a class or a rating, not a rounded measurement.
_MIN_CONTINUOUS_LEVELS = 8
_MAX_TYPO_FRACTION = 0.02


def find_shared_columns(dataset: MultiViewDataset, confounds: Any) -> tuple[list[list[int]], list[str]]:
    """Per view, the columns that another view duplicates and that are not confounds; and a note if any."""
    tables = dataset.subsample_rows(get_check_sample_size(dataset.column_counts)).read_rows()
    exempt = {
        (view, column)
        for view, schema in enumerate(dataset.schemas)
        for column in (() if confounds is None else resolve_column_indices(confounds, schema, view))
    }
    duplicates = [
        {left: i, right: j}
        for left, right in combinations(range(len(tables)), 2)
        for i, j in _find_duplicate_columns(tables[left], tables[right])
        if not exempt & {(left, i), (right, j)}
    ]
    columns = [sorted({pair[view] for pair in duplicates if view in pair}) for view in range(len(tables))]
    if not duplicates:
        return columns, []
    for view, table in enumerate(tables):
        varying_count = np.count_nonzero(np.fmax.reduce(table) > np.fmin.reduce(table))
        if len(columns[view]) >= max(0.9 * varying_count if varying_count > 20 else varying_count, 1):
            other = next(sum(pair) - view for pair in duplicates if view in pair)
            message = (
                f"The columns of {dataset.get_view_name(view)} are also in {dataset.get_view_name(other)}, "
                "so any association would be of data with itself."
            )
            raise ValueError(append_allow_hint(message, "shared-columns"))

    def format_column(view: int, column: int) -> str:
        names = dataset.sources[view].columns
        return f"{repr(names[column]) if names else f'column {column}'} of {dataset.get_view_name(view)}"

    descriptions = [" is ".join(map(format_column, pair, pair.values())) for pair in duplicates[:3]]
    if len(duplicates) > 3:
        descriptions.append(f"and {len(duplicates) - 3:,} more")
    note = f"Excluded duplicate columns: {'; '.join(descriptions)}."
    return columns, [append_allow_hint(note, "shared-columns")]


def _find_duplicate_columns(left: np.ndarray, right: np.ndarray) -> list[tuple[int, int]]:
    """Test each column of either table against its most correlated column in the other."""
    pair_count = left.shape[1] * right.shape[1]
    # A chance agreement among all these pairs of columns has a probability below 1 in 1,000.
    min_evidence = np.log(1000 * pair_count)
    stride = -(-len(left) // max(int(_MAX_SEARCH_OPERATIONS / pair_count), _MIN_SEARCH_ROWS))
    left_scores, right_scores = (_scale_for_search(table[::stride], min_evidence) for table in (left, right))
    candidates: set[tuple[int, int]] = set()
    block_size = get_block_row_count(right.shape[1])
    for start in range(0, left.shape[1], block_size):
        correlations = np.abs(left_scores[:, start : start + block_size].T @ right_scores)
        for i in np.flatnonzero(correlations.max(axis=1) > _MIN_CORRELATION):
            candidates.add((start + int(i), int(correlations[i].argmax())))
        for j in np.flatnonzero(correlations.max(axis=0) > _MIN_CORRELATION):
            candidates.add((start + int(correlations[:, j].argmax()), int(j)))
    return [
        (i, j) for i, j in sorted(candidates) if _measure_agreement(left[:, i], right[:, j]) > min_evidence
    ]


def _scale_for_search(table: np.ndarray, min_evidence: float) -> np.ndarray:
    """Columns whose inner products are correlations that neither typos nor missing values lower."""
    tail = _MAX_TYPO_FRACTION + 1 / len(table)
    low, median, high = compute_column_quantiles(table, np.clip([tail, 0.5, 1 - tail], 0, 1))
    scores = standardize_columns(np.where(low < high, table.clip(low, high), table))
    # Very sparse columns correlate by chance, and could not reach the evidence anyway.
    scores *= (table != median).sum(axis=0) * np.log(len(table)) > min_evidence
    return (scores / np.sqrt((~np.isnan(table)).sum(axis=0).clip(1))).astype(np.float32)


def _measure_agreement(x: np.ndarray, y: np.ndarray) -> float:
    """If y = a x + b up to rounding and a few typos, minus the log probability of that by chance; else 0."""
    observed = ~(np.isnan(x) | np.isnan(y))
    order = np.argsort(x[observed])
    x, y = x[observed][order].astype(float), y[observed][order].astype(float)
    half = len(x) // 2
    run, rise = x[len(x) - half :] - x[:half], y[len(x) - half :] - y[:half]
    if not np.any(run * rise):
        return 0.0
    level_counts = [np.unique(values, return_counts=True)[1] for values in (x, y)]
    is_continuous = min(map(len, level_counts)) >= _MIN_CONTINUOUS_LEVELS
    max_typo_count = int(_MAX_TYPO_FRACTION * (len(x) - level_counts[0].max())) + is_continuous
    # Theil's slope locates the typos, and least squares fits the other rows.
    residuals = y - np.median(rise[run > 0] / run[run > 0]) * x
    inliers = np.argsort(np.abs(residuals - np.median(residuals)))[: len(x) - max_typo_count]
    x_centered, y_centered = x - x[inliers].mean(), y - y[inliers].mean()
    if not (covariance := x_centered[inliers] @ y_centered[inliers]):
        return 0.0
    estimates = x_centered * covariance / np.sum(x_centered[inliers] ** 2)
    # The tolerance covers rounding to a few significant digits.
    tolerance = 0.01 * np.median(np.abs(np.unique(y) - np.median(y)))
    fine_step, coarse_step = sorted(np.diff(np.unique(v[inliers])).min() for v in (estimates, y))
    # On one grid, rounding changes nothing: values that differ there are two measurements.
    if is_continuous and coarse_step > 1.1 * fine_step:
        tolerance += 0.6 * (fine_step + coarse_step)
    typo_count = np.sum(np.abs(y_centered - estimates) > tolerance)
    if typo_count > max_typo_count:
        return 0.0
    # The number of distinguishable orders of the coarser column, which is small if that is sparse.
    bin_counts = np.unique((y - np.median(y)) // (2 * tolerance), return_counts=True)[1]
    ties = max(scipy.special.gammaln(counts + 1).sum() for counts in (*level_counts, bin_counts))
    return scipy.special.gammaln(len(x) + 1) - ties - 2 * typo_count * np.log(len(x))
