"""Column statistics, from the single pass that also validates every value."""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from coview.data.blocks import should_stay_sparse, to_dense, validate_values
from coview.data.dataset import MultiViewDataset
from coview.data.parallel import BlockIterator, map_blocks_in_threads
from coview.runtime.limits import get_block_row_count


@dataclass
class ColumnSummary:
    """Mergeable statistics of each column's observed values."""

    observed_count: np.ndarray
    mean: np.ndarray
    sum_of_squares: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    #: Two random projections of each centered column, which detect duplicates; and the sums of their weights.
    sketch: np.ndarray
    sketch_weight: np.ndarray
    row_count: int
    machine_epsilon: float
    #: The number of rows that are all NaN.
    missing_row_count: int = 0

    @classmethod
    def from_block(cls, block: Any, first_row: int) -> "ColumnSummary":
        row_count, column_count = block.shape
        # The weights are a hash of the row index, so that block sizes and ranks do not affect the sketch.
        row_numbers = np.arange(first_row, first_row + row_count) + 1
        weights = np.sin(np.outer([12.9898, 78.233], row_numbers)) * 43758.5 % 1
        if should_stay_sparse(block) and np.isfinite(block.data).all():
            return cls._from_sparse_block(block, weights)
        block = to_dense(block)
        minimum, maximum = block.min(axis=0), block.max(axis=0)
        # Subtracting a value from within each column's range avoids cancellation in the sum of squares.
        if np.isnan(minimum).any():
            is_observed = ~np.isnan(block)
            minimum, maximum = np.fmin.reduce(block), np.fmax.reduce(block)
            count = is_observed.sum(axis=0)
            weight = weights @ is_observed
            missing_row_count = row_count - int(is_observed.any(axis=1).sum())
            origin = np.nan_to_num(minimum).astype(np.float64)
            shifted = np.where(is_observed, block - origin, 0)
        else:
            count = np.full(column_count, row_count)
            weight = weights.sum(axis=1)[:, None]
            missing_row_count = 0
            ranges = (maximum - minimum)[maximum > minimum]
            # A long float32 block is summed in float32, unless its squares would overflow or underflow.
            if row_count >= 512 and ranges.min(initial=1) > 1e-12 and ranges.max(initial=1) < 1e12:
                origin = block[: row_count // 16].mean(axis=0).clip(minimum, maximum)
            else:
                origin = block[0].astype(np.float64)
            shifted = block - origin
        sums = (np.vstack([np.ones(row_count), weights]).astype(shifted.dtype) @ shifted).astype(np.float64)
        offset = sums[0] / np.maximum(count, 1)
        squares = np.maximum(np.einsum("ij,ij->j", shifted, shifted) - count * offset**2, 0)
        sketch = sums[1:] - weight * offset
        epsilon = float(np.finfo(block.dtype).eps)
        mean = origin + offset
        return cls(
            count, mean, squares, minimum, maximum, sketch, weight, row_count, epsilon, missing_row_count
        )

    @classmethod
    def _from_sparse_block(cls, block: Any, weights: np.ndarray) -> "ColumnSummary":
        row_count, column_count = block.shape
        count = np.full(column_count, row_count)
        minimum = to_dense(block.min(axis=0)).ravel()
        maximum = to_dense(block.max(axis=0)).ravel()
        mean = np.bincount(block.indices, block.data, column_count) / row_count
        zero_counts = row_count - np.bincount(block.indices, minlength=column_count)
        squares = np.bincount(block.indices, (block.data - mean[block.indices]) ** 2, column_count)
        squares = squares + zero_counts * mean**2
        weight = weights.sum(axis=1)[:, None]
        sketch = (block.T @ weights.T).T - weight * mean
        epsilon = float(np.finfo(block.dtype).eps)
        return cls(count, mean, squares, minimum, maximum, sketch, weight, row_count, epsilon)

    def __add__(self, other: "ColumnSummary") -> "ColumnSummary":
        count = self.observed_count + other.observed_count
        delta = other.mean - self.mean
        fraction = other.observed_count / np.maximum(count, 1)
        recentering = delta * (other.sketch_weight * (1 - fraction) - self.sketch_weight * fraction)
        return ColumnSummary(
            count,
            self.mean + delta * fraction,
            self.sum_of_squares + other.sum_of_squares + delta**2 * (self.observed_count * fraction),
            np.fmin(self.minimum, other.minimum),
            np.fmax(self.maximum, other.maximum),
            self.sketch + other.sketch + recentering,
            self.sketch_weight + other.sketch_weight,
            self.row_count + other.row_count,
            max(self.machine_epsilon, other.machine_epsilon),
            self.missing_row_count + other.missing_row_count,
        )

    @property
    def has_missing_values(self) -> bool:
        return bool((self.observed_count < self.row_count).any())

    @property
    def variance(self) -> np.ndarray:
        """The variance over the rows that have the view, with missing values imputed by the mean."""
        return self.sum_of_squares / max(self.row_count - self.missing_row_count - 1, 1)

    @property
    def nonconstant_mask(self) -> np.ndarray:
        """Whether each column varies by more than rounding error."""
        return self.maximum - self.minimum > 2 * self.machine_epsilon * np.abs(self.mean)

    def count_duplicates(self) -> np.ndarray:
        """How often each column occurs, up to an affine transform."""
        varying = np.flatnonzero(self.nonconstant_mask)
        first, second = self.sketch[:, varying] / np.sqrt(self.sum_of_squares[varying])
        # Squares and products do not depend on a column's sign.
        keys = np.stack([first**2, second**2, first * second])
        order = np.argsort(keys[0])
        differences = np.abs(np.diff(keys[:, order])).max(axis=0, initial=0)
        group_ids = np.concatenate([[0], np.cumsum(differences > max(1e-8, 16 * self.machine_epsilon))])
        counts = np.ones(len(self.mean))
        counts[varying[order]] = np.bincount(group_ids)[group_ids]
        return counts


def summarize_columns(
    dataset: MultiViewDataset, allow_missing: bool, first_row: int = 0
) -> list[ColumnSummary]:
    """Validate every value and summarize each view, in one pass over all ranks' rows."""
    first_row += dataset.row_offset

    def summarize_block(span: slice, view: int, block: Any) -> ColumnSummary:
        with np.errstate(invalid="ignore", over="ignore"):
            summary = ColumnSummary.from_block(block, first_row + span.start)
        if summary.has_missing_values or not np.isfinite(summary.sum_of_squares).all():
            columns = dataset.sources[view].columns
            validate_values(block, view, dataset.row_indices[span], columns, allow_missing)
        return summary

    def summarize_shard(blocks: BlockIterator) -> list[ColumnSummary]:
        totals: list[ColumnSummary] = []
        for span, views in blocks:
            summaries = [summarize_block(span, view, block) for view, block in enumerate(views)]
            totals = list(map(add, totals, summaries)) if totals else summaries
        return totals

    block_size = get_block_row_count(2 * sum(dataset.column_counts))
    with dataset.processes.propagate_errors():
        local_shards = map_blocks_in_threads(dataset, block_size, summarize_shard)
    shards = [shard for shards in dataset.processes.all_gather(local_shards) for shard in shards if shard]
    return [reduce(add, summaries) for summaries in zip(*shards, strict=True)]
