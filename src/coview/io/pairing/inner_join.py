"""Joining the rows of tables by ID."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from coview.data.column_names import format_list
from coview.io.names import format_count, is_id_name, is_sample_header
from coview.io.pairing.id_detection import format_long_format_hint, has_duplicates
from coview.io.pairing.id_normalization import build_row_keys, normalize_join_keys
from coview.io.pairing.orientation import MIN_SHARED_NAMES, has_dominant_row_effect
from coview.io.pairing.outer_join import can_pad_rows, to_nullable_indices
from coview.io.table import Table


def find_row_indices(ids: pl.DataFrame, table: Table) -> np.ndarray:
    """The table's row index for each of `ids`, after normalization, or -1."""
    return _find_key_indices(*normalize_join_keys([build_row_keys(ids), _build_unique_keys(table)]).columns)


def join_rows_by_id(tables: Sequence[Table], min_view_count: int) -> tuple[list[np.ndarray], list[str]]:
    """Each table's row index (or -1) for the samples in at least `min_view_count` tables, and notes."""
    keys = list(map(_build_unique_keys, tables))
    normalized = normalize_join_keys(keys).columns
    # A table on disk sets the order, so that it is read sequentially.
    samples = normalized[next((view for view, table in enumerate(tables) if not table.is_in_memory), 0)]
    if min_view_count < len(tables):
        samples = pl.concat([column.alias("key") for column in (samples, *normalized)])
        samples = samples.drop_nulls().unique(maintain_order=True)
    indices = np.array([_find_key_indices(samples, column) for column in normalized])
    is_present = indices >= 0
    is_required = [not can_pad_rows(table) for table in tables]
    indices = indices[:, (is_present.sum(axis=0) >= min_view_count) & is_present[is_required].all(axis=0)]

    id_names = [name for table in tables if table.ids is not None for name in table.ids.columns]
    shared_name_count = len(set.intersection(*(set(table.columns or ()) for table in tables)))
    can_be_transposed = shared_name_count >= MIN_SHARED_NAMES and not any(map(is_sample_header, id_names))
    if not (indices >= 0).any(axis=1).all():
        examples = "; ".join(
            f"{t.name} has {format_list(k.head(2))}" for t, k in zip(tables, keys, strict=True)
        )
        message = f"The files share no ID: {examples}. Use the same IDs, or name other columns with --id."
        if not any(map(is_id_name, id_names)):
            message += " If those are comments, leave them out with --drop."
        if can_be_transposed:
            message += " If the samples are the columns, use --transpose."
        raise ValueError(message)
    notes = list(_describe_join(tables, keys, indices))
    is_transposed = any(table.samples_in_columns for table in tables)
    if can_be_transposed and not is_transposed and has_dominant_row_effect(tables[0]):
        notes.append(
            f"The files share {shared_name_count:,} column names. If those are samples, use --transpose."
        )
    return list(indices), notes


def _describe_join(tables: Sequence[Table], keys: Sequence[pl.Series], indices: np.ndarray) -> Iterator[str]:
    """Yield notes on the IDs that match only after normalization, and on the dropped rows."""
    first, *others = (
        column.gather(to_nullable_indices(rows)) for column, rows in zip(keys, indices, strict=True)
    )
    for table, other in zip(tables[1:], others, strict=True):
        differing = (first != other).arg_true()
        if len(differing):
            yield (
                f"{table.name}: paired {format_count(len(differing), 'ID')} that {tables[0].name} spells "
                f"differently, such as {other[differing[0]]!r} with {first[differing[0]]!r}."
            )
    for table, column, rows in zip(tables, keys, indices, strict=True):
        dropped = column.filter(np.isin(np.arange(len(table)), rows, invert=True))
        if dropped.null_count():
            yield f"{table.name}: dropped {format_count(dropped.null_count(), 'row')} with no ID."
        if dropped.count():
            count = format_count(dropped.count(), "row")
            examples = format_list(dropped.drop_nulls(), 3)
            yield f"{table.name}: dropped {count} with no matching ID: {examples}."


def _find_key_indices(queries: pl.Series, keys: pl.Series) -> np.ndarray:
    if not keys.has_nulls() and queries.equals(keys):
        return np.arange(len(keys))
    lookup = keys.alias("key").to_frame().with_row_index("row")
    joined = queries.alias("key").to_frame().join(lookup, on="key", how="left", maintain_order="left")
    return joined["row"].cast(pl.Int64).fill_null(-1).to_numpy()


def _build_unique_keys(table: Table) -> pl.Series:
    assert table.ids is not None
    keys = build_row_keys(table.ids)
    if has_duplicates(keys):
        duplicates = keys.filter(keys.is_duplicated()).drop_nulls().unique(maintain_order=True)
        raise ValueError(
            f"{table.name} repeats {format_list(duplicates)} in {format_list(table.ids.columns)}."
            f"{format_long_format_hint(table)} If those are subjects with several rows, name the column with "
            "--group, and the columns that identify a row with --id. Otherwise remove the duplicates."
        )
    return keys
