"""A pass over large in-memory views, split between threads."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.runtime.limits import BLOCK_VALUES
from coview.runtime.threads import map_row_slices

T = TypeVar("T")
BlockIterator = Iterator[tuple[slice, list[Any]]]

# The memory that all threads' accumulators may use together.
_MAX_BYTES = 2**29


def map_blocks_in_threads(
    dataset: MultiViewDataset,
    block_size: int,
    function: Callable[[BlockIterator], T],
    bytes_per_thread: int = 1,
) -> list[T]:
    """Call `function` on the blocks of each thread's rows. Sparse blocks stay sparse."""
    max_threads = 1
    if all(isinstance(source.values, np.ndarray) for source in dataset.sources):
        value_count = len(dataset) * sum(dataset.column_counts)
        max_threads = min(value_count // BLOCK_VALUES, _MAX_BYTES // bytes_per_thread)

    def process_rows(rows: slice) -> T:
        return function(dataset.iter_blocks(block_size, rows.start, rows.stop, sparse=True))

    return map_row_slices(process_rows, len(dataset), max_threads)
