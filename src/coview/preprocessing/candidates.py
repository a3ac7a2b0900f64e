"""Candidate steps for `preprocess="auto"`, from the type of a view's values."""

import math

import numpy as np

from coview.data.blocks import to_dense
from coview.data.dataset import MultiViewDataset
from coview.preprocessing.counts import CLR, Counts, TfIdf, compute_row_sums, get_stored_values
from coview.preprocessing.log import Log, find_skewed_columns
from coview.preprocessing.reduce import Reduce
from coview.preprocessing.step import Step, sample_view_rows
from coview.preprocessing.unit_length import UnitLength

# From this many columns, a row's sum or norm is treated as sequencing depth rather than as signal.
_MIN_COLUMNS_FOR_DEPTH = 50
# Counts with more columns than this are reduced, given enough rows to estimate the directions.
_COUNT_REDUCE_THRESHOLD = 1000
_MIN_ROWS_TO_REDUCE = 300
# Other views are reduced only if an exact solve would take minutes. With at most two rows per column,
# low-variance directions are lost in noise anyway, so the threshold is lower.
_REDUCE_THRESHOLD = 5000
_SMALL_SAMPLE_REDUCE_THRESHOLD = 3000
_REDUCED_COLUMN_COUNT = 150


def propose_pipelines(
    dataset: MultiViewDataset, view: int, n_components: int
) -> tuple[str, list[list[Step]]]:
    """Return the type of the view's values and candidate step sequences, the baseline first."""
    source = dataset.sources[view]
    if len(source.schema.shape) > 1:
        return "images", [[]]
    value_type, chains = _propose_from_values(sample_view_rows(dataset, view, 1000))
    column_count = source.column_count
    row_count = dataset.original_row_count or dataset.total_row_count
    threshold = _REDUCE_THRESHOLD if row_count > 2 * column_count else _SMALL_SAMPLE_REDUCE_THRESHOLD
    is_counts = value_type in ("counts", "presence") or any(dataset.processes.all_gather(source.is_sparse))
    can_reduce = column_count > _COUNT_REDUCE_THRESHOLD and dataset.total_row_count >= _MIN_ROWS_TO_REDUCE
    if min(column_count, row_count) > threshold or (is_counts and can_reduce):
        reduce = Reduce(max(_REDUCED_COLUMN_COUNT, 2 * n_components))
        chains = [[*chain, reduce] for chain in chains if all(step.takes_sparse for step in chain)]
    return value_type, chains


def _propose_from_values(rows: np.ndarray) -> tuple[str, list[list[Step]]]:
    row_count, column_count = rows.shape
    values = get_stored_values(rows)
    nonzero = values[np.abs(values) > 0]
    if nonzero.size == 0:
        return "numbers", [[]]
    sparsity = 1 - nonzero.size / (row_count * column_count)
    is_wide = column_count >= _MIN_COLUMNS_FOR_DEPTH
    column_sample = to_dense(rows[:, :: math.ceil(column_count / 1000)])
    skewed = find_skewed_columns(column_sample)
    if nonzero.min() > 0 and not np.any(nonzero % 1):
        if is_wide and sparsity > 0.8 and np.mean(nonzero == 1) > 0.9:
            return "presence", [[TfIdf()], [Counts()], [Counts(depth=False)]]
        # Ratings, years and grey levels are integers too, but they have no long tail.
        if skewed.mean() >= 0.5 or (is_wide and sparsity > 0.5 and np.median(nonzero) < nonzero.max() / 10):
            log_ratios: list[list[Step]] = [[CLR()]] if column_count > 2 else []
            normalized: list[list[Step]] = [[Counts()]] if is_wide else []
            return "counts", [*normalized, [Counts(depth=False)], *log_ratios]
    row_sums = compute_row_sums(rows)
    if nonzero.min() > 0 and column_count > 2 and np.ptp(row_sums) < 0.01 * row_sums.max():
        return "compositions", [[], [CLR()], [Log()]]
    if skewed.any():
        return "skewed intensities", [[], [Log(only_skewed=True)]]
    norms = np.linalg.norm(np.nan_to_num(column_sample), axis=1)
    std_if_independent = norms.mean() / np.sqrt(2 * column_sample.shape[1])
    if is_wide and nonzero.min() < 0 and norms.std() > 2 * std_if_independent:
        return "embeddings", [[], [UnitLength()]]
    return "numbers", [[]]
