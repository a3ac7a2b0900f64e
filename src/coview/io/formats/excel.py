"""Reader for spreadsheets. A sheet is rendered as text, to share the layout detection of CSV files."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from coview.io.formats.delimited import parse_delimited
from coview.io.formats.line_selection import TextOptions
from coview.io.location import SourceLocation
from coview.io.table import Table
from coview.runtime.optional_dependencies import import_optional_dependency


def read_sheet(location: SourceLocation, text_columns: Sequence[str], options: TextOptions) -> Table:
    """Read the named sheet, or the only one that has rows of numbers."""
    fastexcel = import_optional_dependency("fastexcel", location.path)
    try:
        workbook = fastexcel.read_excel(location.path)
        names = workbook.sheet_names
        candidates = None
        if location.part is None and len(names) > 1:
            candidates = [name for name in names if _count_numeric_rows(workbook, name) > 1]
        sheet = location.select_part("sheet", names, candidates)
        strings, floats, booleans = (
            workbook.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype).to_polars()
            for dtype in ("string", "float", "boolean")
        )
    except fastexcel.FastExcelError as error:
        raise ValueError(f"{location.path} is not a workbook: {str(error).splitlines()[0]}") from None
    # fastexcel converts numeric-looking text to a float, but never to a boolean. Integers are rendered
    # exactly and have no decimal mark, so they can be parsed as text, which detects IDs.
    is_numeric = booleans.select(pl.all().is_not_null()).to_numpy()
    values = floats.to_numpy()
    numeric_cells = np.where(is_numeric & (values != values.round()), values, np.nan)
    text = pl.DataFrame([_render_column(*pair) for pair in zip(strings, floats, strict=True)])
    content = text.write_csv(include_header=False, separator="\t").encode()
    # Empty rows above the first value are not rows of missing values.
    stripped = content.lstrip(b"\t\n")
    top_row_count = content.count(b"\n", 0, len(content) - len(stripped))
    content = content.replace(b"\t" * (text.width - 1) + b"\n", b"\n", top_row_count)
    return parse_delimited(str(location), content, text_columns, options, numeric_cells)


def _count_numeric_rows(workbook: Any, sheet: str) -> int:
    numbers = workbook.load_sheet(sheet, header_row=None, n_rows=100, dtypes="float").to_polars()
    return int(np.isfinite(numbers.to_numpy()).any(axis=1).sum())


def _render_column(strings: pl.Series, floats: pl.Series) -> pl.Series:
    """Render each cell on one line. `strings` keeps 00042 but rounds to nine decimals, unlike `floats`."""
    is_rounded = (strings.cast(pl.Float64, strict=False) != floats).fill_null(False)
    # An apostrophe that is part of the text must survive `unescape_formulas`.
    text = strings.str.replace(r"^('+[=+@-])", "'${1}").str.replace_all(r"[\r\n]+", " ")
    return floats.cast(pl.String).zip_with(is_rounded, text)
