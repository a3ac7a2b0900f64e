"""Reader for Parquet files and directories of them. The numeric columns stay on disk."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import polars as pl

from coview.data.column_names import deduplicate_names, format_list, match_names
from coview.io import cells
from coview.io.formats.named_arrays import build_text_frame
from coview.io.lazy import LazyRows, stack_rows
from coview.io.names import PANDAS_INDEX_NAME, is_id_name
from coview.io.table import Table

# Longer binary values, such as images, are not IDs and are not loaded.
_MAX_ID_BYTES = 64
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)


def read_parquet(name: str, paths: Sequence[Path], text_columns: Sequence[str]) -> Table:
    """Read the files as one table, flattening structs and fixed-length lists such as embeddings."""
    try:
        return _read_parquet_shards(name, paths, text_columns)
    except _POLARS_ERRORS as error:
        raise ValueError(f"{name} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _read_parquet_shards(name: str, paths: Sequence[Path], text_columns: Sequence[str]) -> Table:
    shards = [pl.scan_parquet(path, glob=False, hive_partitioning=False) for path in paths]
    lengths = [shard.select(pl.len()).collect().item() for shard in shards]
    for path, shard in zip(paths, shards, strict=True):
        if set(shard.collect_schema()) != set(shards[0].collect_schema()):
            raise ValueError(f"{path} and {paths[0]} have different columns.")
    frame = pl.concat(shards, how="diagonal_relaxed")
    stored_schema = frame.collect_schema()
    expressions: dict[str, pl.Expr] = {}
    unreadable, ignored = {}, []
    for column, dtype in stored_schema.items():
        for key, leaf in _flatten_column(frame, column, pl.selectors.by_name(column).as_expr(), dtype):
            if isinstance(leaf, str):
                unreadable[key] = leaf
            elif leaf is None:
                ignored.append(key)
            else:
                unique_key = f"{key} (in {column})" if key in expressions else key
                expressions[unique_key] = leaf.alias(unique_key)
    schema = frame.select(expressions.values()).collect_schema()

    footers = [_read_pandas_metadata(path) for path in paths]
    requested = set(match_names(text_columns, list(schema)).values())
    requested.update(level for level in footers[0]["index_columns"] if isinstance(level, str))
    numeric = {
        key: expression
        for key, expression in expressions.items()
        if _is_numeric_dtype(schema[key])
        and key not in requested
        and not (is_id_name(key) and _is_integer_valued(frame, expression))
    }
    others = frame.select(
        expression for key, expression in expressions.items() if key not in numeric
    ).collect()
    text = [*_build_range_index(footers, lengths), *map(_to_text, others)]
    text += [column for column in _build_partition_columns(name, paths, lengths) if column.name not in schema]

    is_float32 = all(schema[key] == pl.Float32 for key in numeric)
    # The cast gives a dtype to a column that is all null in one shard.
    parts = [
        _open_shard(name, shard.cast(stored_schema), length, list(numeric.values()), is_float32=is_float32)
        for shard, length in zip(shards, lengths, strict=True)
    ]
    categorical = {key for key in schema if isinstance(schema[key], pl.Categorical | pl.Enum)}
    # Only pandas' metadata records that a column of numbers is categorical.
    pandas_types = {column.get("name"): column.get("pandas_type") for column in footers[0]["columns"]}
    categorical.update(key for key in others.columns if pandas_types.get(key) == "categorical")
    table = Table(name, stack_rows(parts), deduplicate_names(numeric), build_text_frame(text))
    table = replace(table, unreadable_columns=unreadable, categorical_columns=frozenset(categorical))
    if ignored:
        table = table.with_note(f"excluded as durations, bytes or lists of text: {format_list(ignored, 8)}.")
    return table.with_default_index_as_fallback()


def _flatten_column(
    frame: pl.LazyFrame, name: str, column: pl.Expr, dtype: Any
) -> Iterator[tuple[str, pl.Expr | str | None]]:
    """Yield each leaf's name with its expression, the reason it is unreadable, or None if it is not data."""
    if isinstance(dtype, pl.Struct):
        fields = {field.name: field.dtype for field in dtype.fields}
        if set(fields) != {"type", "size", "indices", "values"}:
            for key, field_dtype in fields.items():
                yield from _flatten_column(frame, f"{name}.{key}", column.struct.field(key), field_dtype)
        elif frame.select((column.struct.field("type") == 0).any()).collect().item():
            yield name, "contains Spark's sparse vectors. Convert it with vector_to_array"
        else:
            yield from _flatten_column(frame, name, column.struct.field("values"), fields["values"])
    elif isinstance(dtype, pl.List | pl.Array) and _is_numeric_dtype(dtype):
        column = column.arr.to_list() if isinstance(dtype, pl.Array) else column
        lengths = frame.select(column.list.len().drop_nulls().unique()).collect(engine="streaming")
        widths = sorted(set(lengths.to_series()) - {0})
        if len(widths) > 1:
            yield name, f"holds lists of {widths[0]:,} to {widths[-1]:,} entries. Give them one length"
        elif not widths:
            yield name, None
        else:
            for index in range(widths[0]):
                entry = column.list.get(index, null_on_oob=True)
                yield from _flatten_column(frame, f"{name}_{index}", entry, dtype.inner)
    elif hasattr(dtype, "ext_storage"):
        yield from _flatten_column(frame, name, column.ext.storage(), dtype.ext_storage())
    elif dtype == pl.Binary:
        max_size = frame.head(100).select(column.bin.size().max()).collect().item()
        yield name, column if (max_size or 0) <= _MAX_ID_BYTES else None
    else:
        yield name, None if dtype.is_nested() or dtype == pl.Duration else column


def _is_numeric_dtype(dtype: Any) -> bool:
    if isinstance(dtype, pl.Struct):
        return all(_is_numeric_dtype(field.dtype) for field in dtype.fields)
    if isinstance(dtype, pl.List | pl.Array):
        return _is_numeric_dtype(dtype.inner)
    return dtype.is_numeric() or dtype == pl.Boolean


def _is_integer_valued(frame: pl.LazyFrame, column: pl.Expr) -> bool:
    return frame.select((column.cast(pl.Float64).drop_nans() % 1 == 0).all()).collect().item()


def _to_text(column: pl.Series) -> pl.Series:
    try:
        return cells.to_text(column)
    except pl.exceptions.ComputeError:
        # Binary that is not UTF-8. Sixteen bytes are formatted as a UUID, to pair with a text file's IDs.
        return column.bin.encode("hex").str.replace(r"^(.{8})(.{4})(.{4})(.{4})(.{12})$", "$1-$2-$3-$4-$5")


def _read_pandas_metadata(path: Path) -> dict[str, Any]:
    try:
        return {"index_columns": [], "columns": []} | json.loads(
            pl.read_parquet_metadata(path).get("pandas", "{}")
        )
    except (ValueError, TypeError):
        raise ValueError(f"{path} is damaged: the pandas metadata in its footer cannot be read.") from None


def _build_range_index(footers: Sequence[dict[str, Any]], lengths: Sequence[int]) -> list[pl.Series]:
    """Expand a pandas RangeIndex, which is stored in the footer only."""
    bounds = [level for footer in footers for level in footer["index_columns"][:1] if isinstance(level, dict)]
    ranges = [range(level.get("start", 0), level.get("stop", 0), level.get("step") or 1) for level in bounds]
    # A program that splits or filters a frame may copy a footer that no longer describes the rows.
    if list(map(len, ranges)) != list(lengths):
        return []
    index = pl.concat([pl.int_range(rows.start, rows.stop, rows.step, eager=True) for rows in ranges])
    name = bounds[0].get("name")
    if name is None and index.is_duplicated().any():
        return []
    return [index.cast(pl.String).alias(PANDAS_INDEX_NAME if name is None else str(name))]


def _build_partition_columns(
    directory: str, paths: Sequence[Path], lengths: Sequence[int]
) -> list[pl.Series]:
    """Build the columns that Hive partitioning stores in directory names such as site=north."""
    parents = [path.relative_to(directory).parts[:-1] for path in paths]
    partitions = [dict(unquote(part).split("=", 1) for part in parts) for parts in parents]
    shard_indices = np.repeat(np.arange(len(paths)), lengths)
    columns = [pl.Series(key, [partition.get(key) for partition in partitions]) for key in partitions[0]]
    return [column.replace(_NULL_PARTITION, None).gather(shard_indices) for column in columns]


def _open_shard(
    name: str, shard: pl.LazyFrame, length: int, columns: list[pl.Expr], *, is_float32: bool
) -> LazyRows:
    dtype = np.dtype(np.float32 if is_float32 else np.float64)

    def read_rows(start: int, stop: int) -> np.ndarray:
        if not columns:
            return np.empty((stop - start, 0), dtype)
        rows = shard.slice(int(start), int(stop - start)).select(columns)
        try:
            return rows.cast(pl.Float32 if is_float32 else pl.Float64).collect().to_numpy(order="c")
        except _POLARS_ERRORS as error:
            raise ValueError(f"{name} is damaged: {str(error).splitlines()[0]}") from None

    return LazyRows((length, len(columns)), dtype, read_rows)
