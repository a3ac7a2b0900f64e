"""The one cross-validation splitter. Rows of a group always stay on one side of a split."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from coview.data.dataset import MultiViewDataset

FOLD_COUNT, MAX_FOLD_COUNT = 5, 10
#: The fold ID of rows that are used neither for training nor for validation.
EXCLUDED = -1
NO_ROWS = np.empty(0, np.intp)


@dataclass(frozen=True)
class Splits:
    """Each fold's validation rows, as sorted indices among the rows of all ranks.

    A fold trains on all other rows but the excluded ones: test rows, and the embargo between time blocks.
    """

    validation_indices: list[np.ndarray] = field(default_factory=list)
    excluded_indices: np.ndarray = field(default_factory=NO_ROWS.copy)

    def __len__(self) -> int:
        return len(self.validation_indices)

    def select_folds(self, folds: Iterable[int]) -> "Splits":
        return Splits([self.validation_indices[fold] for fold in folds], self.excluded_indices)

    def select_rows(self, indices: np.ndarray) -> "Splits":
        """The same splits for a dataset of only these rows."""
        fold_ids = self.get_fold_ids(indices)
        folds = [np.flatnonzero(fold_ids == fold) for fold in range(len(self))]
        return Splits(folds, np.flatnonzero(fold_ids == EXCLUDED))

    def get_fold_ids(self, indices: np.ndarray) -> np.ndarray:
        """The fold that validates on each row; `len(self)` for rows that only train, or `EXCLUDED`."""
        fold_ids = np.full(len(indices), len(self))
        for fold, members in enumerate([self.excluded_indices, *self.validation_indices], EXCLUDED):
            fold_ids[np.searchsorted(members, indices) < np.searchsorted(members, indices, "right")] = fold
        return fold_ids

    def get_held_out_indices(self, fold: int) -> np.ndarray:
        """The rows that a fold does not train on."""
        return np.union1d(self.validation_indices[fold], self.excluded_indices)


def make_splits(
    dataset: "MultiViewDataset",
    fold_size: float,
    target_row_count: float,
    *,
    row_order: np.ndarray | None = None,
    test_indices: np.ndarray = NO_ROWS,
    rng: np.random.Generator | None = None,
) -> Splits:
    """Split a dataset into at most `MAX_FOLD_COUNT` folds.

    Args:
        dataset: Its groups stay whole, and its embargo rows separate validation from training blocks.
        fold_size: The number of validation rows in a fold; approximate if there are groups.
        target_row_count: Folds are added until they hold this many validation rows.
        row_order: Ungrouped rows are assigned to the folds cyclically in this order, and else at random.
        test_indices: Rows to exclude from every fold.
        rng: By default the splits depend on no seed.
    """
    rng = rng or np.random.default_rng(0)
    row_count = dataset.total_row_count
    fold_count = min(
        ceil(target_row_count / fold_size - 1e-9), ceil(row_count / fold_size - 1e-9), MAX_FOLD_COUNT
    )
    group_ids = dataset.group_ids if dataset.group_count > 1 else None
    if group_ids is not None:
        available = np.delete(np.arange(row_count), test_indices)
        folds = [available[rows] for rows in _split_groups(group_ids[available], fold_size, rng)]
    elif row_order is not None:
        available = row_order[~np.isin(row_order, test_indices)]
        fold_ids = (np.arange(len(available)) + 1e-6) % (len(available) / fold_size) // 1
        folds = [available[fold_ids == fold] for fold in range(fold_count)]
    else:
        # Drawing only the validation rows keeps the memory independent of the number of rows.
        row_count -= len(test_indices)
        drawn = rng.choice(row_count, min(round(fold_count * fold_size), row_count), replace=False)
        drawn += np.searchsorted(test_indices - np.arange(len(test_indices)), drawn, "right")
        folds = np.array_split(drawn, fold_count)
    folds = [np.sort(rows) for rows in folds[:fold_count] if len(rows)]
    if group_ids is None or dataset.global_embargo_mask is None:
        return Splits(folds, test_indices)
    # Blocks are numbered in time order, so only those next to a held-out block need their embargo.
    held_out_blocks = np.unique(group_ids[np.concatenate([*folds, test_indices])])
    is_embargoed = dataset.global_embargo_mask & np.isin(group_ids, held_out_blocks[:, None] + [-1, 0, 1])
    folds = [rows[~is_embargoed[rows]] for rows in folds]
    return Splits(
        [rows for rows in folds if len(rows)], np.union1d(test_indices, np.flatnonzero(is_embargoed))
    )


def make_stream_splits(first_row: int, row_count: int, fold_count: int) -> Splits:
    """Splits for one batch of a stream: a row's fold follows from its position in the stream alone."""
    # Multiples of the golden ratio are evenly distributed but have no period for the data to match.
    positions = np.arange(first_row, first_row + row_count) * (5**0.5 - 1) / 2 % 1
    fold_ids = (positions * FOLD_COUNT).astype(int)
    return Splits([np.flatnonzero(fold_ids == fold) for fold in range(fold_count)])


def split_holdout(
    row_count: int, fraction: float, rng: np.random.Generator, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted training and held-out indices, with about `fraction` of the rows held out."""
    size = min(max(round(fraction * row_count), 1), row_count - 1)
    if groups is None:
        held_out = np.sort(rng.choice(row_count, size, replace=False))
    else:
        held_out = _split_groups(groups, size, rng)[0]
    return np.delete(np.arange(row_count), held_out), held_out


def encode_groups(labels: Any) -> np.ndarray:
    """Each row's group as an integer from 0."""
    labels = np.asarray(labels)
    return np.unique(labels.astype(str) if labels.dtype == object else labels, return_inverse=True)[1]


def compute_group_sizes(group_ids: np.ndarray) -> np.ndarray:
    sizes = np.bincount(group_ids)
    if len(sizes) < 2:
        raise ValueError("All rows are in one group, so none can be held out. Give two groups or more.")
    return sizes


def _split_groups(groups: np.ndarray, fold_size: float, rng: np.random.Generator) -> list[np.ndarray]:
    """Partition the rows into balanced folds of whole groups, those nearest to `fold_size` first."""
    group_ids = encode_groups(groups)
    sizes = compute_group_sizes(group_ids)
    fold_count = int(np.clip(round(len(groups) / fold_size), 2, len(sizes)))
    shuffled = rng.permutation(len(sizes))
    loads = [(0, fold) for fold in range(fold_count)]
    group_folds = np.empty(len(sizes), np.intp)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        load, fold = loads[0]
        group_folds[group] = fold
        heapq.heapreplace(loads, (load + int(sizes[group]), fold))
    fold_ids = group_folds[group_ids]
    # On a tie the later fold comes first, because fold 0 holds the largest group.
    order = np.lexsort((-np.arange(fold_count), np.abs(np.bincount(fold_ids) - fold_size)))
    return [np.flatnonzero(fold_ids == fold) for fold in order[:MAX_FOLD_COUNT]]
