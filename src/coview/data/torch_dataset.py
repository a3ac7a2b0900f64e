"""A PyTorch `Dataset` of tuples, as one lazy array per view."""

from functools import partial
from threading import Lock
from typing import Any

import numpy as np

from coview.data.sources import LazyArray, RowIndexer, RowSource, to_row_indices


class _CachedItemReader:
    """Reads each item once for all of its views, so that random augmentations stay paired."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._lock = Lock()
        self._cached_row_indices = np.empty(0, dtype=np.intp)
        self._cached_views: list[np.ndarray] = []

    def read_view(self, view: int, rows: RowIndexer) -> np.ndarray:
        row_indices = to_row_indices(rows)
        if len(row_indices) == 0:
            return np.empty(0)
        with self._lock:
            if not np.array_equal(row_indices, self._cached_row_indices):
                items = [map(np.asarray, self.dataset[index]) for index in row_indices.tolist()]
                self._cached_views = [np.stack(arrays) for arrays in zip(*items, strict=True)]
                self._cached_row_indices = row_indices
            return self._cached_views[view]


def wrap_torch_dataset(dataset: Any) -> list[RowSource]:
    if not hasattr(dataset, "__len__") or len(dataset) == 0:
        raise ValueError("The Dataset must have a length and at least one item; rows are read by index.")
    first_item = dataset[0]
    if not isinstance(first_item, tuple | list) or len(first_item) < 2:
        raise ValueError("Each item of the Dataset must be a tuple with one array or tensor per view.")
    reader = _CachedItemReader(dataset)
    return [
        RowSource(LazyArray((len(dataset), *row.shape), row.dtype, partial(reader.read_view, view)))
        for view, row in enumerate(map(np.asarray, first_item))
    ]
