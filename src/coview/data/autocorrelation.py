"""Detecting autocorrelated rows, and grouping them into blocks for cross-validation."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
import scipy

from coview.data.dataset import MultiViewDataset
from coview.data.row_order import (
    build_spline_basis,
    find_class_boundaries,
    find_monotonic_columns,
    find_sort_keys,
)
from coview.data.standardization import compute_column_quantiles, standardize_columns

#: How many columns of a sparse view the checks make dense.
MAX_DENSE_COLUMNS = 500
_MIN_BLOCKS, _MIN_BLOCK_ROWS = 5, 3
_SEGMENT_LENGTH, _MAX_SEGMENTS, _MAX_SAMPLE_VALUES = 100, 40, 8_000_000
_MAX_TESTED_COLUMNS, _SELECTED_COLUMN_COUNT = 4 * MAX_DENSE_COLUMNS, 32
_MAX_LAG = 24
# Per view. Two views must be autocorrelated, which unrelated views of independent rows almost never are.
_SIGNIFICANCE_LEVEL = 0.01
# The variance of a spurious correlation grows with the product of the two views' autocorrelations.
_NEGLIGIBLE_AUTOCORRELATION_PRODUCT = 0.05


@dataclass(frozen=True)
class BlockLayout:
    """Blocks of `length` consecutive rows, with half of `embargo_length` excluded at each end."""

    length: int
    embargo_length: int
    #: False for rows that are sorted by class and autocorrelated within the classes.
    is_time_series: bool

    def assign_groups(self, dataset: MultiViewDataset, time_indices: np.ndarray) -> MultiViewDataset:
        """The dataset with these blocks as groups, given the time index of each of this rank's rows."""
        length = dataset.total_row_count / round(dataset.total_row_count / self.length)
        offsets = time_indices % length
        margin = self.embargo_length / 2
        return replace(
            dataset,
            groups=(time_indices // length).astype(np.intp),
            embargo_mask=(offsets < margin) | (offsets >= length - margin + 0.5),
            time_indices=time_indices if self.is_time_series else None,
        )


def group_dependent_rows(dataset: MultiViewDataset, reach: int = 0) -> MultiViewDataset:
    """The dataset grouped by its sequences, or in blocks if it is one series.

    `reach` is the lag window: the largest distance between two rows whose lagged features share a value.
    """
    if dataset.groups is not None:
        return dataset
    if dataset.sequences is not None:
        grouped = replace(dataset, groups=dataset.sequences)
        if grouped.group_count > 1:
            return grouped
    layout = detect_block_layout(dataset)
    max_length = dataset.total_row_count // _MIN_BLOCKS
    if max_length >= _MIN_BLOCK_ROWS and (reach or dataset.sequences is not None):
        length = min(max(10 * reach, layout.length if layout else 50), max_length)
        embargo_length = max(reach, layout.embargo_length if layout else 0)
        layout = BlockLayout(length, min(embargo_length, length // 2, length - _MIN_BLOCK_ROWS), True)
    if layout is None:
        return dataset
    return layout.assign_groups(dataset, dataset.row_offset + np.arange(len(dataset)))


def has_autocorrelation(dataset: MultiViewDataset) -> bool:
    """Whether any view is autocorrelated in the order of its rows."""
    if dataset.total_row_count < _MIN_BLOCKS * _MIN_BLOCK_ROWS:
        return False
    tables = _sample_segments(dataset).read_rows()
    return any(_is_autocorrelated(select_autocorrelated_columns(table)) for table in tables)


def detect_block_layout(dataset: MultiViewDataset, order: np.ndarray | None = None) -> BlockLayout | None:
    """The blocks that the rows need in their stored order or in `order`; `None` if they are independent.

    Sorted rows are independent, unless two views are still autocorrelated given the sort keys or classes.
    """
    row_count = dataset.total_row_count
    if row_count < _MIN_BLOCKS * _MIN_BLOCK_ROWS:
        return None
    sample = _sample_segments(dataset, order)
    tables = sample.read_rows()
    if not (views := _select_autocorrelated_views(tables)):
        return None
    splines = [build_spline_basis(_winsorize_columns(key[:, None])[:, 0]) for key in find_sort_keys(sample)]
    if splines and not _select_autocorrelated_views(tables, np.hstack(splines)):
        return None
    boundaries = find_class_boundaries(views)
    if boundaries is not None:
        indicators = np.repeat(np.eye(len(boundaries) - 1), np.diff(boundaries), axis=0)
        if not (views := _select_autocorrelated_views(tables, indicators)):
            return None
    decay_lag = _find_decay_lag(views) or max(row_count // 400, 40)
    length = min(10 * decay_lag, row_count // _MIN_BLOCKS)
    return BlockLayout(length, min(decay_lag, length // 5), boundaries is None)


def select_autocorrelated_columns(table: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
    """A subset of the columns that includes the most autocorrelated; winsorised and standardised.

    With an orthonormal `basis` of regressors, these are the columns' residuals.
    """
    columns = standardize_columns(_winsorize_columns(table[:, :: -(-table.shape[1] // _MAX_TESTED_COLUMNS)]))
    if basis is not None:
        residuals = columns - basis @ (basis.T @ columns)
        # A monotonic column is a function of the sort key, so its residual is only the spline's error.
        is_explained = find_monotonic_columns(np.diff(columns, axis=0)) | (residuals.std(axis=0) < 1e-3)
        columns = standardize_columns(residuals * ~is_explained)
    if columns.shape[1] <= 2 * _SELECTED_COLUMN_COUNT:
        return columns
    # Selected on one half and tested on the other, since a few of many columns correlate by chance.
    middle = len(columns) // 2
    ranking = np.argsort(-np.abs(np.einsum("ij,ij->j", columns[1:middle], columns[: middle - 1])))
    strongest = columns[:, ranking[:_SELECTED_COLUMN_COUNT]]
    spaced = columns[:, np.linspace(0, columns.shape[1] - 1, _SELECTED_COLUMN_COUNT).astype(int)]
    is_confirmed = _is_autocorrelated(strongest[middle:], None if basis is None else basis[middle:])
    return np.hstack([spaced, strongest]) if is_confirmed else spaced


def _winsorize_columns(table: np.ndarray) -> np.ndarray:
    return table.clip(*compute_column_quantiles(table, [0.05, 0.95]))


def _sample_segments(dataset: MultiViewDataset, order: np.ndarray | None = None) -> MultiViewDataset:
    """Evenly spaced runs of consecutive rows, from all ranks and in memory."""
    dataset = dataset.select_columns(MAX_DENSE_COLUMNS)
    row_count = dataset.total_row_count
    affordable_count = _MAX_SAMPLE_VALUES // (_SEGMENT_LENGTH * sum(dataset.column_counts))
    segment_count = int(np.clip(affordable_count, 3, _MAX_SEGMENTS))
    if row_count <= segment_count * _SEGMENT_LENGTH:
        rows = np.arange(row_count)
    else:
        starts = np.linspace(0, row_count - _SEGMENT_LENGTH, segment_count).astype(int)
        rows = (starts[:, None] + np.arange(_SEGMENT_LENGTH)).ravel()
    return dataset.select_rows(rows if order is None else order[rows]).gather_dataset()


def _select_autocorrelated_views(
    tables: list[np.ndarray], regressors: np.ndarray | None = None
) -> list[np.ndarray]:
    """Columns of each view that is autocorrelated given the regressors; none unless two views are."""
    basis = None
    if regressors is not None:
        basis = scipy.linalg.orth(np.column_stack([regressors, np.ones(len(regressors))]))
    views = [select_autocorrelated_columns(table, basis) for table in tables]
    views = [view for view in views if _is_autocorrelated(view, basis)]
    return views if len(views) >= 2 else []


def _is_autocorrelated(view: np.ndarray, basis: np.ndarray | None = None) -> bool:
    """Test each standardised column, and all together, at every lag up to `_MAX_LAG`.

    `basis` is an orthonormal basis of what has been regressed out; by default, of the mean.
    """
    row_count, column_count = view.shape
    basis = np.full((row_count, 1), row_count**-0.5) if basis is None else basis
    variances = view.any(axis=0) * row_count / max(row_count - basis.shape[1], 1)
    lag_count = min(_MAX_LAG, row_count // 4)
    for lag in range(1, lag_count + 1):
        # The residuals of independent rows covary by minus the hat matrix.
        bias = np.einsum("ij,ij->i", basis[lag:], basis[:-lag])[:, None] * variances
        products = view[lag:] * view[:-lag] + bias
        # The self-normalised statistics below are at most sqrt(rows), which leaves a short series undetected.
        # This one has the variance of shuffled rows, and a one-sided level of 1 / rows.
        if lag == 1:
            shuffled_std = np.linalg.norm(view.T @ view) / np.sqrt(row_count)
            if products.sum() > -NormalDist().inv_cdf(1 / row_count) * shuffled_std + 1e-9:
                return True
        # Most autocorrelation shows at lag 1 and in all columns together, so those get most of the level.
        level = _SIGNIFICANCE_LEVEL / 4 / (1 if lag == 1 else lag_count)
        for terms, test_count in ((products.sum(axis=1, keepdims=True), 1), (products, column_count)):
            standard_errors = np.sqrt(np.einsum("ij,ij->j", terms, terms))
            critical_value = -NormalDist().inv_cdf(level / test_count / 2)
            if np.any(np.abs(terms.sum(axis=0)) > critical_value * standard_errors + 1e-9):
                return True
    return False


def _find_decay_lag(views: list[np.ndarray]) -> int | None:
    """The first lag at which autocorrelation no longer matters, if there is one up to `_MAX_LAG`."""
    row_count = len(views[0])
    for lag in range(1, min(_MAX_LAG, row_count // 4) + 1):
        strongest = sorted(np.abs(np.mean(view[lag:] * view[:-lag], axis=0)).max() for view in views)
        if strongest[-1] * strongest[-2] < _NEGLIGIBLE_AUTOCORRELATION_PRODUCT + 4 / row_count:
            return lag
    return None
