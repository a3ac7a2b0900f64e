"""An outcome per row: a float array with NaN where it is missing, or an object array of classes with None."""

import warnings
from collections import Counter
from typing import Any

import numpy as np

from coview.data.categorical import encode_levels, has_categorical_dtype, is_numeric, to_value_list
from coview.data.column_names import format_list
from coview.runtime.limits import MIN_GROUP_SIZE

# Integers are classes if they take at most this many values, with this many rows each on average.
_MAX_INTEGER_CLASSES = 20
MIN_ROWS_PER_LEVEL = 3
MAX_OUTCOME_CLASSES = 1000


def validate_outcome(outcome: Any) -> np.ndarray:
    """Text, booleans, categoricals and integers with few values are classes; other numbers are continuous."""
    shape = np.shape(outcome)
    if len(shape) == 2 and shape[1] == 1:
        outcome = outcome.iloc[:, 0] if hasattr(outcome, "iloc") else np.asanyarray(outcome, object)[:, 0]
    elif len(shape) != 1:
        raise ValueError(f"outcome must be one class or number per row; got shape {shape}.")
    values = to_value_list(outcome)
    is_observed = np.array([value is not None for value in values], bool)
    if is_numeric(values):
        observed = np.array([value for value in values if value is not None])
    else:
        indices, levels = encode_levels(values)
        observed = np.array(levels)[indices[is_observed]]
    if (class_count := len(np.unique(observed))) < 2:
        raise ValueError("outcome must take at least two values.")
    if observed.dtype.kind in "iuf":
        if not np.isfinite(observed).all():
            raise ValueError("outcome has an infinite value. Use NaN where it is unknown.")
        is_integer = not np.any(observed % 1)
        has_few_values = class_count <= min(_MAX_INTEGER_CLASSES, len(observed) / MIN_ROWS_PER_LEVEL)
        if not (has_categorical_dtype(outcome) or (is_integer and has_few_values)):
            return np.array(values, np.float64)
        if is_integer:
            observed = observed.astype(np.int64)
    if class_count > min(MAX_OUTCOME_CLASSES, len(observed) / 2):
        raise ValueError(
            f"outcome has {class_count:,} classes in {len(observed):,} rows, such as {observed[0].item()!r}. "
            f"It may have up to {MAX_OUTCOME_CLASSES:,}, with two rows each on average. If it is a number, "
            "remove its text."
        )
    classes = np.full(len(values), None, object)
    classes[is_observed] = observed.tolist()
    return classes


def check_outcome_group_sizes(outcome: np.ndarray | None) -> None:
    """Warn about the classes that `encode_outcome` masks; reject an outcome that singles out a few rows."""
    if outcome is None:
        return
    counts = Counter(value for value in to_value_list(outcome) if value is not None)
    if outcome.dtype == object:
        rare_classes = sorted(value for value, count in counts.items() if count < MIN_GROUP_SIZE)
        is_usable = len(counts) - len(rare_classes) >= 2
    else:
        rare_classes = []
        is_usable = counts.total() - max(counts.values(), default=0) >= MIN_GROUP_SIZE
    if not is_usable:
        raise ValueError(
            f"outcome needs two classes with {MIN_GROUP_SIZE} rows each, or {MIN_GROUP_SIZE} rows that "
            "differ from its most frequent number. With fewer, the model would reveal those rows."
        )
    if rare_classes:
        warnings.warn(
            f"These classes of outcome have fewer than {MIN_GROUP_SIZE} rows and count as unknown, since the "
            f"model would reveal those rows: {format_list(rare_classes)}.",
            stacklevel=2,
        )


def encode_outcome(outcome: np.ndarray) -> tuple[list[Any] | None, np.ndarray]:
    """The classes and their one-hot encoding, or `None` and the number as one column. NaN where missing.

    A class with fewer than MIN_GROUP_SIZE rows counts as missing: its coefficients would reveal those rows.
    """
    if outcome.dtype != object:
        return None, outcome[:, None]
    counts = Counter(value for value in outcome if value is not None)
    classes = sorted(value for value, count in counts.items() if count >= MIN_GROUP_SIZE)
    class_indices = {value: index for index, value in enumerate(classes)}
    indices = np.array([class_indices.get(value, -1) for value in outcome], np.intp)[:, None]
    return classes, np.where(indices >= 0, indices == np.arange(max(len(classes), 1)), np.nan)
