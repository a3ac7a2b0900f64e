"""Tables from the named arrays of .npz, MATLAB and HDF5 files: one matrix, with vectors that label it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from coview.data.blocks import is_sparse
from coview.data.categorical import to_value_list
from coview.data.column_names import deduplicate_names, format_list, match_names
from coview.io import cells
from coview.io.lazy import has_sparse_rows, to_validated_csr
from coview.io.location import SourceLocation
from coview.io.names import is_feature_header, is_id_name
from coview.io.table import Table

_COLUMN_NAMES_PATTERN = re.compile(r"(?i)col(umn)?s?[\W_]*(names?|labels?)?|var[\W_]*names")


@dataclass(frozen=True)
class UnreadableArray:
    """A placeholder for a part of a file that cannot be read. `reason` follows its name in a message."""

    reason: str
    is_data_candidate: bool = True
    shape = ()


def from_named_arrays(
    location: SourceLocation, arrays: Mapping[str, Any], text_columns: Sequence[str], separator: str = "/"
) -> Table:
    """Build a table from one array, taking IDs, column names and `text_columns` from sibling vectors.

    The keys of `arrays` are paths, in which `separator` follows each group name.
    """
    groups = {path: path.rpartition(separator)[0] for path in arrays}
    names = {path: path.rpartition(separator)[2] for path in arrays}
    matrices = [
        path
        for path, array in arrays.items()
        if _is_data_candidate(array) and not _is_id_vector(names[path], array)
    ]
    selected = location.select_part("array", list(arrays), matrices)
    values = to_matrix(location._replace(part=selected), arrays[selected])
    # The vectors in another matrix's group describe that matrix. Of equal names, the nearest wins.
    other_groups = {groups[path] for path in matrices} - {"", groups[selected]}
    paths = sorted(arrays, key=lambda path: (groups[path] == groups[selected], groups[path] == ""))
    siblings = {
        names[path]: arrays[path] for path in paths if path != selected and groups[path] not in other_groups
    }
    return _attach_vectors(Table(str(location), values), names[selected], siblings, text_columns)


def to_matrix(name: object, array: Any) -> Any:
    """Validate an array as rows of real numbers; a vector becomes one column."""
    if isinstance(array, UnreadableArray):
        raise ValueError(f"{name} {array.reason}.")
    if array.dtype.kind not in "biuf" or not array.shape:
        raise ValueError(
            f"{name} has dtype {array.dtype} and shape {array.shape}; expected rows of real numbers."
        )
    if is_sparse(array):
        return to_validated_csr(array)
    return array[:][:, None] if len(array.shape) == 1 else array


def to_text_column(name: str, array: np.ndarray) -> pl.Series:
    """Convert a vector of any dtype to text. Strings such as "NA" keep their values."""
    if array.dtype.kind not in "biufM":
        return cells.to_text(pl.Series(name, _decode_entries(array), pl.String))
    is_converted = array.dtype.kind == "f" and array.itemsize != 4
    return cells.to_text(
        pl.Series(name, array.astype(float if is_converted else array.dtype.newbyteorder("=")))
    )


def build_text_frame(columns: Iterable[pl.Series]) -> pl.DataFrame:
    """Build a frame from columns whose names may repeat."""
    columns = list(columns)
    return pl.DataFrame(dict(zip(deduplicate_names(column.name for column in columns), columns, strict=True)))


def _decode_entries(array: np.ndarray) -> list[str]:
    entries = to_value_list(array) if array.dtype.kind == "O" else array.tolist()
    return [
        entry.decode(errors="backslashreplace")
        if isinstance(entry, bytes)
        else ""
        if entry is None
        else str(entry)
        for entry in entries
    ]


def _is_vector(array: Any) -> bool:
    return not has_sparse_rows(array) and len(array.shape) > 0 and max(array.shape) == math.prod(array.shape)


def _is_data_candidate(array: Any) -> bool:
    if isinstance(array, UnreadableArray):
        return array.is_data_candidate
    return len(array.shape) > 1 and array.dtype.kind in "biuf"


def _is_id_vector(name: str, array: Any) -> bool:
    return is_id_name(_strip_cell_index(name)) and (isinstance(array, UnreadableArray) or _is_vector(array))


def _strip_cell_index(name: str) -> str:
    """Return `ids` for `ids{2}`."""
    return name.partition("{")[0]


def _to_text_vector(name: str, array: Any, length: int) -> pl.Series | None:
    """Convert a vector or a matrix of strings to text, or return None unless it has `length` entries."""
    if _is_vector(array) and max(array.shape) == length:
        return to_text_column(name, np.ravel(array[:]))
    if len(array.shape) == 2 and array.shape[0] == length and array.dtype.kind in "SUO":
        separator = "" if array.dtype in ("S1", "U1") else " / "
        return to_text_column(name, np.array([separator.join(_decode_entries(row)) for row in array[:]]))
    return None


def _attach_vectors(
    table: Table, matrix_name: str, siblings: Mapping[str, Any], text_columns: Sequence[str]
) -> Table:
    requested = set(match_names(text_columns, list(siblings)).values())
    # Vectors named after this matrix (x_ids, ids{1}) take precedence; those named after another are unused.
    other_prefixes = tuple(f"{name}_" for name, array in siblings.items() if _is_data_candidate(array))
    cell_index = matrix_name.removeprefix(_strip_cell_index(matrix_name))
    specific = [
        name
        for name in siblings
        if name.startswith(f"{matrix_name}_") or (cell_index and name.endswith(cell_index))
    ]
    generic = [name for name in siblings if name not in specific and name == _strip_cell_index(name)]
    id_names = [name for name in specific if is_id_name(_strip_cell_index(name))] or list(
        filter(is_id_name, generic)
    )
    related = specific + [name for name in generic if not name.startswith(other_prefixes)]

    header = _find_column_names(table, matrix_name, {name: siblings[name] for name in related})
    if header is not None:
        table = replace(table, columns=deduplicate_names(header))
    text: list[pl.Series] = []
    fallback_ids: list[pl.Series] = []
    unreadable_ids = {}
    for name in dict.fromkeys([*id_names, *sorted(requested), *related]):
        array = siblings[name]
        if header is not None and name == header.name:
            continue
        is_required = name in id_names or name in requested
        column = _to_text_vector(name, array, len(table)) if is_required or _is_vector(array) else None
        is_unreadable = isinstance(array, UnreadableArray)
        # A single value, such as a struct's `name` field, is a title and cannot identify rows.
        is_title = not is_unreadable and math.prod(array.shape) <= 1 and name not in requested
        if column is not None:
            (text if is_required else fallback_ids).append(column)
        elif is_required and not (is_title or name.startswith(other_prefixes) or is_feature_header(name)):
            mismatch = f"has shape {array.shape}, for {len(table):,} rows. Save one entry per row"
            unreadable_ids[name] = array.reason if is_unreadable else mismatch
        elif not is_required and is_unreadable and not array.is_data_candidate:
            table = table.with_note(f"{name!r} {array.reason}.")

    for name in unreadable_ids if not text and len(table.values.shape) == 2 else ():
        ids = _to_text_vector(name, siblings[name], table.values.shape[1])
        if ids is not None:
            labels = pl.DataFrame(
                [column for column in fallback_ids if not column.str.contains(r"^[\d.-]+$").all()]
            )
            transposed = Table(table.name, table.values, deduplicate_names(ids), labels).to_transposed()
            return transposed.with_note("read with one sample per column, as its IDs show.")
    table = replace(
        table, text=pl.DataFrame(text), fallback_ids=pl.DataFrame(fallback_ids), unreadable_ids=unreadable_ids
    )
    if fallback_ids:
        return table.with_note(f"also contains the vectors {format_list(table.fallback_ids.columns, 8)}.")
    return table


def _find_column_names(table: Table, matrix_name: str, vectors: Mapping[str, Any]) -> pl.Series | None:
    if len(table.values.shape) != 2:
        return None
    width = table.values.shape[1]
    names = [
        name for name in (f"{matrix_name}_columns", f"{matrix_name}_names", "columns") if name in vectors
    ]
    for name, array in vectors.items():
        is_header = _COLUMN_NAMES_PATTERN.fullmatch(name) or is_feature_header(name)
        if is_header and width != len(table) and _is_vector(array) and array.dtype.kind in "SUO":
            names.append(name)
    headers = (_to_text_vector(name, vectors[name], width) for name in names)
    return next((header for header in headers if header is not None), None)
