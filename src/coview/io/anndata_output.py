"""Writing AnnData and MuData files: features into a copy of the input, and predictions as `X`."""

import io
import math
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from coview.data.column_names import deduplicate_names
from coview.io.formats.hdf5 import open_hdf5
from coview.io.formats.single_cell import find_anndata_group
from coview.io.lazy import has_sparse_rows, iter_block_slices
from coview.io.location import SourceLocation
from coview.io.pairing.id_normalization import build_row_keys
from coview.io.table import Table
from coview.runtime.atomic import write_atomically
from coview.runtime.optional_dependencies import import_optional_dependency

ANNDATA_SUFFIXES = (".h5ad", ".h5mu")
FEATURES_KEY = "X_coview"
CLUSTERS_KEY = "coview_cluster"
_ANNDATA_ELEMENTS = ("X", "obs", "var", "obsm", "varm", "obsp", "varp", "layers", "uns", "raw")


def check_anndata_output(path: Path, source: str) -> None:
    """Raise before any work is done if `source` cannot be copied to `path`."""
    import_optional_dependency("anndata.io", path)
    if path.suffix.lower() == ".h5mu" and SourceLocation.parse(source).path.suffix.lower() != ".h5mu":
        raise ValueError(f"Cannot write {path}: only a .h5mu file is copied as one. Write a .h5ad file.")


def write_anndata_features(
    path: Path,
    table: Table,
    ids: pl.DataFrame | None,
    features: np.ndarray,
    clusters: np.ndarray | None = None,
) -> None:
    """Write a copy of the table's file with the features in `obsm["X_coview"]`.

    Args:
        path: A .h5ad file, or a .h5mu file if the table was read from one.
        table: The input with all its columns, and one row per row of `features`.
        ids: The row IDs, for an input that is not AnnData.
        features: The embedding.
        clusters: A cluster number per row, from 1, for `obs["coview_cluster"]`; 0 or None if missing.
    """
    check_anndata_output(path, table.name)
    import pandas as pd
    from anndata.io import write_elem

    source = SourceLocation.parse(table.name)
    with write_atomically(path) as temp_path:
        if source.path.suffix.lower() in ANNDATA_SUFFIXES and not table.samples_in_columns:
            group_name = _copy_source_file(source, temp_path)
        else:
            _write_table_as_anndata(table, ids, temp_path)
            group_name = "/"
        with _open_hdf5_output(temp_path, "r+") as (file, _):
            group = file[group_name]
            if "obsm" not in group:
                write_elem(group, "obsm", {})
            write_elem(group["obsm"], FEATURES_KEY, features)
            if clusters is not None:
                obs = group["obs"]
                write_elem(obs, CLUSTERS_KEY, pd.Categorical([number or None for number in clusters]))
                obs.attrs["column-order"] = list(dict.fromkeys([*obs.attrs["column-order"], CLUSTERS_KEY]))


def write_anndata_predictions(
    path: Path, table: Table, blocks: Iterable[np.ndarray], columns: Sequence[str] | None, column_count: int
) -> None:
    """Write a .h5ad file whose `X` consists of `blocks` and whose `obs` has the table's IDs."""
    with write_atomically(path) as temp_path, _open_hdf5_output(temp_path, "w") as (file, raise_if_failed):
        _write_obs_and_var(file, table, table.ids, columns or range(column_count))
        _write_dense_matrix(file, (len(table), column_count), blocks, raise_if_failed)


class _DeferredErrorFile(io.FileIO):
    """A file that records the first write error instead of raising it, and discards later writes.

    After a failed write HDF5 cannot close its file, and crashes the process at exit.
    """

    error: OSError | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        size = len(remaining)
        try:
            while remaining and self.error is None:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return self.tell()

    def readinto(self, buffer: Any) -> int:
        # h5py ignores a short read, but HDF5 expects zeros beyond the end of the file.
        target = np.frombuffer(buffer, np.uint8)
        target[super().readinto(buffer) :] = 0
        return len(target)

    def raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error


@contextmanager
def _open_hdf5_output(path: Path, mode: str) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Yield an HDF5 file and a function that raises a pending write error, as leaving the block does."""
    h5py = import_optional_dependency("h5py", path)
    with _DeferredErrorFile(path, "w+" if mode == "w" else mode) as stream:
        try:
            with h5py.File(stream, mode) as file:
                yield file, stream.raise_if_failed
        finally:
            stream.raise_if_failed()


def _copy_source_file(source: SourceLocation, path: Path) -> str:
    """Copy an AnnData or MuData file, or one modality, and return the name of the group to annotate."""
    import anndata

    with open_hdf5(source.path) as source_file:
        root, _ = find_anndata_group(source, source_file)
        has_legacy_layout = hasattr(root["obs"], "dtype")
        if not has_legacy_layout and path.suffix.lower() == source.path.suffix.lower():
            shutil.copyfile(source.path, path)
            return root.name
        with _open_hdf5_output(path, "w") as (file, _):
            if has_legacy_layout:
                # That layout cannot be extended, and anndata warns while converting it.
                with warnings.catch_warnings(action="ignore"):
                    _write_anndata(file, anndata.read_h5ad(source.path))
            else:
                file.attrs.update(root.attrs)
                for key in root:
                    root.copy(key, file, expand_refs=True)
    return "/"


def _write_anndata(file: Any, data: Any) -> None:
    """Like `AnnData.write_h5ad`, which accepts only a path."""
    from anndata.io import write_elem

    file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
    for key in _ANNDATA_ELEMENTS:
        element = getattr(data, key)
        if element is not None:
            write_elem(file, key, element if hasattr(element, "shape") else dict(element))


def _write_table_as_anndata(table: Table, ids: pl.DataFrame | None, path: Path) -> None:
    shape = table.values.shape
    if len(shape) != 2:
        raise ValueError(f"{table.name} holds images, which AnnData cannot. Write a .npy or .csv file.")
    blocks = (table.values[rows] for rows in iter_block_slices(shape))
    write_matrix = _write_sparse_matrix if has_sparse_rows(table.values) else _write_dense_matrix
    with _open_hdf5_output(path, "w") as (file, raise_if_failed):
        _write_obs_and_var(file, table, ids, table.columns or range(shape[1]))
        write_matrix(file, shape, blocks, raise_if_failed)


def _write_obs_and_var(file: Any, table: Table, ids: pl.DataFrame | None, columns: Iterable[object]) -> None:
    import anndata
    import pandas as pd

    id_names = [] if ids is None else ids.columns
    text = [column for column in table.text if column.name not in id_names]
    # A slash separates HDF5 groups, and these names are reserved by HDF5, anndata and `--clusters`.
    reserved = [".", "_index", CLUSTERS_KEY]
    names = deduplicate_names([*reserved, *(column.name.replace("/", "_") for column in text)])
    obs = pd.DataFrame(
        {
            name: pd.Categorical(column.to_list())
            for name, column in zip(names[len(reserved) :], text, strict=True)
        },
        _to_object_index(range(len(table)) if ids is None else build_row_keys(ids).fill_null("")),
    )
    _write_anndata(file, anndata.AnnData(obs=obs, var=pd.DataFrame(index=_to_object_index(columns))))


def _to_object_index(labels: Iterable[object]) -> Any:
    import pandas as pd

    return pd.Index(list(map(str, labels)), dtype=object)


def _write_dense_matrix(
    file: Any, shape: tuple[int, int], blocks: Iterable[np.ndarray], raise_if_failed: Callable[[], None]
) -> None:
    start = 0
    for block in blocks:
        raise_if_failed()
        stop = start + len(block)
        file.require_dataset("X", shape, block.dtype)[start:stop] = block.reshape(len(block), -1)
        start = stop
    file["X"].attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})


def _write_sparse_matrix(
    file: Any, shape: tuple[int, int], blocks: Iterable[Any], raise_if_failed: Callable[[], None]
) -> None:
    group = file.create_group("X")
    group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})
    # SciPy requires one dtype for `indices` and `indptr`, and the number of entries is not known in advance.
    index_dtype = np.int32 if math.prod(shape) <= np.iinfo(np.int32).max else np.int64
    indptr = [np.zeros(1, index_dtype)]
    for block in blocks:
        raise_if_failed()
        start = int(indptr[-1][-1])
        indptr.append(start + block.indptr[1:].astype(index_dtype))
        for key, values in (("data", block.data), ("indices", block.indices.astype(index_dtype))):
            if key not in group:
                group.create_dataset(key, (0,), values.dtype, maxshape=(None,), chunks=(2**16,))
            group[key].resize((start + block.nnz,))
            group[key][start:] = values
    group["indptr"] = np.concatenate(indptr)
