"""Heuristics on a single table: which columns may be IDs, and whether the table is in long format."""

import re
from itertools import combinations

import numpy as np
import polars as pl

from coview.data.blocks import to_dense
from coview.io import cells
from coview.io.lazy import has_sparse_rows, iter_block_slices
from coview.io.names import is_id_name, is_unnamed
from coview.io.table import Table

MAX_INSPECTED_COUNT = 1000
MAX_ID_CANDIDATES = 4
#: In a shorter table, measurements are often unique integers by chance.
MIN_ROWS_FOR_NUMERIC_ID = 20
_INDEX_NAME_PATTERN = re.compile(r"(?i)index|idx|level_\d|row[\W_]*(id|no|nr|num|number)?")


def find_id_candidates(table: Table) -> list[pl.Series]:
    """The text columns that may be IDs, best candidate first."""

    def can_be_id(column: pl.Series) -> bool:
        if is_id_name(column.name):
            return True
        if not is_mostly_unique(column):
            return False
        # Measurements are read as text if one cell is invalid.
        numbers, is_invalid = cells.parse_numbers(column.head(MAX_INSPECTED_COUNT), table.decimal_mark)
        return not (np.any(numbers % 1 > 0) and is_invalid.mean() < 0.5)

    def get_sort_key(column: pl.Series) -> tuple[bool, ...]:
        name = column.name
        return has_duplicates(column), is_generated_index(column), is_unnamed(name), not is_id_name(name)

    columns = list(filter(can_be_id, table.text))
    return sorted(columns, key=get_sort_key)[:MAX_ID_CANDIDATES] if len(columns) > 1 else columns


def is_mostly_unique(column: pl.Series) -> bool:
    return 2 * column.n_unique() > len(column)


def has_duplicates(column: pl.Series) -> bool:
    """Whether a non-null value occurs twice."""
    return column.drop_nulls().n_unique() < column.count()


def is_row_counter(column: pl.Series) -> bool:
    return any(cells.is_range_index(column, start) for start in "01")


def is_default_index(column: pl.Series) -> bool:
    """Whether the column is unnamed and counts the rows, so that it encodes only their position."""
    return is_unnamed(column.name) and is_row_counter(column)


def is_generated_index(column: pl.Series) -> bool:
    """Whether the column may be row numbers that a program added, before or after reordering the rows."""
    if not column.head(MAX_INSPECTED_COUNT).str.contains(r"^(0|[1-9]\d*)$").all():
        return False
    if is_unnamed(column.name) or _INDEX_NAME_PATTERN.fullmatch(column.name):
        return True
    return is_row_counter(column.cast(pl.Int64, strict=False).sort().cast(pl.String))


def find_unique_integer_columns(table: Table) -> dict[str, float]:
    """Map each numeric column whose first rows are almost unique integers to the width of their range."""
    if len(table.values.shape) > 2 or has_sparse_rows(table.values):
        return {}
    head = read_first_rows(table)
    indices = np.flatnonzero(((head == np.round(head)) | np.isnan(head)).all(axis=0))
    unique_counts = (np.diff(np.sort(head[:, indices], axis=0), axis=0) > 0).sum(axis=0) + 1
    return {
        get_column_name(table, index): np.nanmax(head[:, index]) - np.nanmin(head[:, index]) + 1
        for index in indices[unique_counts >= max(0.95 * len(head), 2)].tolist()
    }


def get_column_name(table: Table, index: int) -> str:
    return table.columns[index] if table.columns else f"column {index + 1}"


def read_first_rows(table: Table) -> np.ndarray:
    row_count = min(next(iter_block_slices(table.values.shape)).stop, MAX_INSPECTED_COUNT)
    return to_dense(table.values[:row_count]).astype(np.float64)


def find_long_format_keys(table: Table) -> tuple[pl.Series, pl.Series] | None:
    """Two columns whose combinations identify the rows of a single value column, if there are any."""
    if not 0 < len(table.columns or ()) <= 2:
        return None
    # A second numeric column must be one of the keys.
    numeric_keys = [table.get_column_as_text(name) for name in (table.columns or [])[:-1]]
    columns = [*(() if table.ids is None else table.ids), *numeric_keys, *table.text]
    candidates = [column for column in columns if not is_mostly_unique(column)][:MAX_ID_CANDIDATES]
    for first, second in combinations(candidates, 2):
        has_numeric_key = all(key is first or key is second for key in numeric_keys)
        is_dense_grid = first.n_unique() * second.n_unique() <= 2 * len(table)
        if has_numeric_key and is_dense_grid and pl.DataFrame([first, second]).n_unique() == len(table):
            return first, second
    return None


def format_long_format_hint(table: Table) -> str:
    """A sentence to append to a join error, or "" if the table is not in long format."""
    keys = find_long_format_keys(table)
    if keys is None:
        return ""
    first, second = (key.name for key in keys)
    return (
        f" {table.name} seems to be in long format, with one row per {first!r} and {second!r}. "
        f"Reshape it to one row per sample, as with pandas' pivot(index={first!r}, columns={second!r})."
    )
