"""Reading labels for paired rows from a separate file."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from coview.data.column_names import format_list
from coview.io.names import format_count
from coview.io.pairing.identifiers import find_ids
from coview.io.pairing.inner_join import find_row_indices
from coview.io.pairing.outer_join import to_nullable_indices
from coview.io.pairing.paired_tables import Paired
from coview.io.reading import read_table
from coview.io.table import Table


def read_labels(
    source: str | Path, paired: Paired, *, column: str | None = None, **read_options: Any
) -> pl.Series:
    """Read one label per pair; null where the file has none.

    Args:
        source: A file with the pairs' IDs, or without IDs and in the row order of the first table.
        paired: The pairs to label.
        column: The label column, if the file has several columns besides the IDs.
        **read_options: `encoding` and the other options of `read_table`.
    """
    ids = paired.ids
    table = read_table(source, text_columns=[] if ids is None else ids.columns, **read_options)
    if ids is not None and table.text.width + table.values.shape[1] > 1:
        if all(map(table.find_column, ids.columns)):
            table = find_ids([table], ids.columns)[0]
        else:
            table = find_ids([Table("the data", np.empty((len(ids), 0)), [], ids), table])[1]
    elif ids is None and len(table.all_column_names) > 1 and column is None:
        table = find_ids([table])[0]
    labels = _get_label_column(table, column)
    if ids is not None and table.ids is not None:
        indices = find_row_indices(ids, table)
        if (indices < 0).all():
            raise ValueError(f"{table.name} has none of the paired IDs, such as {ids[0, 0]!r}.")
        return labels.gather(to_nullable_indices(indices))
    first = paired.tables[0]
    row_count = len(first) - first.padding_row_count
    if len(table) != row_count:
        raise ValueError(
            f"{table.name} has {format_count(len(table), 'label')} for the {row_count:,} rows of "
            f"{first.name}. Give it the same ID column."
        )
    return labels.extend_constant(None, first.padding_row_count).gather(paired.row_indices[0])


def _get_label_column(table: Table, column: str | None) -> pl.Series:
    if column is not None:
        name = table.find_column(column)
        if name is None:
            names = format_list(table.all_column_names, 8)
            raise ValueError(f"{table.name} has no column {column!r}; it has {names}.")
        return table.get_column_as_text(name)
    if table.text.width + math.prod(table.values.shape[1:]) != 1:
        raise ValueError(f"{table.name} must have one column of labels; choose it with --label-column.")
    if not table.all_column_names:
        table = Table(table.name, table.values, ["label"])
    return table.get_column_as_text(table.all_column_names[0])
