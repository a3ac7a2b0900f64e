"""pandas, Polars and Arrow frames as numbers. Text becomes category codes, which `Categories` expands."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from coview.data.categorical import encode_categories, has_categorical_dtype, is_numeric, to_value_list
from coview.data.column_names import deduplicate_names

#: By column index: the text of each category code.
CategoryLabels = dict[int, dict[float, str]]


def to_dataframe(data: Any) -> Any:
    """A lazy frame or an Arrow table as a Polars frame; anything else unchanged."""
    if hasattr(type(data), "collect_schema"):
        return data.lazy().collect()
    if hasattr(type(data), "column_names") and hasattr(data, "rename_columns"):
        import polars as pl

        return pl.from_arrow(data.rename_columns(deduplicate_names(data.column_names)))
    return data


def convert_dataframe(frame: Any, view: int) -> tuple[np.ndarray, list[str] | None, CategoryLabels]:
    """A frame's values, its column names, and the labels of its text columns."""
    is_pandas = hasattr(frame, "iloc")
    names = deduplicate_names(frame.columns)
    labels: CategoryLabels = {}
    if all(map(_is_numeric_dtype, set(frame.dtypes))):
        values = _to_float_array(frame)
    else:
        series = [column for _, column in frame.items()] if is_pandas else frame.get_columns()
        columns = [
            converted
            for name, column in zip(names, series, strict=True)
            for converted in _convert_column(name, column, view)
        ]
        names = deduplicate_names(name for name, _, _ in columns)
        values = np.column_stack([numbers for _, numbers, _ in columns])
        labels = {index: texts for index, (_, _, texts) in enumerate(columns) if texts is not None}
    # pandas' default labels are the positions, so such a frame is equivalent to an array.
    has_default_labels = list(frame.columns) == list(range(len(names)))
    return values, None if has_default_labels else names, labels


def to_covariate_table(covariates: Any) -> np.ndarray:
    """A frame, a dict or an array as a structured array of floats and text; NaN and "" are missing."""
    covariates = to_dataframe(covariates)
    if isinstance(covariates, np.ndarray) and covariates.dtype.names:
        return covariates
    if isinstance(covariates, Mapping) or (hasattr(covariates, "iloc") and covariates.ndim == 2):
        columns = list(covariates.items())
    elif hasattr(covariates, "columns"):
        columns = [(name, covariates[name]) for name in covariates.columns]
    elif np.ndim(covariates) == 2:
        columns = list(enumerate(np.asanyarray(covariates, object).T))
    else:
        columns = [(getattr(covariates, "name", None) or 0, covariates)]
    if not columns:
        raise ValueError("covariates has no column.")
    names = deduplicate_names(name for name, _ in columns)
    arrays = [_convert_covariate(name, column) for name, column in columns]
    if len(lengths := set(map(len, arrays))) > 1:
        raise ValueError(f"The columns of covariates differ in length: {sorted(lengths)}.")
    table = np.empty(len(arrays[0]), {"names": names, "formats": [array.dtype for array in arrays]})
    for name, array in zip(names, arrays, strict=True):
        table[name] = array
    return table


def _convert_covariate(name: Any, column: Any) -> np.ndarray:
    if np.ndim(column) != 1:
        raise ValueError(f"The covariate {name!r} must hold one value per row; got shape {np.shape(column)}.")
    values = to_value_list(column)
    if is_numeric(values) and not has_categorical_dtype(column):
        return np.array(values, np.float64)
    return np.array(["" if value is None else str(value).strip() for value in values], str)


def _is_numeric_dtype(dtype: Any) -> bool:
    if hasattr(dtype, "kind"):
        return dtype.kind in "biuf"
    return dtype.is_numeric() or str(dtype) == "Boolean"


def _to_float_array(frame: Any) -> np.ndarray:
    if hasattr(frame, "iloc"):
        if all(isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in set(frame.dtypes)):
            return frame.to_numpy()
        return frame.to_numpy(dtype=np.float64, na_value=np.nan)
    return frame.to_numpy()


def _convert_column(name: str, column: Any, view: int) -> Iterator[tuple[str, np.ndarray, Any]]:
    """The name, values and category labels of a column, or of each entry of a struct or an array column."""
    dtype: Any = getattr(column, "dtype", None)
    if dtype is not None and _is_numeric_dtype(dtype):
        yield name, _to_float_array(column.to_frame())[:, 0], None
        return
    if hasattr(dtype, "inner") and len(getattr(dtype, "shape", ())) == 1 and dtype.inner.is_numeric():
        # A Polars array column, such as an embedding, converts without a Python object per value.
        for index, entry in enumerate(column.to_numpy().T):
            yield f"{name}_{index}", entry, None
        return
    values = to_value_list(column)
    present = [value for value in values if value is not None]
    if is_numeric(values):
        yield name, np.array(values, np.float64), None
    elif all(isinstance(value, str) for value in present):
        yield name, *encode_categories(values)
    elif all(isinstance(value, dict) for value in present):
        for key in present[0]:
            yield from _convert_column(f"{name}.{key}", [value and value.get(key) for value in values], view)
    elif all(isinstance(value, list | tuple | np.ndarray) for value in present):
        if len(lengths := set(map(len, present))) > 1:
            raise ValueError(
                f"Column {name!r} of view {view} holds lists of {min(lengths):,} to {max(lengths):,} "
                "entries. Give them one length."
            )
        missing = [None] * len(present[0])
        entries = zip(*(missing if value is None else value for value in values), strict=True)
        for index, entry in enumerate(entries):
            yield from _convert_column(f"{name}_{index}", entry, view)
    else:
        raise ValueError(
            f"Column {name!r} of view {view} holds {dtype or type(present[0]).__name__} values, not numbers. "
            "Drop it, make it the index, or encode it as numbers."
        )
