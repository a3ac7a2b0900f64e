"""Sentinel values: numbers such as -999 that stand for a missing value."""

from dataclasses import replace
from typing import Any

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.preprocessing import Blank
from coview.runtime.limits import MIN_GROUP_SIZE

_REPEATED_DIGITS = [int(digit * length) for digit in "789" for length in range(2, 10)]
_MAGNITUDES = [*_REPEATED_DIGITS, 97, 98, 997, 998, 9997, 9998, 99.9, 99.99, 999.9, 999.99, 9999.9, 32767]
_COMMON_SENTINELS = np.array(
    [*_MAGNITUDES, *np.negative(_MAGNITUDES), -1, -7, -8, -9, -9.99, -32768, 65535], np.float32
)
# In ranges of a column's other values: the distance of a common sentinel, and of any other repeated value.
_MIN_SENTINEL_DISTANCE, _MIN_REPEATED_VALUE_DISTANCE = 0.5, 10
# A column with this few distinct values may be a scale or a design, whose levels can be unevenly spaced.
_FEW_LEVELS = 10


def detect_sentinel_values(table: np.ndarray) -> list[Blank]:
    """A step per sentinel value, which masks it in the columns whose range it lies far outside."""
    with np.errstate(over="ignore"):
        ordered = np.sort(table.astype(np.float32), axis=0)
    is_candidate = np.isin(ordered, _COMMON_SENTINELS)
    has_many_levels = _count_levels(ordered) > _FEW_LEVELS
    for extreme in (ordered[0], np.fmax.reduce(ordered)):
        is_extreme = ordered == extreme
        is_repeated = (is_extreme.sum(axis=0) >= MIN_GROUP_SIZE) & (extreme != 0)
        is_candidate |= is_extreme & is_repeated & has_many_levels
    values, columns = ordered[is_candidate], np.nonzero(is_candidate)[1]
    is_sentinel = is_candidate.copy()
    is_sentinel[is_candidate] = _is_far(values, _summarize_columns(ordered, is_candidate)[:, columns])
    if not is_sentinel.any():
        return []
    summary = _summarize_columns(ordered, is_sentinel)
    # Among heavy-tailed columns, the isolated maximum of one is 99 by chance.
    heavy_tail_count = np.sum(ordered[-1] - ordered[-2] > _MIN_SENTINEL_DISTANCE * (ordered[-2] - ordered[0]))
    steps = []
    for value, count in zip(*np.unique(ordered[is_sentinel], return_counts=True), strict=True):
        is_masked = _is_far(value, summary)
        is_present = (is_sentinel & (ordered == value)).any(axis=0) & is_masked
        # A value that occurs once must be as far away as an arbitrary one.
        is_remote = (is_present & _is_far(value, summary, _MIN_REPEATED_VALUE_DISTANCE)).any()
        if is_present.any() and count > (not is_remote) + (heavy_tail_count // 4 if value > 0 else 0):
            steps.append(
                Blank(float(str(value)), None if is_masked.all() else np.flatnonzero(is_masked).tolist())
            )
    return steps


def mask_metadata_sentinels(dataset: MultiViewDataset) -> tuple[MultiViewDataset, list[str]]:
    """The dataset with its covariates' sentinels declared and its outcome's masked; and notes."""
    notes: list[str] = []

    def find_sentinels(values: np.ndarray, title: str) -> list[Any]:
        sentinels = [step.value for step in detect_sentinel_values(values[:, None])]
        notes.extend(f"In {title}, {value:g} is read as a missing value." for value in sentinels)
        return sentinels

    if (table := dataset.covariates) is not None:
        names = [name for name in table.dtype.names or () if table[name].dtype.kind == "f"]
        sentinels = {name: find_sentinels(table[name], f"the covariate {name!r}") for name in names}
        dataset = replace(dataset, covariate_sentinels=sentinels if notes else dataset.covariate_sentinels)
    if dataset.outcome is not None and not any(isinstance(value, str) for value in dataset.outcome):
        outcome, numbers = dataset.outcome.copy(), dataset.outcome.astype(np.float32)
        outcome[np.isin(numbers, np.array(find_sentinels(numbers, "the outcome"), np.float32))] = None
        dataset = replace(dataset, outcome=outcome)
    return dataset, notes


def _count_levels(ordered: np.ndarray) -> np.ndarray:
    return (np.diff(ordered, axis=0) > 0).sum(axis=0) + 1


def _summarize_columns(ordered: np.ndarray, is_excluded: np.ndarray) -> np.ndarray:
    """(3, columns): the minimum, the maximum and the number of distinct values."""
    kept = np.where(is_excluded, np.nan, ordered)
    return np.stack([np.fmin.reduce(kept), np.fmax.reduce(kept), _count_levels(kept)])


def _is_far(values: np.ndarray, summary: np.ndarray, min_distance: float = 0) -> np.ndarray:
    """Whether each value lies far enough outside its column's range to be a sentinel."""
    low, high, level_count = summary
    # A constant column has no range, and only a clearly negative value stands out from it.
    value_range = np.where(high > low, high - low, np.where(values < 0, _FEW_LEVELS, np.nan))
    # In a non-negative column, a negative value need only fail to continue the scale.
    threshold = np.where(
        (values < 0) & (low >= 0), 4 / level_count, _MIN_SENTINEL_DISTANCE + _FEW_LEVELS / level_count
    )
    threshold = np.where(np.isin(values, _COMMON_SENTINELS), threshold, _MIN_REPEATED_VALUE_DISTANCE)
    return np.fmax(low - values, values - high) > value_range * threshold.clip(min_distance)
