"""`read_table`: selects the reader for a file's format."""

import bz2
import gzip
import json
import lzma
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from coview.data.column_names import format_list
from coview.io.formats import numpy_files, single_cell, tenx
from coview.io.formats.delimited import parse_delimited
from coview.io.formats.excel import read_sheet
from coview.io.formats.hdf5 import read_hdf5
from coview.io.formats.line_selection import TextOptions
from coview.io.formats.matlab import read_mat
from coview.io.formats.parquet import read_parquet
from coview.io.lazy import has_sparse_rows
from coview.io.location import SourceLocation
from coview.io.table import Table
from coview.runtime.atomic import register_input
from coview.runtime.limits import BLOCK_VALUES
from coview.runtime.reader_errors import wrap_reader_errors

_PARQUET_SUFFIXES = (".parquet", ".pq")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_TEXT_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat", ""), bytes),
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
_CONTAINER_READERS: dict[str, Callable[[SourceLocation, Sequence[str]], Table]] = {
    **dict.fromkeys(_HDF5_SUFFIXES, read_hdf5),
    **dict.fromkeys((".h5ad", ".h5mu"), single_cell.read_anndata),
    ".mat": read_mat,
    ".npz": numpy_files.read_npz,
}


def read_table(
    source: str | Path,
    *,
    text_columns: Sequence[str] = (),
    transpose: bool = False,
    encoding: str | None = None,
    header_line: int | None = None,
    skip_lines: Collection[int] = (),
    decimal: str | None = None,
) -> Table:
    """Read a file, a 10x directory, or a directory of .npy or Parquet shards.

    Args:
        source: The path. `FILE::PART` selects a sheet, array, dataset, layer or modality inside the file.
        text_columns: Columns to keep as text even if they are numeric. Columns named like IDs always are.
        transpose: Whether the file has one sample per column.
        encoding: The encoding of a text file that is not UTF-8 and has no byte-order mark, such as "cp1252".
        header_line: The line of a text file or sheet with the column names, counted from 1; 0 for none.
        skip_lines: Lines to skip, counted from 1.
        decimal: The decimal mark, "." or ",", of a text file or of a sheet's text cells.
    """
    location = _register_source(source)
    options = TextOptions(header_line, skip_lines, decimal)
    try:
        table = _read_by_format(location, text_columns, encoding, options)
    except (EOFError, NotImplementedError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{location.path} is damaged or truncated: {error}") from None
    if not len(table):
        raise ValueError(f"{location} has no rows of data.")
    is_small = math.prod(table.values.shape) <= BLOCK_VALUES
    if is_small and not (table.is_in_memory or has_sparse_rows(table.values)):
        with wrap_reader_errors(location.path, "readable"):
            table = replace(table, values=np.array(table.values[:]))
    for name, reason in table.unreadable_ids.items():
        table = table.with_note(f"did not use {name!r}, which {reason}.")
    return table.to_transposed() if transpose else table


def list_view_sources(source: str | Path) -> list[str]:
    """List a source's views: a 10x matrix's feature types, a MuData file's modalities, or the source."""
    path, part = _register_source(source)
    parts = []
    if part is None and path.exists():
        if path.suffix.lower() == ".h5mu":
            parts = single_cell.list_modalities(path)
        elif _is_tenx(path):
            parts = tenx.list_feature_types(path)
    return [f"{source}::{name}" for name in parts] or [str(source)]


def _register_source(source: str | Path) -> SourceLocation:
    """Parse a source and protect its file, or all of its directory, from being overwritten."""
    location = SourceLocation.parse(source)
    register_input(location.path)
    return location


def _is_tenx(path: Path) -> bool:
    return (path.is_dir() or path.suffix.lower() in _HDF5_SUFFIXES) and tenx.is_tenx(path)


def _read_by_format(
    location: SourceLocation, text_columns: Sequence[str], encoding: str | None, options: TextOptions
) -> Table:
    path = location.path
    suffix = path.suffix.lower()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if _is_tenx(path):
        return tenx.read_tenx(location)
    if suffix in _SPREADSHEET_SUFFIXES:
        return read_sheet(location, text_columns, options)
    if suffix in _CONTAINER_READERS:
        return _CONTAINER_READERS[suffix](location, text_columns)
    if location.part is not None and suffix != ".zip":
        raise ValueError(f"{path} contains one table only; remove ::{location.part}.")
    if path.is_dir():
        return _read_shards(path, text_columns)
    if suffix in _PARQUET_SUFFIXES:
        return read_parquet(str(path), [path], text_columns)
    if suffix == ".npy":
        return Table(str(location), numpy_files.open_npy(path))
    content = _to_utf8(location, _read_text_bytes(location, suffix), encoding)
    return parse_delimited(str(location), content, text_columns, options)


def _to_utf8(location: SourceLocation, content: bytes, encoding: str | None) -> bytes:
    # The standard library's byte-order mark reader; it returns "utf-8" if there is none.
    bom_encoding = json.detect_encoding(content)
    if bom_encoding != "utf-8":
        encoding = bom_encoding
    try:
        return content if encoding is None else content.decode(encoding).encode()
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{location} cannot be read as {encoding}: {error}") from None


def _read_text_bytes(location: SourceLocation, suffix: str) -> bytes:
    if suffix == ".zip":
        with zipfile.ZipFile(location.path) as archive:
            names = [name for name in archive.namelist() if not re.search(r"^__MACOSX/|/$", name)]
            return archive.read(location.select_part("file", names))
    if suffix not in _TEXT_DECOMPRESSORS:
        supported = [*_TEXT_DECOMPRESSORS, *_CONTAINER_READERS, *_PARQUET_SUFFIXES, *_SPREADSHEET_SUFFIXES]
        listing = " ".join(sorted([*supported, ".npy", ".zip"])).strip()
        raise ValueError(f"{location.path} has an unsupported file extension; coview reads {listing}.")
    content = location.path.read_bytes()
    try:
        return _TEXT_DECOMPRESSORS[suffix](content)
    except (OSError, ValueError) as error:
        raise EOFError(error) from None


def _read_shards(directory: Path, text_columns: Sequence[str]) -> Table:
    paths = list(_iter_shard_files(directory))
    npy_paths = [path for path in paths if path.suffix.lower() == ".npy"]
    parquet_paths = [path for path in paths if path.suffix.lower() in _PARQUET_SUFFIXES]
    if bool(npy_paths) == bool(parquet_paths):
        raise ValueError(f"The directory {directory} must contain shards of one kind, .npy or .parquet.")
    if npy_paths:
        table = Table(str(directory), numpy_files.open_npy_shards(npy_paths))
    else:
        table = read_parquet(str(directory), parquet_paths, text_columns)
    ignored = [str(path.relative_to(directory)) for path in sorted(set(paths) - {*npy_paths, *parquet_paths})]
    return table.with_note(f"read the shards, and not {format_list(ignored)}.") if ignored else table


def _iter_shard_files(directory: Path) -> Iterator[Path]:
    """Yield a directory's entries in natural order, descending into partitions such as site=north."""

    def get_sort_key(path: Path) -> list[str | int]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]

    for path in sorted(directory.iterdir(), key=get_sort_key):
        if path.is_dir() and "=" in path.name:
            yield from _iter_shard_files(path)
        elif path.name[0] not in "._":
            yield path
