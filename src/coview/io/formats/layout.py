"""Detection of a text table's delimiter, header and preamble from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import polars as pl

from coview.io.cells import MISSING_TOKENS, parse_amounts
from coview.io.names import is_feature_header, is_id_name

#: The number of lines inspected at each end of a file.
SAMPLE_LINE_COUNT = 100
_SAMPLE_BYTE_COUNT = 2**21
_MAX_SAMPLE_CHARACTERS = 4000
_MAX_SAMPLE_COLUMNS = 200
_MAX_HEADER_ROWS = 6
# Earlier ones win ties, since commas also occur inside numbers. A space is the fallback.
_SEPARATORS = "\t;,|"
_NUMBER_PATTERN = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?|(?i:[+-]?inf|true|false)")
_UNITS_LABEL_PATTERN = re.compile(r"(?i)\W*(units?|types?)\b")
_MEASUREMENT_PATTERN = re.compile(r"(?i)([<>~≤≥]=?|about|ca\.?|approx\.?)?\s*[+-]?[\d.,]*\d\s*[^\d\s]{0,5}")


@dataclass(frozen=True)
class TableLayout:
    """The parameters for parsing a text file.

    Attributes:
        separator: The delimiter; a space stands for any run of spaces.
        header: One cell per column, or None if the file starts with data.
        leading_line_count: The number of lines before the first data row.
        sample_rows: The first data rows that are not blank.
        extra_header_lines: The line numbers of further header rows, such as units or survey questions.
    """

    separator: str
    header: list[str] | None
    leading_line_count: int
    sample_rows: list[list[str]]
    extra_header_lines: Sequence[int] = ()

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.header or self.sample_rows[0])


def detect_layout(content: bytes, has_header: bool | None = None) -> TableLayout | None:
    """Infer the layout, or return None if there is no data row. `has_header` refers to the first line."""
    lines = _read_sample_lines(content)
    comment_count = next((index for index, line in enumerate(lines) if line.strip() and line[0] != "#"), 0)
    if comment_count and has_header is None:
        layout = _infer_layout(["\n"] * comment_count + lines[comment_count:], None)
        if layout and layout.header and sum(map(is_text, layout.header)) > 1:
            numeric_indices = _find_numeric_columns(
                min(layout.width, _MAX_SAMPLE_COLUMNS), layout.sample_rows
            )
            if any(is_text(layout.header[index].strip()) for index in numeric_indices):
                return layout
        # The header may be one of the last comments, as `#OTU ID` is.
        lines = ["\n" if index < comment_count - 3 else line for index, line in enumerate(lines)]
    return _infer_layout(lines, has_header)


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, with either decimal mark."""
    return _NUMBER_PATTERN.fullmatch(cell) is not None


def is_text(cell: str) -> bool:
    """Return whether a cell is neither a number nor a missing-value token."""
    return cell not in MISSING_TOKENS and not is_number(cell)


def _read_sample_lines(content: bytes) -> list[str]:
    """Return the leading comments and the first lines after them."""
    stream = io.BytesIO(content)
    lines: list[str] = []
    comment_count = 0
    for line in stream:
        lines.append(line.decode("utf-8-sig"))
        if comment_count == len(lines) - 1 < SAMPLE_LINE_COUNT**2 and lines[-1].startswith("#"):
            comment_count += 1
        limit = SAMPLE_LINE_COUNT if stream.tell() < _SAMPLE_BYTE_COUNT else 2 * _MAX_HEADER_ROWS
        if len(lines) - comment_count >= limit:
            break
    return lines


def _infer_layout(lines: Sequence[str], has_header: bool | None) -> TableLayout | None:
    separator = _detect_separator(lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, row_starts, blank_rows = [], [], {}
    start = 0
    for row in reader:
        if not any(cell.strip() for cell in row):
            blank_rows[start] = row
        elif not row[0].startswith("sep="):
            rows.append(row[:-1] if separator == " " and not row[-1] else row)
            row_starts.append(start)
        start = reader.line_num
    if not rows:
        return None
    length_counts = Counter(map(len, reversed(rows)))
    width = max(length_counts, key=lambda length: (length_counts[length], length > 1))
    sample = _replace_amounts([[cell.strip() for cell in row[:_MAX_SAMPLE_COLUMNS]] for row in rows])

    top = _find_first_table_row(sample) if has_header is None else 0
    header_indices = range(top, top + _count_header_rows(sample[top:]))
    names_index = top
    if has_header is None:
        first, below = sample[top], sample[top + 1 :]
        # A label followed by numbers is an incomplete data row, not R's header without the row names' cell.
        is_data = is_text(first[0]) and len(first) > 1 and not any(map(is_text, first[1:]))
        is_r_header = len(rows[top]) == width - 1 and not is_data and _has_row_names(below)
        has_header = is_r_header or _is_header(first, below)
        # The headings of column groups repeat, while column names are distinct.
        names_index = next((index for index in header_indices if 2 * len(set(rows[index])) > width), top)
    data_index = header_indices.stop if has_header else top
    if data_index == len(rows):
        return None

    # Rows of empty cells before the first value are data rows. With one column, so is a blank line.
    previous_start = row_starts[data_index - 1] if data_index else -1
    data_start = row_starts[data_index]
    for start, row in blank_rows.items():
        if start > previous_start and (len(row) == width or (has_header and width == 1)):
            data_start = min(data_start, start)
    if not has_header:
        return TableLayout(separator, None, data_start, rows[top:])
    header = _align_header(rows[names_index], rows[data_index:], width)
    extra_lines = [row_starts[index] + 1 for index in header_indices if index != names_index]
    return TableLayout(separator, header, data_start, rows[data_index:], extra_lines)


def _align_header(header: list[str], rows: list[list[str]], width: int) -> list[str]:
    if len(header) == width - 1 and any(row[-1].strip() for row in rows):
        header = ["", *header]  # R omits the cell above the row names.
    elif header[0].startswith("#"):
        header = header[1:] if len(header) > width else [header[0].lstrip("#"), *header[1:]]
    while len(header) > width and not header[-1].strip():
        header = header[:-1]
    return header + [""] * (width - len(header))


def _replace_amounts(rows: list[list[str]]) -> list[list[str]]:
    """Replace percentages and currency amounts with a plain number, so that they count as numeric."""

    def find_amounts(cells: list[str]) -> pl.Series:
        return parse_amounts(pl.Series(cells, dtype=pl.String))[1].is_not_null().arg_true()

    for column in find_amounts(rows[len(rows) // 2]):
        long_rows = [row for row in rows if column < len(row)]
        for index in find_amounts([row[column] for row in long_rows]):
            long_rows[index][column] = "1.5"
    return rows


def _detect_separator(lines: Sequence[str]) -> str:
    sample = [line[:_MAX_SAMPLE_CHARACTERS] for line in lines if line.strip()]
    number_counts = {}
    for separator in _SEPARATORS + " ":
        rows = list(csv.reader(sample, delimiter=separator, skipinitialspace=True))
        if 2 * sum(len(row) > 1 for row in rows) <= len(rows):
            continue
        # The header must be split too, or one column of decimal commas would be read as two.
        has_text = any(len(row) > 1 and is_text(row[1].strip()) for row in rows)
        if separator != "\t" and not has_text and len(rows[0]) == 1 and rows[0][0][:1] != "#":
            is_r_table = _has_row_names(rows[1:]) and all(len(row) == 2 for row in rows[1:])
            if not is_r_table or re.fullmatch(r"\d+(,\d+| \d{3})", sample[-1].strip()):
                continue
        number_counts[separator] = sum(is_number(cell.strip(" %$€£¥")) for row in rows for cell in row)
    is_space_separated = " " in number_counts and number_counts.pop(" ") >= len(sample) - 1
    return max(number_counts, key=number_counts.__getitem__, default=" " if is_space_separated else "\t")


def _find_first_table_row(rows: list[list[str]]) -> int:
    """Return the index of the first row that spans the table, after titles and column group headings."""
    columns = {index for row in rows[len(rows) // 2 :] for index, cell in enumerate(row) if cell}
    # The first column is no evidence: titles fill it, and headers often leave it empty.
    columns -= {min(columns)}
    cell_counts = [sum(index < len(row) and row[index] != "" for index in columns) for row in rows]
    for index, (row, next_row) in enumerate(pairwise(rows)):
        next_is_header = cell_counts[index + 1] > cell_counts[index] and all(
            map(is_text, filter(None, next_row))
        )
        if not any(map(is_text, row)) and not (next_is_header and len(row) < len(next_row)):
            return index
        is_r_header = len(row) == len(next_row) - 1 and (len(row) > 1 or _has_row_names(rows[index + 1 :]))
        if 2 * (cell_counts[index] + is_r_header) >= len(columns) and not next_is_header:
            return index
    return 0


def _find_numeric_columns(width: int, rows: list[list[str]]) -> list[int]:
    counts = Counter(index for row in rows for index, cell in enumerate(row[:width]) if is_number(cell))
    return sorted(index for index, count in counts.items() if 2 * count >= len(rows))


def _has_row_names(rows: list[list[str]]) -> bool:
    """Return whether the first cells are R's row names: distinct text, or 1, 2, 3."""
    names = [row[0].strip() for row in rows if row]
    if len(set(names)) < max(len(names), 2):
        return False
    return all(map(is_text, names)) or all(name.lstrip("0") == str(i) for i, name in enumerate(names, 1))


def _count_header_rows(rows: list[list[str]]) -> int:
    """Count the first row and the following ones that have text in the numeric columns."""
    body = rows[max(1, len(rows) // 2) :]
    numeric_indices = _find_numeric_columns(max(map(len, rows)), body)
    id_templates = {re.sub(r"\d+", "0", row[0]) for row in body if re.search(r"\d", row[0])}
    limit = max(1, min(_MAX_HEADER_ROWS, len(rows) - 1))
    for index, row in enumerate(rows[1:limit], 1):
        cells = {j: row[j] for j in numeric_indices if j < len(row) and row[j] not in MISSING_TOKENS}
        if set(filter(None, row)) == {"-"}:
            continue  # The units of dimensionless columns.
        if not cells and index > 1 and not rows[0][0]:
            continue  # Below a multi-level header, pandas writes the index name in a separate row.
        is_measurement = 2 * sum(
            bool(_MEASUREMENT_PATTERN.fullmatch(cell)) for cell in cells.values()
        ) >= len(cells)
        if (
            is_measurement
            or any(map(is_number, cells.values()))
            or re.sub(r"\d+", "0", row[0]) in id_templates
        ):
            return index
        # A word that recurs further down, or fills every column, is a placeholder in a data row.
        recurs = any(later[j : j + 1] == [cell] for j, cell in cells.items() for later in rows[index + 1 :])
        has_id = (
            row[0] not in MISSING_TOKENS
            and 0 not in numeric_indices
            and row[0][0] != "#"
            and not _UNITS_LABEL_PATTERN.match(row[0])
            and (" " not in row[0] or any(" " in later[0] for later in body))
        )
        if recurs or (len(set(cells.values())) == 1 and (has_id or len(rows[0]) == 1)):
            return index
    return limit


def _is_header(first: list[str], below: list[list[str]]) -> bool:
    if not below:
        return not all(map(is_number, first))
    indices = _find_numeric_columns(len(first), below)
    if not indices or any(is_text(first[index]) for index in indices):
        return True
    if is_id_name(first[0]) or is_feature_header(first[0]) or (not first[0] and all(row[0] for row in below)):
        return True
    # Column names may be numbers: positions, wavelengths, years or sample numbers.
    is_digits = all(first[index].isdigit() for index in indices)
    try:
        names, *data = (
            [float(row[index].replace(",", ".")) for index in indices] for row in [first, *below[:10]]
        )
    except (ValueError, IndexError):
        return 0 not in indices and len(indices) > 3 and is_digits
    if is_digits and len(set(names)) == len(names):
        has_fractions = 2 * sum(not value.is_integer() for row in data for value in row) > len(data) * len(
            names
        )
        heads_ids = first[0].isalpha() and all(is_text(row[0]) and re.search(r"\d", row[0]) for row in below)
        is_range = names == list(range(len(names)))
        if (heads_ids and len(names) > 2) or sum([is_range, has_fractions, len(names) > 3]) >= 2:
            return True
    return len(names) >= 10 and _is_monotonic(names) and not any(map(_is_monotonic, data))


def _is_monotonic(values: list[float]) -> bool:
    return all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values))
