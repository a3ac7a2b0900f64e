"""Splitting one table into several views by column names and ranges."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from coview.data.column_names import format_list
from coview.io.table import Table
from coview.workflows.metadata import has_unparsable_numbers


def split_table(
    table: Table, specs: Sequence[str], key_columns: Sequence[str]
) -> tuple[list[Table], list[list[str]]]:
    """One table per spec, each with the `key_columns`; and the text columns that each spec names."""
    view_columns = [_resolve_column_spec(table, spec) for spec in specs]
    use_counts = Counter(name for names in view_columns for name in names)
    if duplicates := [name for name, count in use_counts.items() if count > 1]:
        raise ValueError(f"--columns puts {format_list(duplicates)} in two views, which is leakage.")
    text_columns = {column.name for column in table.text if not has_unparsable_numbers(column, table)}
    tables = []
    for view, (spec, names) in enumerate(zip(specs, view_columns, strict=True)):
        kept = {*names, *map(table.find_column, key_columns)}
        if view == 0:
            # The data checks search the unused text columns for subjects and dates.
            kept |= text_columns - use_counts.keys()
        view_table = table.drop_columns([name for name in table.all_column_names if name not in kept])
        label = spec if len(spec) < 30 and "/" not in spec else f"view {view}"
        tables.append(replace(view_table, name=f"{table.name} ({label})", notes=() if view else table.notes))
    return tables, [[name for name in names if name in text_columns] for names in view_columns]


def _resolve_column_spec(table: Table, spec: str) -> list[str]:
    """Expand a comma-separated list of names and of ranges such as `a0:a5`."""
    names = []
    numeric = table.columns or []
    for part in [spec] if table.find_column(spec) else filter(str.strip, spec.split(",")):
        if table.find_column(part.strip()) or part.count(":") != 1:
            names.append(_require_column(table, part.strip()))
            continue
        first, last = (_require_column(table, name.strip()) for name in part.split(":"))
        if first not in numeric or last not in numeric or numeric.index(first) > numeric.index(last):
            raise ValueError(f"--columns {part}: a range runs from a numeric column to a later one.")
        names += numeric[numeric.index(first) : numeric.index(last) + 1]
    return list(dict.fromkeys(names))


def _require_column(table: Table, name: str) -> str:
    if (column := table.find_column(name)) is None:
        available = format_list(table.all_column_names, 8)
        raise ValueError(f"--columns: {table.name} has no column {name!r}; it has {available}.")
    return column
