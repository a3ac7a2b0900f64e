"""Numeric parsing of text columns. A column's unit and decimal mark are inferred from all its cells."""

from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np
import polars as pl

from coview.io import cells
from coview.runtime.limits import BLOCK_VALUES


@dataclass
class ParsedColumns:
    """A frame of float and string columns, and its numeric `values`, with NaN where parsing failed."""

    frame: pl.DataFrame
    names: list[str]
    string_columns: set[str]
    values: np.ndarray
    decimal_mark: str | None
    unparsable_masks: dict[str, np.ndarray] = field(default_factory=dict)
    numeric_id_columns: set[str] = field(default_factory=set)
    percentage_columns: list[str] = field(default_factory=list)


class _ColumnBatch(NamedTuple):
    """Columns concatenated into one series, because a Polars call per column is slow on wide files."""

    names: list[str]
    unitless_cells: pl.Series
    units: np.ndarray
    has_point: np.ndarray
    has_comma: np.ndarray

    def has_match(self, pattern: str) -> np.ndarray:
        return _reduce_any_by_column(self.unitless_cells.str.contains(pattern), len(self.names))


def parse_numeric_columns(
    name: str,
    frame: pl.DataFrame,
    separator: str,
    decimal: str | None,
    has_point: bool,
    numeric_cells: np.ndarray | None,
) -> ParsedColumns:
    """Parse the string columns of a frame as numbers.

    Args:
        name: The file name, for messages.
        frame: Float and string columns.
        separator: The file's delimiter.
        decimal: The decimal mark that the user specified.
        has_point: Whether the first rows of the file have an unambiguous decimal point.
        numeric_cells: Values that are not parsed and do not affect the decimal mark; NaN elsewhere.
    """
    string_columns = [column for column, dtype in frame.schema.items() if dtype == pl.String]
    if numeric_cells is None:
        strings = frame[string_columns]
    else:
        is_numeric = ~np.isnan(numeric_cells)
        strings = pl.DataFrame(
            [column.set(pl.Series(mask), None) for column, mask in zip(frame, is_numeric.T, strict=True)]
        )
    step = max(1, BLOCK_VALUES // frame.height)
    batches = [
        _build_batch(strings[:, start : start + step]) for start in range(0, len(string_columns), step)
    ]
    has_point = has_point or any(batch.has_point.any() for batch in batches)
    has_comma = any(batch.has_comma.any() for batch in batches)
    file_mark = decimal
    if decimal is None and has_point != has_comma:
        file_mark = "." if has_point else ","

    floats = frame.with_columns(pl.col(pl.String).cast(pl.Float64, strict=False)) if batches else frame
    parsed = ParsedColumns(
        frame, frame.columns, set(string_columns), floats.to_numpy(writable=True), file_mark
    )
    column_indices = {column: index for index, column in enumerate(parsed.names)}
    for batch in batches:
        if separator != "," and file_mark is None:
            _check_ambiguous_points(name, batch, separator)
        marks = np.full(len(batch.names), file_mark or "", "U1")
        if decimal is None:
            if not has_comma:
                # Three decimal digits are implausible for money, and rare in a comma-separated file.
                marks[(separator == ",") | ~np.isin(batch.units, ["", "%"])] = "."
            marks[batch.has_point] = "."
            # Beside decimal points in a comma-separated file, "1,3" is a list of answers.
            marks[batch.has_comma] = "" if separator == "," and has_point else ","
            marks[batch.has_point & batch.has_comma] = ""
        values, unparsable = _parse_batch(batch, marks)
        parsed.values[:, [column_indices[column] for column in batch.names]] = values.T
        for index in np.flatnonzero(unparsable.any(axis=1)):
            parsed.unparsable_masks[batch.names[index]] = unparsable[index]
        is_numeric_id = batch.has_match(cells.NUMERIC_ID_PATTERN) & (batch.units == "")
        parsed.numeric_id_columns.update(compress(batch.names, is_numeric_id))
        parsed.percentage_columns.extend(compress(batch.names, batch.units == "%"))

    if numeric_cells is not None:
        parsed.values[is_numeric] = numeric_cells[is_numeric]
        # Columns that stay text may be parsed later, with the file's mark.
        localized = frame.select(pl.all().str.replace(".", file_mark or ".", literal=True))
        parsed.frame = pl.DataFrame([text.fill_null(localized[text.name]) for text in strings])
    return parsed


def _reduce_any_by_column(mask: pl.Series, column_count: int) -> np.ndarray:
    return np.asarray(mask.fill_null(False).to_numpy().reshape(column_count, -1).any(axis=1))


def _build_batch(frame: pl.DataFrame) -> _ColumnBatch:
    text = pl.concat(frame.get_columns(), rechunk=True)
    units = np.full(frame.width, "", dtype=object)
    if text.str.contains(cells.UNIT_PATTERN).any():
        cleaned = cells.clean_text(text)
        amounts, cell_units = cells.parse_amounts(cleaned)
        unit_codes = cell_units.rank("dense").fill_null(0).to_numpy().reshape(frame.width, -1)
        is_missing = cleaned.is_null().to_numpy().reshape(unit_codes.shape)
        is_consistent = (unit_codes == unit_codes.max(axis=1, keepdims=True)) | is_missing
        has_unit = is_consistent.all(axis=1) & unit_codes.any(axis=1)
        first_unit_indices = np.arange(frame.width) * frame.height + unit_codes.argmax(axis=1)
        units[has_unit] = cell_units.gather(first_unit_indices[has_unit]).to_numpy()
        text = amounts.zip_with(pl.Series(np.repeat(has_unit, frame.height)), text)
    has_point, has_comma = (
        _reduce_any_by_column(mask, frame.width) for mask in cells.detect_decimal_marks(text)
    )
    return _ColumnBatch(frame.columns, text, units, has_point, has_comma)


def _parse_batch(batch: _ColumnBatch, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the mask of unparsable cells, each with one row per column."""
    row_count = len(batch.unitless_cells) // len(marks)
    values = np.empty((len(marks), row_count))
    unparsable = np.empty(values.shape, bool)
    for mark in set(marks.tolist()):
        selected = marks == mark
        numbers, mask = cells.parse_numbers(
            batch.unitless_cells.filter(np.repeat(selected, row_count)), mark or None
        )
        values[selected] = numbers.reshape(-1, row_count)
        unparsable[selected] = mask.reshape(-1, row_count)
    values[batch.units == "%"] /= 100
    return values, unparsable


def _check_ambiguous_points(name: str, batch: _ColumnBatch, separator: str) -> None:
    """Reject 1.234 beside 987, where the point may be a thousands separator."""
    # Semicolons suggest a European locale. Otherwise only a trailing 0 is evidence: a program that writes
    # 987 for 987.000 would write 12.5 for 12.500.
    last_digit = r"\d" if separator == ";" else "0"
    pattern = rf"^\s*-?[1-9]\d{{0,2}}\.\d\d{last_digit}\s*$"
    is_ambiguous = batch.has_match(pattern) & ~batch.has_point & ~batch.has_comma
    if not is_ambiguous.any():
        return
    row_count = len(batch.unitless_cells) // len(batch.names)
    for index in np.flatnonzero(is_ambiguous & batch.has_match(r"^\s*-?\d{1,3}\s*$")).tolist():
        column = batch.unitless_cells.slice(index * row_count, row_count)
        cell = column.filter(column.str.contains(pattern))[0]
        raise ValueError(
            f"{name}, column {batch.names[index]!r}: the point in {cell!r} may mark decimals or thousands. "
            "Specify the decimal mark: --decimal , or --decimal ."
        )
