"""Pairing the rows of several views: the entry points, and their result `Paired`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from coview.data.alignment import align_metadata, to_text_index
from coview.data.column_names import format_list
from coview.data.dataset import MultiViewDataset
from coview.data.sources import RowSource, with_column_names
from coview.io.lazy import reorder_on_disk
from coview.io.names import format_count
from coview.io.pairing.identifiers import find_ids, require_columns
from coview.io.pairing.inner_join import join_rows_by_id
from coview.io.pairing.orientation import orient_tables
from coview.io.pairing.outer_join import coalesce_columns, pad_missing_rows, to_nullable_indices
from coview.io.pairing.positional_join import find_suspected_id_columns, join_rows_by_position
from coview.io.reading import list_view_sources, read_table
from coview.io.table import Table

#: The columns of `Table.metadata` that hold the sequences and the outcome; the others are covariates.
SEQUENCE_COLUMN, OUTCOME_COLUMN = "(sequence)", "(outcome)"


@dataclass(frozen=True)
class Paired:
    """Tables whose rows have been paired.

    Attributes:
        tables: The tables, each with all its rows.
        row_indices: Per table, the row index of each pair.
        notes: How the files were read and paired, and which rows were dropped and why.
        group_labels: The group of each pair as the files spell it, if a group column was named.
    """

    tables: tuple[Table, ...]
    row_indices: tuple[np.ndarray, ...]
    notes: tuple[str, ...] = ()
    group_labels: pl.Series | None = None

    def __len__(self) -> int:
        return len(self.row_indices[0])

    @property
    def ids(self) -> pl.DataFrame | None:
        """The ID columns of the pairs, or None if no table has IDs."""
        for table, indices in zip(self.tables, self.row_indices, strict=True):
            if table.ids is not None:
                return table.ids[indices]
        return None

    @property
    def groups(self) -> np.ndarray | None:
        """The group number of each pair, if a group column was named."""
        return None if self.group_labels is None else self.group_labels.rank("dense").to_numpy()

    def views(self) -> list[RowSource]:
        """One view per table, ready for `fit`. Rows that are on disk stay there."""
        return list(map(view_of, self.tables, self.row_indices))

    def pairs(self) -> MultiViewDataset:
        """The views with their groups, IDs, text and names, as one argument for `fit` or `select_model`."""
        ids = self.ids
        dataset = MultiViewDataset(
            self.views(),
            groups=self.groups,
            annotations=pl.DataFrame(({} if ids is None else ids.to_dict()) | self._gather_columns("text")),
            view_names=[Path(table.name).name for table in self.tables],
        )
        outcome = self._gather_columns("metadata").get(OUTCOME_COLUMN)
        return dataset.with_metadata(outcome=outcome, **self.get_metadata())

    def get_metadata(self) -> dict[str, Any]:
        """The `sequences` and `covariates` of the pairs, as keyword arguments for a model's methods."""
        columns = self._gather_columns("metadata")
        columns.pop(OUTCOME_COLUMN, None)
        sequences = columns.pop(SEQUENCE_COLUMN, None)
        return {
            "sequences": None if sequences is None else sequences.rank("dense").fill_null(0).to_numpy(),
            "covariates": columns or None,
        }

    def take_rows(self, indices: slice | np.ndarray) -> "Paired":
        return replace(
            self,
            row_indices=tuple(rows[indices] for rows in self.row_indices),
            group_labels=None if self.group_labels is None else self.group_labels[indices],
        )

    def select_complete_rows(self) -> "Paired":
        """The pairs that every file has."""
        is_present = [
            indices < len(table) - table.padding_row_count
            for table, indices in zip(self.tables, self.row_indices, strict=True)
        ]
        return self.take_rows(np.flatnonzero(np.all(is_present, axis=0)))

    def subsample_rows(self, max_count: int, seed: int) -> "Paired":
        """At most `max_count` random pairs, in their original order."""
        indices = np.random.default_rng(seed).choice(len(self), min(max_count, len(self)), replace=False)
        return self.take_rows(np.sort(indices))

    def drop_columns(self, names: Sequence[str]) -> "Paired":
        return replace(self, tables=tuple(table.drop_columns(names) for table in self.tables))

    def _gather_columns(self, attribute: str) -> dict[str, pl.Series]:
        columns = defaultdict(list)
        for table, indices in zip(self.tables, self.row_indices, strict=True):
            for column in getattr(table, attribute):
                columns[column.name].append(column.gather(indices))
        return {name: coalesce_columns(versions) for name, versions in columns.items()}


def view_of(table: Table, rows: np.ndarray | None = None) -> RowSource:
    """A table's values and column names as input for a model: all rows, or those at the indices `rows`."""
    values = table.values
    if rows is not None and np.array_equal(rows, np.arange(len(table))):
        rows = None
    elif rows is not None and table.is_in_memory:
        values = values[rows]
        rows = None
    elif rows is not None and not isinstance(values, np.memmap) and np.any(np.diff(rows) < 0):
        values = reorder_on_disk(values, rows)
        rows = None
    source = with_column_names(values, table.columns)
    if table.category_labels:
        labels = table.category_labels
        by_index = {index: labels[name] for index, name in enumerate(table.columns or ()) if name in labels}
        source = replace(source, category_labels=by_index)
    return source if rows is None else source.select_rows(rows)


def read_pairs(
    *sources: str | Path,
    id_columns: Sequence[str] = (),
    by_position: bool = False,
    group: str | None = None,
    drop: Sequence[str] = (),
    transpose: bool = False,
    encoding: str | Sequence[str | None] | None = None,
) -> Paired:
    """Read one file per view and pair their rows; see `read_table` and `pair_tables` for the arguments.

    A single 10x matrix or MuData file provides all its views. `encoding` may list one encoding per file.
    """
    text_columns = [*id_columns, *([group] if group else [])]
    files = list_view_sources(sources[0]) if len(sources) == 1 else sources
    encodings = [encoding] * len(files) if isinstance(encoding, str | None) else encoding
    if len(encodings) != len(files):
        raise ValueError(
            f"There are {format_count(len(encodings), 'encoding')} for {format_count(len(files), 'file')}."
        )
    tables = [
        read_table(file, text_columns=text_columns, encoding=file_encoding)
        for file, file_encoding in zip(files, encodings, strict=True)
    ]
    return pair_tables(
        tables, id_columns=id_columns, by_position=by_position, group=group, drop=drop, transpose=transpose
    )


def pair_tables(
    tables: Sequence[Table],
    *,
    id_columns: Sequence[str] = (),
    by_position: bool = False,
    group: str | None = None,
    drop: Sequence[str] = (),
    transpose: bool = False,
    select_features: bool = True,
    encode_categories: Callable[[Table], Table] = lambda table: table,
    min_view_count: int | None = None,
) -> Paired:
    """Pair the rows of tables by ID, or by position if they have no IDs.

    Args:
        tables: One table per view.
        id_columns: As for `find_ids`.
        by_position: Pair row i with row i, ignoring any IDs.
        group: A column, in any of the tables, that names the subject or batch of each row.
        drop: Columns that are not features.
        transpose: Every table has one sample per column.
        select_features: Drop empty columns and validate the text columns. Pass False for tables whose
            columns have already been selected for a model.
        encode_categories: Converts text columns of a table to features, after the join.
        min_view_count: Keep the samples with values in this many tables: by default all, and 0 keeps even
            those with no values. A table gets a NaN row for a sample that it lacks, unless it is sparse or on
            disk, in which case the sample is dropped.
    """
    min_view_count = len(tables) if min_view_count is None else min_view_count
    # A name in `drop` can denote a column of the file, or one of its rows once it is transposed.
    file_columns = [
        name
        for name in drop
        if name != group and any(t.find_column(name) or name in t.unreadable_columns for t in tables)
    ]
    tables = [table.drop_columns(file_columns) for table in tables]
    if transpose:
        tables = [table.to_transposed() for table in tables]
    elif not by_position and not all(any(map(table.find_column, id_columns)) for table in tables):
        tables = orient_tables(tables)
    group_names = [group] if group else []
    require_columns(tables, [*(name for name in drop if name not in file_columns), *group_names])
    group_columns = {
        view: table.get_column_as_text(name)
        for view, table in enumerate(tables)
        for name in filter(None, map(table.find_column, group_names))
    }
    tables = [table.drop_columns(drop) for table in tables]
    if not by_position:
        # A subject with several rows would be taken for an ID with duplicates.
        if not id_columns and any(column.is_duplicated().any() for column in group_columns.values()):
            tables = [table.drop_columns(group_names) for table in tables]
        tables = find_ids(tables, id_columns)
    tables = [table.drop_columns(group_names) for table in tables]

    id_frames = [table.ids for table in tables if table.ids is not None]
    if len(id_frames) == len(tables):
        row_indices, notes = join_rows_by_id(tables, min_view_count)
        join_key = format_list(dict.fromkeys(name for ids in id_frames for name in ids.columns))
    else:
        row_indices = join_rows_by_position(tables, skip_id_checks=by_position)
        notes = []
        join_key = "position"
    tables, is_usable, missing_value_notes = _validate_tables(
        list(map(encode_categories, tables)), row_indices, min_view_count, select_features=select_features
    )
    if group_columns:
        # A sample without a group could leak across a split.
        is_usable &= np.any([row_indices[view] >= 0 for view in group_columns], axis=0)
    row_indices = [indices[is_usable] for indices in row_indices]
    group_labels = _merge_group_labels(group_columns, row_indices, group) if group_columns else None

    summary = f"Paired {format_count(len(row_indices[0]), 'row')} by {join_key}."
    incomplete_count = np.any(np.array(row_indices) < 0, axis=0).sum()
    if incomplete_count:
        summary += f" {incomplete_count:,} of them are in only some of the files."
    notes = [*(note for table in tables for note in table.notes), summary, *notes, *missing_value_notes]
    tables, row_indices = pad_missing_rows(tables, row_indices)
    return Paired(tuple(tables), tuple(row_indices), tuple(notes), group_labels)


def align(*frames: Any) -> tuple[Any, ...]:
    """Inner-join pandas frames or series on their index, in the row order of the first.

    Indexes that share no label are compared as text, so that 7 matches "7".

    Raises:
        ValueError: An index has duplicates, or no label is in all indexes.
    """
    if not frames or not all(hasattr(frame, "index") and hasattr(frame, "loc") for frame in frames):
        raise ValueError("align pairs pandas frames by their index; for files, use coview.io.read_pairs.")
    labeled = [frame.loc[frame.index.to_frame().notna().all(axis=1).to_numpy()] for frame in frames]
    shared = _intersect_indexes(labeled)
    if shared.empty:
        labeled = [frame.set_axis(to_text_index(frame.index)) for frame in labeled]
        shared = _intersect_indexes(labeled)
    if shared.empty:
        examples = "; ".join(format_list(frame.index, 2) for frame in frames)
        raise ValueError(f"The frames share no index label ({examples}). Use set_index on their ID column.")
    return tuple(align_metadata(frame, shared, f"view {view}") for view, frame in enumerate(labeled))


def format_missing_values_note(table: Table, count: int) -> str:
    return f"{table.name}: {format_count(count, 'missing value')}, to be imputed."


def _intersect_indexes(frames: Sequence[Any]) -> Any:
    shared = frames[0].index
    for view, frame in enumerate(frames):
        if not frame.index.is_unique:
            duplicates = format_list(frame.index[frame.index.duplicated()].unique())
            raise ValueError(f"The index of view {view} repeats {duplicates}; its labels must be unique.")
        shared = shared[shared.isin(frame.index)]
    return shared


def _validate_tables(
    tables: Sequence[Table], row_indices: Sequence[np.ndarray], min_view_count: int, *, select_features: bool
) -> tuple[list[Table], np.ndarray, list[str]]:
    """The tables without empty columns, a mask of the pairs with enough views, and notes."""
    view_counts = np.zeros(len(row_indices[0]), int)
    validated = []
    notes = []
    for table, indices in zip(tables, row_indices, strict=True):
        table = table.validate_features() if select_features else table
        missing_counts, empty_rows = table.find_missing_values()
        is_empty_column = missing_counts == len(table)
        if select_features and table.columns and is_empty_column.any():
            names = list(compress(table.columns, is_empty_column))
            table = table.drop_columns(names).with_note(f"excluded as empty: {format_list(names, 8)}.")
            missing_counts = missing_counts[~is_empty_column]
        if select_features and (suspects := find_suspected_id_columns(table)):
            remedy = "use --id or --drop" if table.columns else "name it 'id' in a header row"
            table = table.with_note(f"used {format_list(suspects)} as data. If that is an ID, {remedy}.")
        is_empty_row = np.isin(indices, empty_rows)
        if is_empty_row.any():
            verb = "dropped" if min_view_count == len(tables) else "has"
            notes.append(f"{table.name}: {verb} {format_count(is_empty_row.sum(), 'row')} with no values.")
        imputed_count = missing_counts.sum() - len(empty_rows) * len(missing_counts)
        if imputed_count:
            notes.append(format_missing_values_note(table, imputed_count))
        view_counts += ~is_empty_row & (indices >= 0)
        validated.append(table)
    is_usable = view_counts >= min_view_count
    if not is_usable.any():
        raise ValueError(f"No row has values in all of {format_list([table.name for table in tables])}.")
    return validated, is_usable, notes


def _merge_group_labels(
    columns: dict[int, pl.Series], row_indices: Sequence[np.ndarray], name: str | None
) -> pl.Series:
    versions = [column.gather(to_nullable_indices(row_indices[view])) for view, column in columns.items()]
    labels = coalesce_columns(versions)
    if labels.has_nulls():
        count = format_count(labels.null_count(), "missing value")
        raise ValueError(f"The group column {name!r} has {count}; every row needs a group.")
    if any((labels != version).any() for version in versions):
        raise ValueError(f"The files disagree on {name!r} for paired rows. Name the rows' ID with --id.")
    return labels
