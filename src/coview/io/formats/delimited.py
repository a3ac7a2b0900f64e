"""Reader for CSV and other delimited text."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress, islice

import numpy as np
import polars as pl

from coview.data.column_names import deduplicate_names, format_list, match_names
from coview.io import cells
from coview.io.formats.layout import TableLayout, detect_layout
from coview.io.formats.line_selection import (
    SelectedLines,
    TextOptions,
    find_footer_offset,
    select_table_lines,
)
from coview.io.formats.number_parsing import ParsedColumns, parse_numeric_columns
from coview.io.formats.records import find_blank_records, validate_records
from coview.io.names import is_date_name, is_id_name, is_unnamed
from coview.io.table import Table

# Spreadsheets store dates as days since 1900; this is 1927.
_MIN_SERIAL_DATE = 10_000
# Matches a column's cells joined by line breaks, which is faster than one match per cell.
_FLOAT_COLUMN_PATTERN = re.compile(
    rf"(?m)(?:(?:(?!{cells.NUMERIC_ID_PATTERN})[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
    rf"|{'|'.join(map(re.escape, cells.MISSING_TOKENS))})\n)*+"
)
_DECIMAL_POINT_PATTERN = re.compile(r"(?![+-]?[1-9]\d{0,2}\.\d{3}$)[+-]?\d*\.\d+([eE][+-]?\d+)?")
_SUMMARY_LABEL_PATTERN = r"(?i)^\s*((grand )?totals?|sum|summe|mean|average):?\s*$"


def parse_delimited(
    name: str,
    content: bytes,
    text_columns: Sequence[str] = (),
    options: TextOptions | None = None,
    numeric_cells: np.ndarray | None = None,
) -> Table:
    """Parse UTF-8 delimited text.

    Args:
        name: The file name, for messages.
        content: The text.
        text_columns: Columns to keep as text even if they contain numbers.
        options: The header line, lines to skip and decimal mark.
        numeric_cells: For a tab-separated rendering of a sheet, the cell values that are used without
            parsing, by line and column; NaN for the other cells.
    """
    options = options or TextOptions()
    try:
        lines, layout, notes = _find_table(name, select_table_lines(name, content, options), options)
        header = pl.Series(layout.header or [""] * layout.width)
        names = deduplicate_names(cells.unescape_formulas(header))
        requested = set(match_names(text_columns, names).values())
        if layout.separator != "\t":
            numeric_cells = None  # Delimited text that was pasted into one column of a sheet.
        has_point = numeric_cells is None and _has_decimal_point(layout)
        float_columns = set()
        if numeric_cells is None and not _may_group_thousands(lines, layout, options.decimal, has_point):
            float_columns = _find_float_columns(layout, names) - requested
        frame = _read_frame(name, lines, layout, names, float_columns)
    except UnicodeDecodeError:
        raise ValueError(
            f"{name} is not UTF-8 text. Save it as 'CSV UTF-8', or specify its encoding, "
            f"as in --encoding {name}=cp1252"
        ) from None
    except csv.Error as error:
        raise ValueError(f"{name} is not a table: {error}.") from None

    line_numbers = lines.to_file_line_number(layout.leading_line_count + 1 + np.arange(frame.height))
    if numeric_cells is not None:
        numeric_cells = numeric_cells[line_numbers - 1]
    parsed = parse_numeric_columns(name, frame, layout.separator, options.decimal, has_point, numeric_cells)
    if parsed.percentage_columns:
        columns = format_list(parsed.percentage_columns)
        notes.append(f"read percentages as fractions, so that 12% is 0.12: {columns}.")
    rows, empty_rows, summary_label = _find_data_rows(name, lines, layout, parsed)
    if summary_label:
        notes.append(f"excluded the last row, {summary_label!r}.")

    text = []
    for index, column in enumerate(names):
        if column in requested or _is_text_column(parsed, index, rows, layout):
            tokens = _find_level_tokens(parsed, column, lines, is_typed=numeric_cells is not None)
            text.append(cells.unescape_formulas(cells.clean_text(parsed.frame[column], keep=tokens)))
            if tokens and numeric_cells is None:
                notes.append(
                    f"read {format_list(tokens)} in column {column!r} as a category. "
                    "Empty those cells if they are missing values."
                )
    if text and not layout.header:
        notes.append("has no header row. If that is wrong, specify it with --header-line.")
    # A row of empty cells may be a sample that is paired by position. Beside an ID column, it is padding.
    if empty_rows and not any(is_id_name(column.name) for column in text):
        rows = np.union1d(rows, empty_rows)

    table = _build_table(name, parsed, pl.DataFrame(text), rows, layout)
    line_count = lines.content.count(b"\n") + (not lines.content.endswith(b"\n"))
    if line_count == layout.leading_line_count + frame.height:
        table = replace(table, get_line_number=line_numbers[rows].item)
    return reduce(Table.with_note, notes, table)


def _find_table(
    name: str, lines: SelectedLines, options: TextOptions
) -> tuple[SelectedLines, TableLayout, list[str]]:
    """Return the lines without the footer, the table's layout, and notes on the unused lines."""
    has_header = None if options.header_line is None else options.header_line > 0
    content = lines.content
    notes = []
    layout = detect_layout(content, has_header)
    if layout and (offset := find_footer_offset(content, layout.separator, layout.width)):
        footer = content[offset:].decode().strip(f" \t\n{layout.separator}").partition("\n")[0]
        notes.append(f"excluded the lines below the table, from {footer[:40]!r} on.")
        content = content[:offset]
        layout = detect_layout(content, has_header)
    data_offset = sum(map(len, islice(io.BytesIO(content), layout.leading_line_count))) if layout else 0
    if b'"' in content and content.count(b'"', data_offset) % 2:
        raise ValueError(f"{name} has an unclosed quotation mark; the file may be truncated.")
    if layout is None:
        raise ValueError(f"{name} has no rows of data.")
    if extra_lines := [int(lines.to_file_line_number(number)) for number in layout.extra_header_lines]:
        notes.append(
            f"excluded {'line' if len(extra_lines) == 1 else 'lines'} {format_list(extra_lines, 6)} as more "
            "of the header. To take the column names from another line, use --header-line."
        )
    if layout.separator == " ":
        content = re.sub(rb"(?m)^ +| +$| (?= )", b"", content)
    return replace(lines, content=content), layout, notes


def _has_decimal_point(layout: TableLayout) -> bool:
    sample = (cell for row in layout.sample_rows if "." in "".join(row) for cell in row)
    return any(map(_DECIMAL_POINT_PATTERN.fullmatch, sample))


def _may_group_thousands(
    lines: SelectedLines, layout: TableLayout, decimal: str | None, has_point: bool
) -> bool:
    """Return whether 1.234 could mean 1234, which rules out Polars' float parser."""
    if decimal is not None:
        return decimal == ","
    if any(re.search(r",(?<=\d,)\d", " ".join(row)) for row in layout.sample_rows):
        return True
    return layout.separator != "," and not has_point and bool(re.search(rb"\.\d{3}(?!\d)", lines.content))


def _find_float_columns(layout: TableLayout, names: list[str]) -> set[str]:
    """Return the columns whose first cells are plain numbers."""
    sample = [row for row in layout.sample_rows[:20] if len(row) == len(names)]
    return {
        column
        for column, values in zip(names, zip(*sample, strict=True), strict=False)
        if not (layout.header and (is_id_name(column) or is_date_name(column)))
        and _FLOAT_COLUMN_PATTERN.fullmatch("\n".join(values) + "\n")
    }


def _read_frame(
    name: str, lines: SelectedLines, layout: TableLayout, names: list[str], float_columns: Collection[str]
) -> pl.DataFrame:
    """Read `float_columns` as floats, which is fast, and the rest as text; on failure, all as text."""
    try:
        frame = pl.read_csv(
            lines.content,
            has_header=False,
            separator=layout.separator,
            skip_lines=layout.leading_line_count,
            schema={column: pl.Float64 if column in float_columns else pl.String for column in names},
            null_values=dict.fromkeys(float_columns, "NA"),
        )
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        if float_columns:
            return _read_frame(name, lines, layout, names, ())
        validate_records(name, lines, layout)
        reason = str(error).splitlines()[0]
        raise ValueError(f"{name} is not a table ({reason}). Check its quotation marks.") from None
    if frame.is_empty():
        raise ValueError(f"{name} has no rows of data.")
    # Polars pads blank and short lines with nulls.
    if frame[names[-1]].has_nulls():
        validate_records(name, lines, layout)
    return frame


def _find_data_rows(
    name: str, lines: SelectedLines, layout: TableLayout, parsed: ParsedColumns
) -> tuple[np.ndarray, list[int], str | None]:
    """Return the non-blank rows, the rows of empty cells among them, and the label of a removed total."""
    has_values = ~np.isnan(parsed.values).all(axis=1)
    for mask in parsed.unparsable_masks.values():
        has_values |= mask
    if not has_values.any():
        raise ValueError(f"{name} has no rows of data.")
    blank_lines, empty_rows = ([], []) if has_values.all() else find_blank_records(lines, layout)
    rows = np.flatnonzero(~np.isin(np.arange(len(has_values)), blank_lines + empty_rows))
    summary_label = None
    for column in parsed.unparsable_masks:
        is_summary = parsed.frame[column].str.contains(_SUMMARY_LABEL_PATTERN)
        if is_summary[int(rows[-1])] and is_summary.sum() == 1:
            summary_label = parsed.frame[int(rows[-1]), column]
            rows = rows[:-1]
            break
    last_row = rows.max(initial=0)
    return rows, [row for row in empty_rows if row < last_row], summary_label


def _is_text_column(parsed: ParsedColumns, index: int, rows: np.ndarray, layout: TableLayout) -> bool:
    """Return whether a column contains words, integer IDs or serial dates."""
    column = parsed.names[index]
    if column not in parsed.string_columns:
        return False
    if column in parsed.unparsable_masks and parsed.unparsable_masks[column][rows].any():
        return True
    is_id = column in parsed.numeric_id_columns or (layout.header is not None and is_id_name(column))
    if not (is_id or is_date_name(column)):
        return False
    numbers = parsed.values[rows, index]
    numbers = numbers[np.isfinite(numbers)]
    return len(numbers) > 0 and (not np.any(numbers % 1) if is_id else numbers.min() > _MIN_SERIAL_DATE)


def _find_level_tokens(
    parsed: ParsedColumns, name: str, lines: SelectedLines, *, is_typed: bool
) -> list[str]:
    """Return the missing-value tokens, such as None or NA, that are category levels in a text column."""
    column = parsed.frame[name].str.strip_chars()
    candidates = cells.TYPED_LEVEL_TOKENS if is_typed else cells.LEVEL_TOKENS
    matches = column.filter(column.is_in(candidates))
    if matches.is_empty() or is_id_name(name):
        return []
    others = cells.clean_text(column).drop_nulls()
    is_repeated_id = 1 < len(matches) < len(others) == others.n_unique()
    if is_repeated_id or not cells.is_mostly_words(others, parsed.decimal_mark):
        return []
    tokens = matches.unique(maintain_order=True).to_list()
    # R quotes every string, even one without a delimiter, but not a missing value.
    if "NA" in tokens and not is_typed and b'"NA"' not in lines.content:
        plain_levels = others.filter(~others.str.contains(r'[,;|"\s]'))
        if len(plain_levels) and f'"{plain_levels[0]}"'.encode() in lines.content:
            tokens.remove("NA")
    return tokens


def _build_table(
    name: str, parsed: ParsedColumns, text: pl.DataFrame, rows: np.ndarray, layout: TableLayout
) -> Table:
    values = parsed.values if len(rows) == len(parsed.values) else parsed.values[rows]
    text_names = set(text.columns)
    is_numeric = [
        column not in text_names and not (is_unnamed(column) and np.isnan(values[:, index]).all())
        for index, column in enumerate(parsed.names)
    ]
    indices = np.flatnonzero(is_numeric)
    # A slice avoids a copy of the matrix.
    is_contiguous = len(indices) > 0 and indices[-1] - indices[0] + 1 == len(indices)
    return Table(
        name,
        values[:, indices[0] : indices[-1] + 1] if is_contiguous else values[:, indices],
        list(compress(parsed.names, is_numeric)) if layout.header else None,
        text[rows] if text_names else text,
        decimal_mark=parsed.decimal_mark,
    )
