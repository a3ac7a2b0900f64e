"""Writing result tables block by block, with the ID columns first."""

import gzip
import io
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl

from coview.data.column_names import deduplicate_names
from coview.io.cells import escape_formulas
from coview.io.names import is_unnamed
from coview.runtime.atomic import write_atomically
from coview.runtime.optional_dependencies import import_optional_dependency


def write_table(
    path: str | Path | None, values: Any, *, columns: Sequence[str] | None = None, ids: Any = None
) -> None:
    """Write a matrix as CSV or TSV (also .gz), Parquet, Excel or .npy, according to the file extension.

    Args:
        path: The output file, which is replaced atomically. None writes CSV to standard output.
        values: The matrix, one row per sample.
        columns: The column names; by default column_1, column_2 and so on.
        ids: One ID per row, or the `ids` of a table. A .npy file stores no IDs.
    """
    write_blocks(path, [np.asarray(values)], columns=columns, ids=ids)


def write_blocks(
    path: str | Path | None,
    blocks: Iterable[np.ndarray],
    *,
    columns: Sequence[str] | None = None,
    ids: Any = None,
) -> None:
    """Like `write_table`, for consecutive blocks of rows that need not fit in memory together."""
    if path is not None and get_output_format(path) == ".npy":
        with write_atomically(path) as temp_path:
            _write_npy(temp_path, iter(blocks))
        return
    if ids is not None and not isinstance(ids, pl.DataFrame):
        ids = pl.DataFrame({"id": [str(row_id) for row_id in ids]})
    write_frames(path, _convert_blocks_to_frames(blocks, columns, ids))


def write_frames(path: str | Path | None, frames: Iterable[pl.DataFrame]) -> None:
    """Write consecutive frames as one table. Text is escaped so that no spreadsheet runs it as a formula."""
    if path is None:
        _write_delimited_stream(sys.stdout, frames, ",")
        return
    extension = get_output_format(path)
    if extension == ".npy":
        raise ValueError(f"{path} cannot hold text; write a .csv, .parquet or .xlsx file.")
    with write_atomically(path) as temp_path:
        _WRITERS[extension](temp_path, frames)


def get_output_format(path: str | Path) -> str:
    """The file extension that selects the writer; raises ValueError if it is unsupported."""
    extensions = [*_WRITERS, ".npy"]
    for extension in extensions:
        if str(path).lower().endswith(extension):
            return extension
    raise ValueError(f"Cannot write {path}: its name must end in one of {' '.join(extensions)}.")


def prepend_id_columns(ids: pl.DataFrame | None, frame: pl.DataFrame, prefix: str = "") -> pl.DataFrame:
    """Put the ID columns, with `prefix` before their names, in front of a result.

    This is the one rule for name collisions in output tables: result columns keep their names, and an ID
    column gets the suffix `_id`. Letter case is ignored, as in spreadsheets and SQL.
    """
    if ids is None:
        return frame
    used_names = {name.casefold() for name in frame.columns}
    id_columns = []
    for column in ids:
        name = prefix + ("id" if is_unnamed(column.name) else column.name)
        while name.casefold() in used_names:
            name += "_id"
        used_names.add(name.casefold())
        id_columns.append(column.alias(name))
    return pl.DataFrame(id_columns).hstack(frame)


def _convert_blocks_to_frames(
    blocks: Iterable[np.ndarray], columns: Sequence[str] | None, ids: pl.DataFrame | None
) -> Iterator[pl.DataFrame]:
    row_count = 0
    for block in blocks:
        matrix = block.reshape(len(block), -1)
        names = [f"column_{j + 1}" for j in range(matrix.shape[1])] if columns is None else columns
        if len(names) != matrix.shape[1]:
            raise ValueError(f"There are {len(names)} names for {matrix.shape[1]} columns.")
        block_ids = None if ids is None else ids.slice(row_count, len(block))
        row_count += len(block)
        if ids is not None and row_count > len(ids):
            break
        yield prepend_id_columns(block_ids, pl.DataFrame(matrix, deduplicate_names(names), orient="row"))
    if ids is not None and row_count != len(ids):
        raise ValueError(f"There are {len(ids)} IDs, which is not the number of rows.")


def _write_delimited_stream(file: IO[str], frames: Iterable[pl.DataFrame], separator: str) -> None:
    for index, frame in enumerate(frames):
        text = frame.select(pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String))
        frame = frame.with_columns(map(escape_formulas, text))
        frame.columns = escape_formulas(pl.Series(frame.columns)).to_list()
        file.write(frame.write_csv(include_header=index == 0, separator=separator))


def _write_delimited_file(path: Path, frames: Iterable[pl.DataFrame], separator: str) -> None:
    opener: Callable[..., Any] = partial(gzip.open, compresslevel=4) if path.suffix.lower() == ".gz" else open
    with opener(path, "wt", encoding="utf-8", newline="") as file:
        _write_delimited_stream(file, frames, separator)


def _write_parquet(path: Path, frames: Iterable[pl.DataFrame]) -> None:
    # `remove_stale_temp_files` recognizes the directory of a killed writer by this file.
    path.touch()
    # Polars cannot append to a Parquet file, but it can stream several files into one.
    part_paths = []
    try:
        for index, frame in enumerate(frames):
            part_paths.append(path.with_name(f"{index}.part"))
            frame.write_parquet(part_paths[-1], compression="uncompressed", statistics=False)
        pl.scan_parquet(part_paths, glob=False).sink_parquet(path)
    except pl.exceptions.PolarsError as error:
        raise OSError(f"Cannot write {path.name}: {error}") from error


def _write_workbook(path: Path, frames: Iterable[pl.DataFrame]) -> None:
    xlsxwriter = import_optional_dependency("xlsxwriter", path.name)
    options = {"constant_memory": True, "tmpdir": path.parent, "nan_inf_to_errors": True, "use_zip64": True}
    # After a failed write XlsxWriter leaves its archive open; one in memory closes without a second error.
    archive = io.BytesIO()
    workbook = xlsxwriter.Workbook(archive, options)
    with path.open("wb") as file:
        sheet = workbook.add_worksheet()
        # By default XlsxWriter turns some strings into formulas and hyperlinks.
        sheet.add_write_handler(str, _write_text_cell)
        row_count = 0
        for frame in frames:
            if row_count + frame.height >= sheet.xls_rowmax or frame.width > sheet.xls_colmax:
                raise ValueError(
                    f"A sheet holds {sheet.xls_rowmax - 1:,} rows of {sheet.xls_colmax:,} columns; "
                    "write a .csv file."
                )
            if not row_count:
                sheet.write_row(0, 0, frame.columns)
            for row in frame.iter_rows():
                row_count += 1
                sheet.write_row(row_count, 0, row)
        try:
            workbook.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            traceback.clear_frames(error.args[0].__traceback__)
            raise error.args[0] from None
        file.write(archive.getbuffer())


def _write_text_cell(sheet: Any, row: int, column: int, text: str, *_: Any) -> int:
    if text.startswith("<r>") and text.endswith("</r>"):
        # XlsxWriter takes such a string for rich-text XML and would not escape it.
        return sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    if len(text) > sheet.xls_strmax:
        # `write_row` would silently skip the rest of the row.
        raise ValueError(
            f"A cell holds {sheet.xls_strmax:,} characters, not {len(text):,}; write a .csv file."
        )
    return sheet.write_string(row, column, text)


def _write_npy(path: Path, blocks: Iterator[np.ndarray]) -> None:
    first = next(blocks)
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": first.shape}
    with path.open("wb") as file:
        # NumPy pads the header so that the first axis can grow without moving the data.
        np.lib.format.write_array_header_1_0(file, header)
        row_count = 0
        for block in chain([first], blocks):
            file.write(np.ascontiguousarray(block, first.dtype).data)
            row_count += len(block)
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, header | {"shape": (row_count, *first.shape[1:])})


_WRITERS: dict[str, Callable[[Path, Iterable[pl.DataFrame]], None]] = {
    **dict.fromkeys((".csv", ".csv.gz"), partial(_write_delimited_file, separator=",")),
    **dict.fromkeys((".tsv", ".tsv.gz", ".txt"), partial(_write_delimited_file, separator="\t")),
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}
