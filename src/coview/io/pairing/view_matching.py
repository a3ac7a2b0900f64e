"""Matching a table to a view of a fitted model, by column names or by shape."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from coview.data.blocks import to_dense
from coview.data.column_names import deduplicate_names, format_list, has_enough_columns, match_names
from coview.io.lazy import LazyRows
from coview.io.names import format_count
from coview.io.pairing.identifiers import convert_numeric_ids_to_text
from coview.io.pairing.orientation import MAX_ROWS_PER_NAME
from coview.io.table import Table


def recognise_view(
    model: Any, table: Table, view: int | None = None, *, default: int | None = None
) -> tuple[int, Table]:
    """Return the index of the view that a table holds, and the table with that view's columns, in order.

    Columns match by name, ignoring order, letter case and spaces; without names, by their count. A table
    whose row labels are the column names is transposed. Up to 10% of the columns may be absent: they become
    missing values, and a note counts them.

    Args:
        model: A fitted model.
        table: The result of `read_table`.
        view: The view that the table must hold.
        default: The view to choose if the table matches it and others; otherwise that is an error.
    """
    if view is not None and not 0 <= view < model.n_views_:
        raise ValueError(f"There is no view {view}: the model has views 0 to {model.n_views_ - 1}.")
    allowed = range(model.n_views_) if view is None else [view]
    compatible, table = find_compatible_views(model, table)
    views = [i for i in compatible if i in allowed] or _find_views_or_raise(model, table, allowed, compatible)
    if default is not None and default in views:
        views = [default]
    if len(views) > 1:
        raise ValueError(f"{table.name} could be view {' or '.join(map(str, views))}; say which with --view.")
    view = views[0]
    if model.view_names_[view] is not None and table.columns is not None:
        return view, _select_view_columns(table, _get_column_names(model), view)
    shape = tuple(model.view_shapes_[view])
    values = table.values
    if tuple(values.shape[1:]) != shape:

        def read_reshaped(start: int, stop: int) -> Any:
            return to_dense(table.values[start:stop]).reshape(-1, *shape)

        values = LazyRows((len(table), *shape), values.dtype, read_reshaped)
    return view, replace(table, values=values, columns=None)


def match_tables_to_views(model: Any, tables: Sequence[Table]) -> list[Table]:
    """Order the tables as the model's views, and select their columns. Ambiguous tables keep their order."""
    if len(tables) != model.n_views_:
        raise ValueError(f"The model has {model.n_views_} views; give one file for each.")
    # Selecting the model's columns would drop a numeric ID.
    tables = convert_numeric_ids_to_text(tables)
    compatible = [find_compatible_views(model, table)[0] for table in tables]
    views = [options[0] if len(options) == 1 else index for index, options in enumerate(compatible)]
    if len(set(views)) == len(views):
        tables = [tables[views.index(view)] for view in range(len(views))]
    return [recognise_view(model, table, view)[1] for view, table in enumerate(tables)]


def find_compatible_views(model: Any, table: Table) -> tuple[list[int], Table]:
    """The views that the table could hold, and the table, transposed if that makes it match."""
    view_columns = _get_column_names(model)

    def match_views(actual: Sequence[str]) -> list[int]:
        counts = {view: len(match_names(names, actual)) for view, names in view_columns.items()}
        counts = {view: n for view, n in counts.items() if has_enough_columns(n, len(view_columns[view]))}
        # With numbered columns, the names of a narrow view are a subset of those of a wide one.
        complete = [view for view in counts if counts[view] == len(view_columns[view])]
        exhaustive = [view for view in counts if counts[view] == len(table.columns or ())]
        max_complete_count = max((counts[view] for view in complete), default=0)
        closest = [view for view in counts if view in complete or counts[view] > max_complete_count]
        return [view for view in complete if view in exhaustive] or exhaustive or closest

    if table.columns is not None:
        if views := match_views(table.all_column_names):
            return views, table
        if len(table) <= MAX_ROWS_PER_NAME * max(map(len, view_columns.values()), default=0):
            for name in dict.fromkeys([*table.find_row_name_columns(), *table.columns[:1]]):
                if views := match_views(deduplicate_names(table.get_column_as_text(name))):
                    return views, table.to_transposed(name).with_note("read with one sample per column.")
    elif table.values.shape[1:] == (1,) and not table.text.width:
        widths = list(map(math.prod, model.view_shapes_))
        if 1 not in widths and len(table) in widths:
            table = table.to_transposed().with_note("read the vector as one sample.")
    views = [
        view
        for view, shape in enumerate(model.view_shapes_)
        if (view not in view_columns or table.columns is None) and _can_reshape(table.values.shape[1:], shape)
    ]
    return views, table


def _get_column_names(model: Any) -> dict[int, list[str]]:
    """The column names of each view that has any, with duplicates numbered as in a table."""
    return {
        view: deduplicate_names(names) for view, names in enumerate(model.view_names_) if names is not None
    }


def _can_reshape(actual: Sequence[int], expected: Sequence[int]) -> bool:
    is_flattened = 1 in (len(actual), len(expected)) and math.prod(actual) == math.prod(expected)
    return is_flattened or tuple(actual) == tuple(expected)


def _select_view_columns(table: Table, view_columns: dict[int, list[str]], view: int) -> Table:
    names = view_columns[view]
    matches = match_names(names, table.all_column_names)
    selected = table.select_columns(names)
    if missing := [name for name in names if name not in matches]:
        selected = selected.with_note(
            f"lacks {len(missing):,} of the model's {len(names):,} columns, "
            f"which count as missing values: {format_list(missing)}."
        )
    used = {*matches.values(), *match_names(chain(*view_columns.values()), table.all_column_names).values()}
    if unused := [name for name in table.columns or () if name not in used]:
        selected = selected.with_note(f"the model does not use {format_list(unused)}.")
    return selected


def _find_views_or_raise(
    model: Any, table: Table, allowed: Sequence[int], compatible: list[int]
) -> list[int]:
    """Find allowed views that match less well than others do, or explain why none matches."""
    view_columns = {} if table.columns is None else _get_column_names(model)
    matches = {v: match_names(view_columns[v], table.all_column_names) for v in allowed if v in view_columns}
    views = [view for view in matches if has_enough_columns(len(matches[view]), len(view_columns[view]))]
    if views:
        return views
    if compatible:
        raise ValueError(f"{table.name} has the columns of view {compatible[0]}, not of view {allowed[0]}.")
    if matches:
        closest = max(matches, key=lambda view: len(matches[view]) / len(view_columns[view]))
        missing = [name for name in view_columns[closest] if name not in matches[closest]]
        count = format_count(len(missing), "column")
        raise ValueError(f"{table.name} lacks {count} of view {closest}: {format_list(missing)}.")
    table.validate_features()
    expected = ", ".join(f"view {view} has {_format_shape(model.view_shapes_[view])}" for view in allowed)
    raise ValueError(
        f"{table.name} has {_format_shape(table.values.shape[1:])} numbers per row, but {expected}."
    )


def _format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))
