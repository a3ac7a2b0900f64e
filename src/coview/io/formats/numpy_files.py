"""Readers for .npy files, directories of them, and .npz archives."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from coview.io.formats.named_arrays import UnreadableArray, from_named_arrays, to_matrix
from coview.io.lazy import LazyRows, stack_rows
from coview.io.location import SourceLocation
from coview.io.table import Table
from coview.runtime.reader_errors import wrap_reader_errors


def open_npy(path: Path) -> np.ndarray:
    """Memory-map a .npy file."""
    with wrap_reader_errors(path, "a .npy file of numbers"):
        return to_matrix(path, np.lib.format.open_memmap(path, mode="r"))


def open_npy_shards(paths: Sequence[Path]) -> LazyRows:
    """Open .npy files as one array."""

    def open_shard(path: Path) -> LazyRows:
        # Mapped again for each read, because thousands of open shards would exhaust the file descriptors.
        array = open_npy(path)
        return LazyRows(array.shape, array.dtype, lambda start, stop: open_npy(path)[start:stop])

    shards = [open_shard(path) for path in paths]
    for path, shard in zip(paths, shards, strict=True):
        if shard.shape[1:] != shards[0].shape[1:]:
            raise ValueError(
                f"{path} has rows of shape {shard.shape[1:]}, {paths[0]} of {shards[0].shape[1:]}."
            )
    return stack_rows(shards)


def read_npz(location: SourceLocation, text_columns: Sequence[str]) -> Table:
    """Read one array of a .npz file, or the matrix that `scipy.sparse.save_npz` wrote."""
    path = location.path
    with (
        path.open("rb") as file,
        wrap_reader_errors(path, "an .npz file"),
        np.lib.npyio.NpzFile(file) as archive,
    ):
        if {"format", "shape", "data"} <= set(archive):
            return Table(str(location), to_matrix(location, scipy.sparse.load_npz(path)))
        arrays = {key: _open_npz_array(archive, key) for key in archive}
        table = from_named_arrays(location, arrays, text_columns)
        return replace(table, values=table.values[:])


def _open_npz_array(archive: np.lib.npyio.NpzFile, key: str) -> Any:
    """Load a vector, but only the header of a matrix, which may be large and unused."""
    assert archive.zip is not None
    if f"{key}.npy" not in archive.zip.namelist():
        return UnreadableArray("is not an array", is_data_candidate=False)
    with archive.zip.open(f"{key}.npy") as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    is_matrix = len(shape) > 1
    if dtype.hasobject:
        return UnreadableArray("contains pickled objects. Save text with .astype(str)", is_matrix)
    return LazyRows(shape, dtype, lambda start, stop: archive[key][start:stop]) if is_matrix else archive[key]
