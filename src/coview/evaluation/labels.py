"""Validation of the `labels` argument."""

from typing import Any

import numpy as np

from coview.data.alignment import align_metadata
from coview.data.categorical import encode_levels, is_numeric, to_value_list


def validate_labels(labels: Any, row_count: int, index: Any = None) -> np.ma.MaskedArray:
    """One number or text per row, in the order of the views' `index`, and masked where it is missing."""
    labels = align_metadata(labels, index, "labels")
    if (shape := np.shape(labels)) != (row_count,):
        raise ValueError(f"Give one label per row: there are {row_count} rows and labels of {shape}.")
    values = to_value_list(labels)
    if is_numeric(values) and not any(isinstance(value, bool) for value in values):
        numbers = np.array([0 if value is None else value for value in values])
        return np.ma.masked_array(numbers, ~np.isfinite(np.array(values, np.float64)))
    indices, levels = encode_levels(values)
    return np.ma.masked_array(np.array([*levels, ""])[indices], indices < 0)
