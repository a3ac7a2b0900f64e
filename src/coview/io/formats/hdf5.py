"""Reader for HDF5 files of any layout, including their sparse matrices."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from coview.io.formats.named_arrays import UnreadableArray, from_named_arrays
from coview.io.formats.pandas_hdf import read_pandas_frame
from coview.io.lazy import open_hdf5_rows, open_lazy_csr, to_validated_csr
from coview.io.location import SourceLocation
from coview.io.table import Table
from coview.runtime.optional_dependencies import import_optional_dependency
from coview.runtime.reader_errors import wrap_reader_errors

_SPARSE_KEYS = ("data", "indices", "indptr")
_PANDAS_FRAME_PLACEHOLDER = UnreadableArray("is a pandas frame; spell its key exactly as the file does")


def open_hdf5(path: Path) -> Any:
    """Open a file for reading. It stays open while any of its datasets is referenced."""
    h5py = import_optional_dependency("h5py", path)
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise OSError(f"{path} cannot be opened as HDF5: {error}") from None


def read_hdf5(location: SourceLocation, text_columns: Sequence[str]) -> Table:
    """Open one dataset, sparse matrix or pandas frame of an HDF5 file."""
    file = open_hdf5(location.path)
    location = location._replace(part=location.part and location.part.lstrip("/"))
    with wrap_reader_errors(location.path, "an HDF5 file"):
        arrays = dict(_iter_arrays(location, file, ""))
        key = next(iter(arrays)) if location.part is None and len(arrays) == 1 else location.part
        if key and arrays.get(key) is _PANDAS_FRAME_PLACEHOLDER:
            return read_pandas_frame(str(location), file[key], text_columns)
        return from_named_arrays(location, arrays, text_columns)


def read_sparse_matrix(name: object, group: Any) -> Any:
    """Open a group of `data`, `indices` and `indptr`. CSR stays on disk; CSC is loaded and converted."""
    attributes = group.attrs
    shape = (
        group["shape"][:] if "shape" in group else attributes.get("shape", attributes.get("h5sparse_shape"))
    )
    data, indices, indptr = (group[key] for key in _SPARSE_KEYS)
    encoding = "".join(str(attributes.get(key, "")) for key in ("encoding-type", "h5sparse_format", "format"))
    if shape is None or (shape[0] == shape[1] and "csr" not in encoding and "csc" not in encoding):
        return UnreadableArray("is a sparse matrix that does not state its shape and format")
    if "csc" not in encoding and len(indptr) == shape[0] + 1:
        return open_lazy_csr(name, data, indices, indptr, shape)
    return to_validated_csr(scipy.sparse.csc_array((data[:], indices[:], indptr[:]), shape=tuple(shape)))


def _iter_arrays(location: SourceLocation, group: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, item in group.items():
        path = prefix + key
        if item is None:
            yield path, UnreadableArray("is a dangling link")
        elif "pandas_type" in item.attrs:
            yield path, _PANDAS_FRAME_PLACEHOLDER
        elif hasattr(item, "keys"):
            if set(_SPARSE_KEYS) <= set(item):
                yield path, read_sparse_matrix(location._replace(part=path), item)
                item = {name: item[name] for name in item if name not in (*_SPARSE_KEYS, "shape")}
            yield from _iter_arrays(location, item, f"{path}/")
        elif getattr(item, "shape", None) and item.dtype.names:
            yield from ((f"{path}/{field}", open_hdf5_rows(item, field)[:]) for field in item.dtype.names)
        elif getattr(item, "shape", None) is not None:
            yield path, open_hdf5_rows(item)
            if len(item.shape) > 1:
                # Row and column names are often attributes of the matrix.
                attributes = {f"{path}_{name}": np.asarray(value) for name, value in item.attrs.items()}
                yield from ((name, value) for name, value in attributes.items() if value.ndim == 1)
