"""The contents of one file: a numeric matrix, text columns and row IDs."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from coview.data.blocks import is_sparse, to_dense
from coview.data.column_names import (
    deduplicate_names,
    format_list,
    match_names,
    normalize_name,
    strip_duplicate_suffix,
)
from coview.io import cells
from coview.io.lazy import has_sparse_rows, is_on_disk, iter_block_slices, take_columns
from coview.io.names import PANDAS_INDEX_NAME, is_feature_header, is_unnamed


class MissingValues(NamedTuple):
    """The number of NaN values in each column, and the indices of the all-NaN rows."""

    count_per_column: np.ndarray
    empty_row_indices: np.ndarray


@dataclass(frozen=True)
class Table:
    """The contents of one file.

    Attributes:
        name: The file name used in messages.
        values: The numeric matrix, one row per sample: an array, a sparse matrix or lazy rows on disk.
        columns: The column names of `values`, if the file has any.
        text: The non-numeric columns: ID candidates, labels, dates.
        ids: The ID columns, set by `find_ids`.
        notes: Messages for the user on how the file was read.
        decimal_mark: The file's decimal mark, if known.
        fallback_ids: Columns that are IDs only if another file shares them, such as pandas' default index.
        unreadable_ids: Unreadable ID candidates, with the reason. They disable the default positional join.
        unreadable_columns: Unreadable data columns, with the reason. They must be dropped before fitting.
        samples_in_columns: The file has one sample per column, and has been transposed.
        get_line_number: Maps a row index to its line in a text file, if each row is one line.
        metadata: Per-row columns that are not features: sequences, covariates and the outcome.
        category_labels: For each categorical column of `values`, the level of each category code.
        padding_row_count: The number of trailing NaN rows that an outer join appended.
        categorical_columns: The text columns that the file stores with a categorical dtype.
    """

    name: str
    values: Any
    columns: list[str] | None = None
    text: pl.DataFrame = field(default_factory=pl.DataFrame)
    ids: pl.DataFrame | None = None
    notes: tuple[str, ...] = ()
    decimal_mark: str | None = None
    fallback_ids: pl.DataFrame = field(default_factory=pl.DataFrame)
    unreadable_ids: Mapping[str, str] = field(default_factory=dict)
    unreadable_columns: Mapping[str, str] = field(default_factory=dict)
    samples_in_columns: bool = False
    get_line_number: Callable[[int], int] | None = None
    metadata: pl.DataFrame = field(default_factory=pl.DataFrame)
    category_labels: Mapping[str, dict[float, str]] = field(default_factory=dict)
    padding_row_count: int = 0
    categorical_columns: frozenset[str] = frozenset()

    def __len__(self) -> int:
        return self.values.shape[0]

    @property
    def all_column_names(self) -> list[str]:
        """The names of the text columns, then those of the numeric columns."""
        return [*self.text.columns, *(self.columns or ())]

    @property
    def is_in_memory(self) -> bool:
        return not is_on_disk(self.values)

    # These three indexes make a lookup O(1); `name in frame` lists all of a Polars frame's columns.
    @cached_property
    def _text_columns(self) -> dict[str, pl.Series]:
        return self.text.to_dict()

    @cached_property
    def _numeric_column_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.columns or ())}

    @cached_property
    def _name_variants(self) -> dict[str, list[str]]:
        variants = defaultdict(list)
        for name in self.all_column_names:
            variants[normalize_name(name)].append(name)
        return variants

    def with_note(self, note: str) -> "Table":
        return replace(self, notes=(*self.notes, f"{self.name}: {note}"))

    def with_default_index_as_fallback(self) -> "Table":
        """Move pandas' default index 0, 1, 2, ... from `text` to `fallback_ids`."""
        index = self._text_columns.get(PANDAS_INDEX_NAME)
        if index is None or not cells.is_range_index(index, "0"):
            return self
        return replace(self, text=self._get_text_without({index.name}), fallback_ids=index.to_frame())

    def find_column(self, name: str) -> str | None:
        """The table's spelling of a column name, or None if no column matches."""
        return match_names([name], self._name_variants.get(normalize_name(name), [])).get(name)

    def get_column_as_text(self, name: str) -> pl.Series:
        """A text column, or a numeric column converted to text."""
        if name in self._text_columns:
            return self._text_columns[name]
        return cells.to_text(pl.Series(name, self.read_column(self._numeric_column_indices[name])))

    def read_column(self, index: int) -> np.ndarray:
        return to_dense(take_columns(self.values, [index])[:]).ravel()

    def drop_columns(self, names: Sequence[str]) -> "Table":
        """Drop these columns; names without a match are ignored."""
        if not names:
            return self
        dropped = set(match_names(names, [*self.all_column_names, *self.unreadable_columns]).values())
        unreadable = {name: reason for name, reason in self.unreadable_columns.items() if name not in dropped}
        table = replace(self, text=self._get_text_without(dropped), unreadable_columns=unreadable)
        if self.columns is None or dropped.isdisjoint(self.columns):
            return table
        kept = [index for index, name in enumerate(self.columns) if name not in dropped]
        return replace(table, values=take_columns(self.values, kept), columns=[self.columns[j] for j in kept])

    def select_columns(self, names: Sequence[str]) -> "Table":
        """Make `names` the numeric columns, in order. An absent column is NaN."""
        matches = match_names(names, self.all_column_names)
        text_names = [name for name in matches.values() if name in self._text_columns]
        values = self.values
        if text_names:
            values = np.column_stack([to_dense(values[:]), *map(self._parse_numeric_column, text_names)])
        indices = {name: index for index, name in enumerate([*(self.columns or ()), *text_names])}
        values = take_columns(values, [indices[matches[name]] if name in matches else -1 for name in names])
        return replace(self, values=values, columns=list(names), text=self._get_text_without(set(text_names)))

    def validate_features(self) -> "Table":
        """Reject unreadable and partly numeric columns, and note the text columns that are excluded."""
        for name, reason in self.unreadable_columns.items():
            raise ValueError(f"{self.name}, column {name!r} {reason}, or leave it out with --drop {name}.")
        for column in self.text:
            _, is_invalid = cells.parse_numbers(column, self.decimal_mark)
            if is_invalid.any() and cells.is_mostly_numeric(column, is_invalid):
                raise ValueError(
                    f"{self._format_parse_error(column, is_invalid)}, or leave the column out with --drop."
                )
        if 0 in self.values.shape[1:]:
            raise ValueError(f"{self.name} has no column of numbers.")
        if not self.text.width:
            return self
        return self.with_note(f"excluded as text, dates or IDs: {format_list(self.text.columns, 8)}.")

    def find_row_name_columns(self) -> list[str]:
        """The columns that could hold feature names if the rows are features, best candidate first.

        These are the text columns, and a first numeric column whose header differs from the sample names
        and whose values are unique integers (OTUs) or monotonic (wavelengths).
        """
        text_names = self.text.columns
        first, *others = self.columns or [""]
        if not others or has_sparse_rows(self.values) or (_has_digit(first) and not is_unnamed(first)):
            return text_names
        if text_names and is_feature_header(text_names[0]):
            return text_names
        are_others_numbered = not text_names and 2 * sum(map(_has_digit, others)) > len(others)
        if not (are_others_numbered or is_feature_header(first)):
            return text_names
        numbers = self.read_column(0).astype(np.float64)
        signs = np.sign(np.diff(numbers))
        is_monotonic = abs(signs.sum()) == len(signs) > 2
        is_integer_key = np.array_equal(numbers, numbers.round()) and len(np.unique(numbers)) == len(numbers)
        return [first, *text_names] if is_integer_key or is_monotonic else text_names

    def to_transposed(self, name_column: str | None = None) -> "Table":
        """Read the table with one sample per column and the feature names in `name_column`."""
        if self.samples_in_columns:
            return self
        if len(self.values.shape) != 2:
            raise ValueError(f"{self.name} holds images, which cannot be transposed.")
        name_columns = [name_column] if name_column else self.find_row_name_columns()[:1]
        table = self.drop_columns(name_columns).validate_features()
        values = table.values[:]
        sample_ids = [strip_duplicate_suffix(name).strip() for name in table.columns or ()]
        return Table(
            self.name,
            values.T.tocsr() if is_sparse(values) else to_dense(values).T,
            deduplicate_names(self.get_column_as_text(name_columns[0])) if name_columns else None,
            pl.DataFrame({"id": sample_ids} if sample_ids else {}),
            notes=table.notes,
            unreadable_ids=self.unreadable_ids,
            samples_in_columns=True,
        )

    def find_missing_values(self) -> MissingValues:
        """Count the NaN values in one pass, and raise ValueError on an infinite value."""
        counts = np.zeros(math.prod(self.values.shape[1:]), np.int64)
        is_empty_row = np.zeros(len(self), bool)
        for rows in iter_block_slices(self.values.shape) if self.values.dtype.kind == "f" else ():
            block = self.values[rows]
            block = block if is_sparse(block) else to_dense(block)
            if np.isfinite(block.data if is_sparse(block) else block).all():
                continue
            block = to_dense(block).reshape(rows.stop - rows.start, -1)
            if np.isinf(block).any():
                row, column = np.argwhere(np.isinf(block))[0].tolist()
                name = self.columns[column] if self.columns else column + 1
                location = self._format_cell_location(rows.start + row, name)
                raise ValueError(f"{location} is infinite. Correct the cell or empty it.")
            is_missing = np.isnan(block)
            counts += is_missing.sum(axis=0)
            is_empty_row[rows] = is_missing.all(axis=1)
        return MissingValues(counts, np.flatnonzero(is_empty_row))

    def _get_text_without(self, names: Collection[str]) -> pl.DataFrame:
        return pl.DataFrame([column for name, column in self._text_columns.items() if name not in names])

    def _parse_numeric_column(self, name: str) -> np.ndarray:
        column = self._text_columns[name]
        numbers, is_invalid = cells.parse_numbers(column, self.decimal_mark)
        if is_invalid.any():
            raise ValueError(f"{self._format_parse_error(column, is_invalid)}.")
        return numbers

    def _format_parse_error(self, column: pl.Series, is_invalid: np.ndarray) -> str:
        row = int(is_invalid.argmax())
        subject = f"{self._format_cell_location(row, column.name)}: {column[row][:40]!r}"
        if cells.has_thousands_commas(column[row]):
            return f"{subject} has a comma that may mark decimals or thousands. Give the mark with --decimal"
        message = f"{subject} is not a plain number. Write it like 1234.5 or empty it"
        if self.get_line_number:
            message += f", skip its line with --skip-lines {self.name}={self.get_line_number(row)}"
        return message

    def _format_cell_location(self, row: int, column: str | int) -> str:
        row_id = None if self.ids is None else self.ids[row, 0]
        suffix = "" if row_id is None else f" ({row_id!r})"
        return f"{self.name}, data row {row + 1}{suffix}, column {column!r}"


def _has_digit(name: str) -> bool:
    return any(map(str.isdigit, name))
