"""Correlated missingness: once imputed, missing values in the same rows of two views associate them."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.data.sources import LazyArray, RowIndexer, RowSource

_MIN_Z_SCORE = 2.5


def compute_missing_fractions(dataset: MultiViewDataset, samples: list[np.ndarray]) -> np.ndarray:
    """(views, rows): the fraction of missing values, among the columns that have any value in `samples`."""
    masks = [~np.isnan(np.fmax.reduce(table)) for table in samples]
    counts = [
        [(np.isnan(block) & mask).sum(axis=1) for block, mask in zip(blocks, masks, strict=True)]
        for _, blocks in dataset.iter_blocks()
    ]
    return np.hstack(counts) / np.array([[max(mask.sum(), 1)] for mask in masks])


def is_missingness_correlated(fractions: np.ndarray, min_z_score: float = _MIN_Z_SCORE) -> bool:
    """Whether the (views, rows) fractions of missing values are positively correlated between two views."""
    varying = [view for view in fractions if view.size and np.ptp(view) > 0]
    for left, right in combinations(varying, 2):
        products = (left - left.mean()) * (right - right.mean())
        # A single row is no pattern.
        if products.sum() - products.max() > min_z_score * np.sqrt(len(left)) * left.std() * right.std():
            return True
    return False


def find_mostly_missing_rows(fractions: np.ndarray) -> np.ndarray:
    """A mask of the rows that lack over half of the values of two views, unless two other views remain."""
    is_mostly_missing = fractions > 0.5
    return (is_mostly_missing.sum(axis=0) >= 2) & ((~is_mostly_missing).sum(axis=0) < 2)


def impute_hot_deck(dataset: MultiViewDataset, donors: MultiViewDataset) -> MultiViewDataset:
    """The dataset with its missing values copied from random donor rows, which leaves no trace of them."""
    sources = list(dataset.sources)
    for view, (source, donor) in enumerate(zip(dataset.sources, donors.sources, strict=True)):
        if not donor.is_sparse:
            values = LazyArray(source.shape, source.dtype, partial(_read_imputed, source, donor.read_dense()))
            sources[view] = RowSource(values, source.columns, category_labels=source.category_labels)
    return replace(dataset, sources=sources)


def _read_imputed(source: RowSource, donors: np.ndarray, rows: RowIndexer) -> np.ndarray:
    block = source.read_dense(rows).copy()
    indices = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
    # A hash of the row, so that its donors are the same on every read and differ between the views.
    hashes = np.sin(np.nansum(block, axis=1, dtype=np.float64) + indices * 12.9898) * 43758.5453 % 1
    is_imputable = ~np.isnan(block).all(axis=1, keepdims=True) & ~np.isnan(donors).all(axis=0)
    for attempt in range(1, 21):
        pending = np.flatnonzero((np.isnan(block) & is_imputable).any(axis=1))
        if len(pending) == 0:
            break
        drawn = donors[(hashes[pending] * 997 * attempt % 1 * len(donors)).astype(np.intp)]
        block[pending] = np.where(np.isnan(block[pending]), drawn, block[pending])
    return block
