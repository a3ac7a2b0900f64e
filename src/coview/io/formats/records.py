"""Checks on the raw records of a text table, for distinctions that the parsed frame has lost."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from coview.io.formats.layout import TableLayout, is_number, is_text
from coview.io.formats.line_selection import SelectedLines
from coview.io.names import format_count


def validate_records(name: str, lines: SelectedLines, layout: TableLayout) -> None:
    """Raise ValueError for a second table, or for a row whose cells would shift to other columns."""
    if second_table := _find_second_table(lines, layout):
        last_line = lines.content.rstrip(b"\n").count(b"\n") + 1
        start, header, end = lines.to_file_line_number(np.array([*second_table, last_line]))
        raise ValueError(
            f"{name} has a second table, whose header is line {header}. Read the first with "
            f"--skip-lines {name}={start}-{end}, or the second with --header-line {name}={header}"
        )
    for number, record in _iter_records(lines, layout):
        cell_count = re.sub(r'"[^"]*"', "", record).count(layout.separator) + 1
        if cell_count != layout.width and not _is_blank(record, layout):
            number = lines.to_file_line_number(number)
            raise ValueError(
                f"{name}, line {number}: {format_count(cell_count, 'cell')} in a table of "
                f"{format_count(layout.width, 'column')}. Complete the line, or skip it with "
                f"--skip-lines {name}={number}"
            )


def find_blank_records(lines: SelectedLines, layout: TableLayout) -> tuple[list[int], list[int]]:
    """Return the indices of the blank lines, and of the records that have one empty cell per column."""
    blank_lines: list[int] = []
    empty_rows: list[int] = []
    for index, (_, record) in enumerate(_iter_records(lines, layout)):
        if _is_blank(record, layout):
            is_row = record.count(layout.separator) + 1 == layout.width
            (empty_rows if is_row else blank_lines).append(index)
    return blank_lines, empty_rows


def _iter_records(lines: SelectedLines, layout: TableLayout) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text of each record. A quoted cell can span lines."""
    stream = enumerate(io.TextIOWrapper(io.BytesIO(lines.content), encoding="utf-8-sig"), 1)
    for number, line in islice(stream, layout.leading_line_count, None):
        parts = [line]
        quote_count = line.count('"')
        while quote_count % 2 and (following := next(stream, None)):
            parts.append(following[1])
            quote_count += following[1].count('"')
        yield number, "".join(parts)


def _is_blank(record: str, layout: TableLayout) -> bool:
    return not record.strip(f' \t\n"{layout.separator}')


def _find_second_table(lines: SelectedLines, layout: TableLayout) -> tuple[int, int] | None:
    """Find blank or title lines followed by a header and data; return their first line and the header's."""
    start = None
    headers: list[tuple[int, list[str]]] = []
    for number, record in _iter_records(lines, layout):
        text = record.rstrip(f" \t\n{layout.separator}")
        if layout.separator not in text and not is_number(text):
            start = start or number
        elif start:
            row = next(csv.reader([record], delimiter=layout.separator, skipinitialspace=True))
            numeric_indices = [index for index, cell in enumerate(row) if is_number(cell.strip())]
            if not numeric_indices or row == layout.header:
                headers.append((number, row))
                continue
            for header_line, header in headers:
                has_names = len(header) == len(row) and any(is_text(header[j]) for j in numeric_indices)
                if has_names or header == layout.header:
                    return start, header_line
            start = None
            headers = []
    return None
