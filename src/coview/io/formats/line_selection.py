"""Selection of the lines of a text file that belong to its table."""

import csv
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from coview.io.cells import MISSING_TOKENS
from coview.io.formats.layout import SAMPLE_LINE_COUNT, is_number

_GEO_BEGIN_PATTERN = re.compile(rb"(?m)^!\w+_table_begin\W*?\n")
_GEO_END_PATTERN = re.compile(rb"\n!\w+_table_end")


@dataclass(frozen=True)
class TextOptions:
    """The parsing options of a text file or a sheet; see `read_table`."""

    header_line: int | None = None
    skip_lines: Collection[int] = ()
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"The decimal mark must be '.' or ','; got {self.decimal!r}.")
        if (self.header_line or 0) < 0 or min(self.skip_lines, default=1) < 1:
            raise ValueError("Lines are counted from 1 in header_line and skip_lines.")
        if self.header_line in self.skip_lines:
            raise ValueError(f"Line {self.header_line} cannot be both the header and skipped.")


@dataclass(frozen=True)
class SelectedLines:
    """The content of a file after removing some lines, and the sorted numbers of those lines."""

    content: bytes
    removed_line_numbers: tuple[int, ...] = ()

    def to_file_line_number(self, number: Any) -> Any:
        """Map a line number in `content`, or an array of them, to the line number in the file."""
        successors = np.array(self.removed_line_numbers) - np.arange(len(self.removed_line_numbers))
        return number + np.searchsorted(successors, number, side="right")


def select_table_lines(name: str, content: bytes, options: TextOptions) -> SelectedLines:
    """Apply `header_line`, `skip_lines` and the table markers of a GEO file."""
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    first_line = options.header_line or 1
    if content[:1] in b"!^" and (begin := _GEO_BEGIN_PATTERN.search(content)):
        end = _GEO_END_PATTERN.search(content, begin.end() - 1)
        if not end:
            raise ValueError(f"{name} is truncated: the table_end line is missing.")
        if _GEO_BEGIN_PATTERN.search(content, end.end()):
            raise ValueError(f"{name} contains several tables. Use GEO's series matrix file, which has one.")
        content = content[: end.start() + 1]
        first_line = options.header_line or content.count(b"\n", 0, begin.end()) + 1
    if first_line == 1 and not options.skip_lines:
        return SelectedLines(content)
    last_line = max([first_line, *options.skip_lines])
    lines = content.split(b"\n", min(last_line, len(content)))
    if last_line > len(lines):
        raise ValueError(f"{name} has no line {last_line:,}.")
    removed = {*range(1, first_line), *options.skip_lines}
    content = b"\n".join(line for number, line in enumerate(lines, 1) if number not in removed)
    return SelectedLines(content, tuple(sorted(removed)))


def find_footer_offset(content: bytes, separator: str, width: int) -> int | None:
    """Return the byte offset of the comments or free text below a table of `width` columns."""
    footer_offset = None
    line_end = len(content)
    has_footer = False
    # A line that could be an incomplete row belongs to the footer only if a blank line is above it.
    is_ambiguous = False
    for _ in range(SAMPLE_LINE_COUNT):
        line_start = content.rfind(b"\n", 0, line_end) + 1
        if not line_start:
            break
        line = content[line_start:line_end].decode()
        line_end = line_start - 1
        if line.strip(f" \t{separator}"):
            is_footer = _is_footer_line(line, separator, width)
            if is_footer is False:
                break
            has_footer = True
            is_ambiguous |= is_footer is None
        else:
            is_ambiguous = False
        if has_footer and not is_ambiguous:
            footer_offset = line_start
    return footer_offset


def _is_footer_line(line: str, separator: str, width: int) -> bool | None:
    """Return True for a comment or free text, False for a data row, and None if it could be either."""
    if line.count('"') % 2 or line.strip() in MISSING_TOKENS:
        return False
    row = next(csv.reader([line], delimiter=separator))
    values = [cell.strip() for cell in row if cell.strip()]
    has_numbers = any(is_number(cell) or cell in MISSING_TOKENS for cell in values)
    is_short = separator != " " and bool(row[0]) and (len(row) < width or len(values) == 1 < width)
    if line[0] in "#!*" and (is_short or not has_numbers or line[1:2] == " "):
        return True
    has_label = re.search(r"[^\W\d]:(\s|$)", row[0]) is not None
    if not is_short or (has_numbers and not has_label):
        return False
    is_sentence = len(row) < width and " " in row[0].strip()
    return True if has_label or is_sentence else None
