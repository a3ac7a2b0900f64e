"""Dimensionality reduction of a wide view that preserves its covariance with the other views."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from coview.data.blocks import (
    CenteredSparseMatrix,
    compute_squared_row_norms,
    get_observed_row_mask,
    is_sparse,
    with_sparse_values,
)
from coview.data.dataset import MultiViewDataset
from coview.data.sources import Schema
from coview.data.summary import ColumnSummary
from coview.preprocessing.scaling import MAX_FLOAT32_OFFSET, center_sparse_rows
from coview.preprocessing.step import MAX_SAMPLE_VALUES, RowReader, Step
from coview.runtime.array_api import Array, cast_array, convert_like, get_namespace
from coview.runtime.array_ops import convert_if_tensor, may_have_nan, replace_nan
from coview.runtime.limits import BLOCK_VALUES, LARGE_SAMPLE_ROWS, get_block_row_count
from coview.runtime.parameters import validate_int
from coview.runtime.progress import track_progress
from coview.runtime.threads import get_blas_thread_count, map_row_slices

_OVERSAMPLE_COUNT = 10
_CROSS_VIEW_FRACTION = 0.4
# The early passes of the subspace iteration only need to be approximate, and use about this many rows.
_WARM_START_ROWS = 4000
_EMPTY = np.empty(0, np.float32)


@dataclass
class Reduce(
    Step, record="reduce", fields="n_components mean weights inverse_weights:restoring column_stds:spreads"
):
    """Project onto the leading principal components and the directions that covary with the other views.

    Principal components alone lose a weak signal in many columns, as in chromatin accessibility. Columns
    are standardized first, unless an earlier step gave them one unit. Sparse input stays sparse.

    Args:
        n_components: The maximum number of output columns. Up to 40% are cross-view directions.
    """

    n_components: int = 100
    mean: np.ndarray = field(default_factory=_EMPTY.copy, kw_only=True, repr=False, compare=False)
    weights: np.ndarray = field(default_factory=_EMPTY.copy, kw_only=True, repr=False, compare=False)
    inverse_weights: np.ndarray = field(default_factory=_EMPTY.copy, kw_only=True, repr=False, compare=False)
    #: Empty in files of format 2.
    column_stds: np.ndarray = field(default_factory=_EMPTY.copy, kw_only=True, repr=False, compare=False)
    #: The indices and leave-one-out coordinates of the sampled rows, from `fit` until `make_reader`.
    _sample_coordinates: Any = field(default=None, kw_only=True, repr=False, compare=False)
    takes_sparse = takes_tensors = sets_scale = _runs_on_device = True

    def fit(self, dataset: MultiViewDataset, view: int) -> Self:
        indices = _sample_row_indices(dataset)
        blocks = dataset.select_rows(indices).gather_views(sparse=True)
        samples = [
            _ScaledSample(block, any(step.one_unit for step in source.steps))
            for block, source in zip(blocks, dataset.sources, strict=True)
        ]
        sample = samples.pop(view)
        column_count = dataset.column_counts[view]
        n_components = min(validate_int("n_components", self.n_components), len(indices) - 1, column_count)
        targets = np.empty((len(indices), 0), np.float32)
        count_per_view = int(_CROSS_VIEW_FRACTION * n_components) // len(samples) if samples else 0
        if count_per_view and n_components < column_count:
            targets = np.hstack([_compute_pca(other.rows, count_per_view, passes=1)[1] for other in samples])
            targets /= np.linalg.norm(targets, axis=0).clip(1e-30)
        axes, scores = _compute_pca(sample.rows, n_components - targets.shape[1], passes=2)
        cross_axes, cross_scores = _compute_cross_view_directions(sample.rows, targets, axes, scores)

        coordinates = np.hstack([scores, cross_scores])
        inverse_gram = np.linalg.pinv((coordinates.T @ coordinates).astype(np.float64), 1e-6, hermitian=True)
        inverse_weights = inverse_gram @ _multiply_transposed(sample.rows, coordinates).T
        inverse_weights /= np.where(sample.scale_factor > 0, sample.scale_factor, np.inf)
        coordinates[~sample.observed_row_mask] = np.nan
        return replace(
            self,
            mean=sample.mean,
            weights=(sample.scale_factor[:, None] * np.hstack([axes, cross_axes])).astype(np.float32),
            inverse_weights=inverse_weights.astype(np.float32),
            column_stds=sample.column_stds.astype(np.float32),
            _sample_coordinates=(indices, coordinates),
        )

    @cached_property
    def suits_float32(self) -> bool:  # type: ignore[override]
        return not _find_large_offsets(self.mean, self.column_stds).any()

    def output(self, schema: Schema) -> Schema:
        return Schema((self.weights.shape[1],))

    def make_reader(
        self, dataset: MultiViewDataset, view: int, *, training: bool = False
    ) -> RowReader | np.ndarray:
        """Precompute the coordinates of the training rows, which a fit reads many times."""
        if not training:
            return super().make_reader(dataset, view)
        indices, coordinates = self._sample_coordinates
        self._sample_coordinates = None
        source = dataset.sources[view]
        shape = (len(dataset), self.weights.shape[1])
        # More than 16 blocks of coordinates (268 MB) go to a temporary file.
        if shape[0] * shape[1] <= 16 * BLOCK_VALUES:
            values = np.empty(shape, np.float32)
        else:
            with tempfile.TemporaryFile() as file:
                values = np.memmap(file, np.float32, "w+", shape=shape)
        indices = indices - dataset.row_offset
        is_local = (indices >= 0) & (indices < len(dataset))
        values[indices[is_local]] = coordinates[is_local]
        remaining = np.delete(np.arange(len(dataset)), indices[is_local])
        batch_size = 4 * get_block_row_count(source.stored_values_per_row)
        with track_progress("Reducing", len(remaining)) as advance:
            for start in range(0, len(remaining), batch_size):
                batch = remaining[start : start + batch_size]
                values[batch] = self.apply(source.read_block(batch))
                advance(len(batch))
        return values

    def apply(self, rows: Array) -> Array:
        centered = _center_rows(rows, self.mean, self.column_stds)
        coordinates = _multiply_rows(centered, convert_if_tensor(self.weights, centered))
        if is_sparse(rows) or not may_have_nan(rows):
            return coordinates
        xp = get_namespace(rows)
        return xp.where(xp.any(~xp.isnan(rows), axis=1, keepdims=True), coordinates, np.nan)

    def invert(self, rows: Array) -> Array:
        mean = convert_like(self.mean, rows, get_namespace(rows).float64)
        return replace_nan(rows) @ convert_if_tensor(self.inverse_weights, rows) + mean


class _ScaledSample:
    """A sample of a view's rows, centered and scaled, in float32."""

    def __init__(self, block: Any, one_unit: bool) -> None:
        self.mean, sum_of_squares = _compute_column_moments(block)
        self.observed_row_mask = get_observed_row_mask(block)
        self.column_stds = np.sqrt(sum_of_squares / max(self.observed_row_mask.sum() - 1, 1))
        divisors = 1 if one_unit else np.sqrt(sum_of_squares / block.shape[0])
        self.scale_factor = (1 / np.where(sum_of_squares > 0, divisors, np.inf)).astype(np.float32)
        self.rows = _center_rows(block, self.mean, self.column_stds)
        if not is_sparse(block):
            self.rows *= self.scale_factor
        elif not one_unit:
            matrix = self.rows.matrix
            matrix = with_sparse_values(matrix, matrix.data * self.scale_factor[matrix.indices])
            self.rows = CenteredSparseMatrix(matrix, self.rows.offset * self.scale_factor)


def _sample_row_indices(dataset: MultiViewDataset) -> np.ndarray:
    local_values_per_row = sum(source.stored_values_per_row for source in dataset.sources)
    # The sample holds every view, so it gets twice the budget of a one-view sample.
    max_rows = 2 * MAX_SAMPLE_VALUES // max(dataset.processes.all_gather(local_values_per_row))
    row_count = min(dataset.total_row_count, LARGE_SAMPLE_ROWS, max(max_rows, 1000))
    return np.sort(np.random.default_rng(0).choice(dataset.total_row_count, row_count, replace=False))


def _compute_column_moments(block: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and centered sum of squares, which is 0 for a constant column."""
    if not is_sparse(block):
        summary = ColumnSummary.from_block(block, 0)
        return summary.mean, np.where(summary.nonconstant_mask, summary.sum_of_squares, 0)
    row_count, column_count = block.shape
    observed_counts = row_count - np.bincount(block.indices[np.isnan(block.data)], minlength=column_count)
    values = replace_nan(block.data)
    ones = np.ones(row_count)
    mean = ones @ with_sparse_values(block, values) / observed_counts.clip(1)
    sum_of_squares = ones @ with_sparse_values(block, values * values) - observed_counts * mean**2
    # That difference cancels for a column with a large offset. Such a column has almost no zeros.
    inexact = np.flatnonzero(sum_of_squares < observed_counts * (mean / MAX_FLOAT32_OFFSET) ** 2)
    if len(inexact):
        mean[inexact], sum_of_squares[inexact] = _compute_column_moments(block[:, inexact].toarray())
    return mean, sum_of_squares


def _find_large_offsets(mean: np.ndarray, stds: np.ndarray) -> np.ndarray:
    if not stds.size:
        return np.zeros(len(mean), bool)
    return (stds > 0) & (np.abs(mean) > MAX_FLOAT32_OFFSET * stds)


def _center_rows(rows: Array, mean: np.ndarray, stds: np.ndarray) -> Array:
    """Subtract `mean` in float64, impute zeros, and round to float32."""
    if not is_sparse(rows):
        centered = rows - convert_like(mean, rows, get_namespace(rows).float64)
        return replace_nan(cast_array(centered, np.float32))
    if may_have_nan(rows.data):
        rows = with_sparse_values(rows, replace_nan(rows.data, mean[rows.indices]))
    return center_sparse_rows(rows, mean, _find_large_offsets(mean, stds), np.float32)


def _compute_pca(rows: Any, n_components: int, passes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading principal axes and the scores of centered `rows`, by subspace iteration."""
    column_count = len(rows.offset) if isinstance(rows, CenteredSparseMatrix) else rows.shape[1]
    rank = min(n_components + _OVERSAMPLE_COUNT, len(rows), column_count)
    subsample = rows[:: max(len(rows) // _WARM_START_ROWS, 1)]
    scores = np.random.default_rng(0).standard_normal((len(subsample), rank), np.float32)
    for index, (previous_rows, next_rows) in enumerate(pairwise([subsample] * passes + [rows, rows])):
        axes = _multiply_transposed(previous_rows, _orthonormalize_columns(scores))
        # Orthonormal scores keep the iteration stable, so only the last axes need to be orthonormal too.
        if index == passes:
            axes = _orthonormalize_columns(axes)
        scores = _multiply_rows(next_rows, axes)
    eigenvalues, rotation = np.linalg.eigh((scores.T @ scores).astype(np.float64))
    rotation = rotation[:, eigenvalues > 1e-9 * eigenvalues[-1]][:, ::-1]
    rotation = rotation[:, :n_components].astype(np.float32)
    return axes @ rotation, scores @ rotation


def _compute_cross_view_directions(
    rows: Any, targets: np.ndarray, principal_axes: np.ndarray, principal_scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the directions outside `principal_axes` that covary with `targets`, and the rows' scores.

    The scores are leave-one-out: a row's contribution to a direction would leak its targets into its score.
    """
    axes = _multiply_transposed(rows, targets)
    axes -= principal_axes @ (principal_axes.T @ axes)
    residual_norms = compute_squared_row_norms(rows) - compute_squared_row_norms(principal_scores)
    scores = _multiply_rows(rows, axes) - residual_norms[:, None] * targets
    scales = np.sqrt(np.mean(principal_scores**2)) / scores.std(axis=0).clip(1e-30)
    is_rounding_error = np.linalg.norm(axes, axis=0) <= 1e-4 * np.linalg.norm(principal_scores[:, 0])
    scales[is_rounding_error] = 0
    return axes * scales, scores * scales


def _orthonormalize_columns(columns: np.ndarray) -> np.ndarray:
    columns = columns.astype(np.float64)
    eigenvalues, rotation = np.linalg.eigh(columns.T @ columns)
    kept = eigenvalues > 1e-12 * eigenvalues[-1]
    return (columns @ (rotation[:, kept] / np.sqrt(eigenvalues[kept]))).astype(np.float32)


def _multiply_rows(rows: Array, weights: Array) -> Array:
    return get_namespace(rows).concat(_map_row_chunks(rows, lambda chunk, _: chunk @ weights))


def _multiply_transposed(rows: Any, scores: np.ndarray) -> np.ndarray:
    """Return `rows.T @ scores`."""
    products = _map_row_chunks(rows, lambda chunk, span: scores[span].T @ chunk)
    return np.ascontiguousarray(np.sum(products, axis=0).T)


def _map_row_chunks(rows: Array, function: Callable[[Array, slice], Array]) -> list[Array]:
    """SciPy's sparse products are single-threaded, so a large one is split into a chunk per thread."""
    if isinstance(rows, CenteredSparseMatrix) and rows.matrix.nnz > 500_000:
        return map_row_slices(lambda span: function(rows[span], span), len(rows), get_blas_thread_count())
    return [function(rows, slice(None))]
