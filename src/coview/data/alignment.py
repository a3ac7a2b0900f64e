"""Row identity: aligning per-row metadata, and the modalities of a MuData, by index."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from coview.data.column_names import format_list


def align_metadata(values: Any, index: Any, name: str) -> Any:
    """The argument `name` (groups, sequences, labels, outcome or covariates) in the row order of `index`.

    A pandas object, alone or in a dict, is aligned by its index and may have further rows. Anything else is
    paired by position, as is an object that shares no ID with `index`.
    """
    if isinstance(values, Mapping):
        return {key: align_metadata(column, index, name) for key, column in values.items()}
    if index is None or not hasattr(values, "iloc") or values.index.equals(index):
        return values
    expected, actual = index, values.index
    # A RangeIndex holds positions, which must not match an AnnData's default names "0", "1", ...
    if type(actual).__name__ != "RangeIndex" and not expected.isin(actual).all():
        expected, actual = to_text_index(expected), to_text_index(actual)
    is_present = expected.isin(actual)
    if expected.equals(actual) or not is_present.any():
        return values
    if not is_present.all():
        missing_ids = format_list(expected[~is_present].tolist())
        raise ValueError(f"The index of {name} lacks rows of the views: {missing_ids}.")
    if not actual.is_unique:
        duplicates = format_list(actual[actual.duplicated()].unique().tolist())
        raise ValueError(f"The index of {name} differs from that of the views and repeats {duplicates}.")
    return values.iloc[actual.get_indexer(expected)]


def to_text_index(index: Any) -> Any:
    """IDs as text, since they are often read as numbers from one file and as text from another."""
    return index.to_flat_index().map(str)


def is_mudata(data: Any) -> bool:
    return isinstance(getattr(data, "mod", None), Mapping)


def align_modality(data: Any, name: str) -> tuple[Any, np.ndarray | None]:
    """The cells of a MuData, and each one's row in a modality (-1 if missing); `None` if they coincide."""
    first, *others = (modality.obs_names for modality in data.mod.values())
    if all(map(first.equals, others)):
        return first, None
    if not all(cells.is_unique for cells in (first, *others)):
        raise ValueError(
            "The modalities of the MuData differ in obs_names, and some have duplicates, so their cells "
            "cannot be paired. Make obs_names unique."
        )
    # The container's obs_names give the order, but are stale until MuData.update() is called.
    all_cells = first.append(others)
    index = data.obs_names[data.obs_names.isin(all_cells)].append(all_cells).unique()
    cells = data.mod[name].obs_names
    return index, None if cells.equals(index) else cells.get_indexer(index)
