"""Joining the rows of tables by position, unless there is evidence that their order differs."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from coview.data.column_names import match_names
from coview.io import cells
from coview.io.names import format_count, is_id_name
from coview.io.pairing.id_detection import (
    MIN_ROWS_FOR_NUMERIC_ID,
    find_long_format_keys,
    find_unique_integer_columns,
    format_long_format_hint,
    get_column_name,
    is_row_counter,
)
from coview.io.pairing.id_normalization import MIN_OVERLAP, build_join_keys
from coview.io.table import Table


def join_rows_by_position(tables: Sequence[Table], *, skip_id_checks: bool) -> list[np.ndarray]:
    """Each table's row index for each pair. All-NaN rows keep their position."""
    for table in () if skip_id_checks else tables:
        for name, reason in table.unreadable_ids.items():
            hint = "" if is_id_name(name) else " If the files have the same row order, use --by-position."
            raise ValueError(f"{table.name}: {name!r} may hold the IDs, but {reason}.{hint}")
    if len({len(table) for table in tables}) > 1:
        raise ValueError(_format_length_error(tables))
    for other in () if skip_id_checks else tables[1:]:
        _check_not_long_format(tables[0], other)
        _check_same_row_order(tables[0], other)
    return [np.arange(len(tables[0]))] * len(tables)


def find_suspected_id_columns(table: Table) -> list[str]:
    """The numeric columns whose values, but not whose names, suggest an ID."""
    spans = find_unique_integer_columns(table) if len(table) >= MIN_ROWS_FOR_NUMERIC_ID else {}
    first_name = get_column_name(table, 0)
    return [name for name, span in spans.items() if name == first_name or span <= 1.1 * len(table)]


def _format_length_error(tables: Sequence[Table]) -> str:
    lengths = ", ".join(f"{table.name} has {format_count(len(table), 'row')}" for table in tables)
    message = f"Rows cannot be paired by position: {lengths}. Give each file an ID column (--id)."
    if len({table.values.shape[1:] for table in tables}) == 1:
        message += " If the samples are the columns, use --transpose."
    for table in tables:
        message += format_long_format_hint(table)
        if table.get_line_number is None or len(table) == min(map(len, tables)):
            continue
        rows = table.find_missing_values().empty_row_indices.tolist()
        if rows:
            lines = ",".join(str(table.get_line_number(row)) for row in rows[:20])
            message += (
                f" {table.name} has {format_count(len(rows), 'row')} with no values; if those are not "
                f"samples, use --skip-lines {table.name}={lines}{',...' if rows[20:] else ''}."
            )
    return message


def _check_not_long_format(first: Table, second: Table) -> None:
    """Reject long-format tables with different keys; equal keys may denote repeated measures."""
    first_keys, second_keys = map(find_long_format_keys, (first, second))
    if first_keys is None or second_keys is None:
        return
    if {frozenset(key) for key in first_keys} != {frozenset(key) for key in second_keys}:
        raise ValueError(
            f"Rows cannot be paired by position.{format_long_format_hint(first)} "
            "If each row is a sample, use --by-position."
        )


def _check_same_row_order(first: Table, second: Table) -> None:
    for name, other_name in match_names(first.text.columns, second.text.columns).items():
        column, other = first.get_column_as_text(name), second.get_column_as_text(other_name)
        if not column.equals(other) and column.sort().equals(other.sort()):
            raise ValueError(
                f"The column {name!r} shows that {first.name} and {second.name} are in different orders. "
                "Name the columns that identify a row with --id."
            )
    keys = [key for key in map(_find_suspected_key, (first, second)) if key is not None]
    if len(keys) < 2 or all(map(is_row_counter, keys)):
        return
    join_keys = build_join_keys(keys)
    if join_keys.overlap_fraction >= MIN_OVERLAP and not join_keys.columns[0].equals(join_keys.columns[1]):
        remedy = "Add a header row that names them 'id'"
        if first.columns and second.columns:
            remedy = f"Use --id {keys[0].name!r} --id {keys[1].name!r}"
        raise ValueError(
            f"{keys[0].name!r} in {first.name} and {keys[1].name!r} in {second.name} look like IDs in "
            f"different orders. {remedy}, or use --by-position if they are data."
        )


def _find_suspected_key(table: Table) -> pl.Series | None:
    """The table's ID, or else a first column of unique integers."""
    if table.ids is not None:
        return table.ids.to_series()
    names = find_suspected_id_columns(table)
    # Several such columns under a header are features, such as ranks.
    if get_column_name(table, 0) not in names or (table.columns and len(names) > 1):
        return None
    return cells.to_text(pl.Series(names[0], table.read_column(0)))
