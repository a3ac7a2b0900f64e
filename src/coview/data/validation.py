"""Validation of views: that their rows are paired, and that their columns are those of training."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import scipy

from coview.data.alignment import to_text_index
from coview.data.blocks import Block, is_sparse
from coview.data.column_names import format_list, has_enough_columns, match_columns, strip_duplicate_suffix
from coview.data.sources import LazyArray, RowIndexer, RowSource, Schema, to_row_source


def validate_paired_views(views: Sequence[Any]) -> list[RowSource]:
    """A source per view, validated to hold the same rows."""
    sources = [validate_view(data, view) for view, data in enumerate(views)]
    for (i, first), (j, second) in combinations(enumerate(sources), 2):
        if len(first) != len(second):
            raise ValueError(
                f"View {i} has {len(first)} rows and view {j} has {len(second)}: inconsistent numbers of "
                "samples. Each row must be paired; coview.align pairs frames by their index."
            )
        if first.index is None or second.index is None or first.index.equals(second.index):
            continue
        left, right = to_text_index(first.index), to_text_index(second.index)
        if not left.equals(right) and left.isin(right).any():
            row = int((left != right).argmax())
            raise ValueError(
                f"The indexes of views {i} and {j} differ: row {row} is {left[row]} in one, {right[row]} in "
                "the other. Pair them with coview.align(X, Y), or pass arrays to pair them by position."
            )
    return sources


def validate_view(data: Any, view: int) -> RowSource:
    source = to_row_source(data, view)
    if view == 0 and len(source.values.shape) == 1:
        raise ValueError(
            "Expected 2D array, got 1D array for view 0. Reshape your data with reshape(-1, 1) if it is one "
            "column, or reshape(1, -1) if it is one row."
        )
    if source.column_count == 0:
        raise ValueError(
            f"View {view} has 0 feature(s) (shape={source.shape}) while a minimum of 1 is required."
        )
    return source


def reject_text_columns(source: RowSource, view: int) -> None:
    if source.category_labels:
        index = min(source.category_labels)
        name = source.columns[index] if source.columns else index
        raise ValueError(
            f"Column {name!r} of view {view} holds text, not numbers. Drop it, make it the index, or use "
            "preprocess='auto', which one-hot encodes categories."
        )


def align_to_schema(
    source: RowSource, view: int, schemas: Sequence[Schema], estimator_name: str
) -> RowSource:
    """The source with its columns in the order of training."""
    schema = schemas[view]
    # An array has no labels, but a pandas frame's default labels, the positions, identify its columns.
    if source.columns != schema.columns and (source.columns is not None or source.index is not None):
        expected = schema.columns or range(schema.column_count)
        order = np.array(match_columns(expected, source.columns or range(source.column_count)))
        matched_count = int(np.sum(order >= 0))
        if matched_count == len(order) == source.column_count:
            return _reorder_columns(source, schema, order, view)
        if source.allows_missing_columns and schema.columns and has_enough_columns(matched_count, len(order)):
            return _reindex_columns(source, schema.columns, order, view)
        if source.columns is not None:
            _reject_other_columns(source.columns, view, schemas, order)
    if source.column_count != schema.column_count:
        raise ValueError(
            f"{'X' if view == 0 else f'View {view}'} has {source.column_count} features, but "
            f"{estimator_name} is expecting {schema.column_count} features as input for view {view}."
        )
    shapes = (source.shape[1:], schema.shape)
    if min(map(len, shapes)) > 1 and _squeeze_shape(shapes[0]) != _squeeze_shape(shapes[1]):
        raise ValueError(f"The rows of view {view} have shape {shapes[0]}, but {shapes[1]} in training.")
    return source


def _reorder_columns(source: RowSource, schema: Schema, order: np.ndarray, view: int) -> RowSource:
    if (np.diff(order) > 0).all():
        return replace(source, columns=schema.columns)
    # Duplicates match in order of occurrence. Gene tables rely on that, but a reordered frame may swap them.
    has_duplicates = any(name != strip_duplicate_suffix(name) for name in source.columns or ())
    if has_duplicates and not source.allows_missing_columns:
        raise ValueError(
            f"The columns of view {view} differ from training: duplicate names cannot be matched in another "
            "order."
        )
    new_indices = np.argsort(order)
    labels = {int(new_indices[index]): texts for index, texts in (source.category_labels or {}).items()}
    if source.column_order is not None:
        order = source.column_order[order]
    return replace(source, columns=schema.columns, column_order=order, category_labels=labels or None)


def _reindex_columns(source: RowSource, columns: list[str], order: np.ndarray, view: int) -> RowSource:
    """The columns at the indices `order`, in which -1 gives NaN."""
    if missing_count := int(np.sum(order < 0)):
        warnings.warn(
            f"View {view} lacks {missing_count:,} of the model's {len(columns):,} columns; "
            "they take their mean.",
            stacklevel=2,
        )

    def read_rows(rows: RowIndexer) -> Block:
        block = source.read_block(rows)
        parts = [block, np.full((block.shape[0], 1), np.nan, block.dtype)]
        return (scipy.sparse.hstack(parts, "csr") if is_sparse(block) else np.hstack(parts))[:, order]

    values = LazyArray((len(source), len(columns)), source.dtype, read_rows)
    return RowSource(values, columns, source.index, allows_missing_columns=missing_count > 0)


def _reject_other_columns(
    columns: list[str], view: int, schemas: Sequence[Schema], order: np.ndarray
) -> None:
    for other_view, schema in enumerate(schemas):
        if other_view != view and schema.columns is not None and set(schema.columns) == set(columns):
            raise ValueError(f"These are the columns of view {other_view}, given as view {view}.")
    if (expected := schemas[view].columns) is None:
        return
    differences = {
        "missing": [name for name, index in zip(expected, order, strict=True) if index < 0],
        "unseen": [columns[index] for index in np.setdiff1d(range(len(columns)), order)],
    }
    details = "; ".join(f"{kind} {format_list(names)}" for kind, names in differences.items() if names)
    raise ValueError(f"The columns of view {view} differ from training: {details}.")


def _squeeze_shape(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
