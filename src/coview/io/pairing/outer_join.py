"""Outer joins, in which the row index -1 marks a sample that a table lacks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from coview.data.blocks import is_sparse
from coview.io.table import Table


def take_rows(values: np.ndarray, indices: np.ndarray, fill_value: float = np.nan) -> np.ndarray:
    """`values[indices]`, with `fill_value` for the index -1, which NumPy would read as the last row."""
    result = values[indices]
    result[indices < 0] = fill_value
    return result


def to_nullable_indices(indices: np.ndarray) -> pl.Series:
    """Indices for `gather`, with null for -1, which Polars would read as the last row."""
    return pl.Series(indices).replace(-1, None)


def coalesce_columns(columns: Sequence[pl.Series]) -> pl.Series:
    """The first non-null value of each row."""
    return pl.select(pl.coalesce(*map(pl.lit, columns))).to_series()


def can_pad_rows(table: Table) -> bool:
    """A sparse table cannot mark a missing row, and a table on disk would have to be loaded."""
    return table.is_in_memory and not is_sparse(table.values)


def pad_missing_rows(
    tables: Sequence[Table], row_indices: Sequence[np.ndarray]
) -> tuple[list[Table], list[np.ndarray]]:
    """Replace each index -1 by that of a new NaN row, which takes the sample's ID from another table."""
    padded_tables = list(tables)
    padded_indices = list(row_indices)
    for view, table in enumerate(tables):
        is_missing = row_indices[view] < 0
        if not is_missing.any():
            continue
        donor_ids = [
            other.ids.select(pl.all().gather(to_nullable_indices(indices[is_missing])))
            for other, indices in zip(tables, row_indices, strict=True)
            if other.ids is not None
        ]
        padded_tables[view] = _append_empty_rows(table, donor_ids)
        padded_indices[view] = np.where(is_missing, len(table) + np.cumsum(is_missing) - 1, row_indices[view])
    return padded_tables, padded_indices


def _append_empty_rows(table: Table, donor_ids: Sequence[pl.DataFrame]) -> Table:
    assert table.ids is not None
    # ID columns correspond by name, or else by position.
    new_ids = {
        name: coalesce_columns(
            [ids[name] if name in ids else ids[:, min(index, ids.width - 1)] for ids in donor_ids]
        )
        for index, name in enumerate(table.ids.columns)
    }
    count = len(donor_ids[0])
    padding = np.full((count, *table.values.shape[1:]), np.nan, np.result_type(table.values, np.float32))
    return replace(
        table,
        values=np.concatenate([table.values, padding]),
        ids=pl.concat([table.ids, pl.DataFrame(new_ids)], how="vertical_relaxed"),
        text=_append_null_rows(table.text, count),
        metadata=_append_null_rows(table.metadata, count),
        fallback_ids=_append_null_rows(table.fallback_ids, count),
        padding_row_count=count,
    )


def _append_null_rows(frame: pl.DataFrame, count: int) -> pl.DataFrame:
    return pl.concat([frame, frame.clear(count)]) if frame.width else frame
