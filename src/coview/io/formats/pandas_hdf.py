"""Reader for the output of pandas' `to_hdf`. pandas' reader unpickles, which lets a file execute code."""

import pickletools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from coview.data.column_names import deduplicate_names, match_names
from coview.io.formats.named_arrays import build_text_frame, to_text_column
from coview.io.lazy import LazyRows, open_hdf5_rows, take_columns
from coview.io.names import PANDAS_INDEX_NAME, is_id_name
from coview.io.table import Table

_PICKLED_TEXT_REASON = "is pickled text. Save the frame with format='table', or with to_parquet"


class _ColumnBlock(NamedTuple):
    """Columns of one pandas dtype. `values` is None if they are pickled."""

    names: list[str]
    values: Any
    dtype_name: str


def read_pandas_frame(name: str, group: Any, text_columns: Sequence[str]) -> Table:
    """Read a frame or series in the fixed or table format. Its index becomes the first text column."""
    text, blocks, column_order = (_read_table_format if "table" in group else _read_fixed_format)(name, group)
    requested = set(
        match_names(text_columns, [column for block in blocks for column in block.names]).values()
    )
    unreadable = {
        column: _PICKLED_TEXT_REASON for block in blocks if block.values is None for column in block.names
    }
    numeric_blocks, columns = [], []
    for names, values, dtype_name in blocks:
        if values is None:
            continue
        is_numeric = values.dtype.kind in "biuf" and not dtype_name.startswith(
            ("datetime", "timedelta", "category")
        )
        indices = []
        for index, column in enumerate(names):
            is_text = not is_numeric or column in requested
            if is_text or is_id_name(column):
                entries = take_columns(values, [index])[:].ravel()
                if is_text or not np.any(entries % 1 > 0):
                    text.append(_to_text(column, entries, dtype_name))
                    continue
            indices.append(index)
            columns.append(column)
        if indices:
            numeric_blocks.append(take_columns(values, indices))
    if "nan_rep" in group.attrs:
        text = [column.replace(_decode_attribute(group.attrs["nan_rep"]), None) for column in text]
    dtype = np.result_type(np.float32, *(block.dtype for block in numeric_blocks))

    def read_rows(start: int, stop: int) -> np.ndarray:
        return np.hstack(
            [np.empty((stop - start, 0)), *(block[start:stop] for block in numeric_blocks)], dtype=dtype
        )

    ranks = {column: rank for rank, column in enumerate(column_order)}
    order = sorted(range(len(columns)), key=lambda index: ranks.get(columns[index], len(ranks)))
    values = take_columns(LazyRows((len(text[0]), len(columns)), dtype, read_rows), order)
    names = deduplicate_names(columns[index] for index in order)
    categorical = [column for block in blocks if block.dtype_name == "category" for column in block.names]
    table = Table(name, values, names, build_text_frame(text), unreadable_ids=unreadable)
    return replace(table, categorical_columns=frozenset(categorical)).with_default_index_as_fallback()


def _read_fixed_format(name: str, group: Any) -> tuple[list[pl.Series], list[_ColumnBlock], list[str]]:
    """Return the index levels, the column blocks and the column order."""

    def read_block(names: list[str], dataset: Any) -> _ColumnBlock:
        values = None if dataset.dtype.kind == "O" else open_hdf5_rows(dataset)
        if values is not None and dataset.ndim == 1:
            values = values[:][:, None]
        return _ColumnBlock(names, values, _decode_attribute(dataset.attrs.get("value_type", "")))

    def read_labels(key: str) -> list[str]:
        return [
            " / ".join(map(str, parts)) for parts in zip(*_read_index_levels(name, group, key), strict=True)
        ]

    if "values" in group:
        block = read_block(_extract_attribute_strings(group.attrs["name"]) or ["0"], group["values"])
        return _read_index_levels(name, group, "index"), [block], []
    blocks = [
        read_block(read_labels(f"block{i}_items"), group[f"block{i}_values"])
        for i in range(group.attrs["nblocks"])
    ]
    return _read_index_levels(name, group, "axis1"), blocks, read_labels("axis0")


def _read_index_levels(name: str, group: Any, key: str) -> list[pl.Series]:
    def read_level(dataset: Any, level: int) -> pl.Series:
        if dataset.dtype.kind == "O":
            raise ValueError(f"{name} has a pickled index of mixed types. Convert its labels to strings.")
        names = _extract_attribute_strings(dataset.attrs["name"]) or [
            PANDAS_INDEX_NAME.replace("0", str(level))
        ]
        return _to_text(
            names[0], open_hdf5_rows(dataset)[:], _decode_attribute(dataset.attrs.get("kind", ""))
        )

    if key in group:
        return [read_level(group[key], 0)]
    return [
        read_level(group[f"{key}_level{i}"], i).gather(
            pl.Series(group[f"{key}_label{i}"][:]).replace(-1, None)
        )
        for i in range(group.attrs[f"{key}_nlevels"])
    ]


def _read_table_format(name: str, group: Any) -> tuple[list[pl.Series], list[_ColumnBlock], list[str]]:
    """Return the index, the column blocks and the column order."""
    dataset = group["table"]
    # The levels of a MultiIndex are stored as columns, and are IDs whatever their dtype.
    is_multi_index = "multi" in _decode_attribute(group.attrs["table_type"])
    level_names = _extract_attribute_strings(group.attrs["levels"]) if is_multi_index else []

    def read_block(field: str) -> _ColumnBlock:
        names = _extract_attribute_strings(dataset.attrs[f"{field}_kind"])
        (width,) = dataset.dtype[field].shape or (1,)
        if len(names) != width:
            raise ValueError(f"{name} has column names of mixed types. Convert them to strings.")
        rows = open_hdf5_rows(dataset, field)
        values = LazyRows(
            (len(rows), width), rows.dtype, lambda start, stop: rows[start:stop].reshape(-1, width)
        )
        if f"meta/{field}/meta/table" in group:
            categories = open_hdf5_rows(group[f"meta/{field}/meta/table"], "values")[:]
            return _ColumnBlock(names, np.r_[categories.astype(object), [""]][values[:]], "category")
        dtype_name = _decode_attribute(dataset.attrs.get(f"{field}_dtype", ""))
        return _ColumnBlock(names, values, "category" if names[0] in level_names else dtype_name)

    info = _extract_attribute_strings(group.attrs["info"])
    index_names = info[info.index("index_name") + 1 :] if "index_name" in info else []
    index_name = index_names[0] if index_names else PANDAS_INDEX_NAME
    index = _to_text(index_name, dataset["index"], _decode_attribute(dataset.attrs["index_kind"]))
    blocks = [read_block(field) for field in dataset.dtype.names if field != "index"]
    return [index], blocks, _extract_attribute_strings(group.attrs["non_index_axes"])[1:]


def _to_text(name: str, values: np.ndarray, dtype_name: str) -> pl.Series:
    if dtype_name.startswith("datetime64"):
        unit = dtype_name.partition("[")[2].rstrip("]").partition(",")[0] or "ns"
        values = values.view(f"datetime64[{unit}]").astype("datetime64[us]")
    return to_text_column(name, values)


def _decode_attribute(attribute: Any) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)


def _extract_attribute_strings(attribute: Any) -> list[str]:
    """Return the strings and integers in an attribute, which PyTables pickles unless it is a scalar."""
    if isinstance(attribute, bytes) and attribute.endswith(b"."):
        with suppress(ValueError):
            # genops disassembles the pickle without executing it.
            operations = pickletools.genops(attribute)
            return [
                str(value) for opcode, value, _ in operations if opcode.name in ("UNICODE", "INT", "LONG")
            ]
    return [_decode_attribute(attribute)]
