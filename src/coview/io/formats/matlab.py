"""Reader for MATLAB files. Parts of cells and structs use MATLAB's syntax: `X{1}`, `data.X`, `runs(2).X`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from coview.io.formats.hdf5 import open_hdf5
from coview.io.formats.matlab_storage import (
    CellArray,
    OpaqueObject,
    StructArray,
    decode_string_array,
    load_legacy_mat,
)
from coview.io.formats.named_arrays import UnreadableArray, from_named_arrays
from coview.io.lazy import LazyRows, has_sparse_rows, to_validated_csr
from coview.io.location import SourceLocation
from coview.io.table import Table
from coview.runtime.reader_errors import run_in_subprocess, wrap_reader_errors

_NON_NUMERIC_CLASSES = ("function_handle", "datetime", "duration", "categorical", "string")


def read_mat(location: SourceLocation, text_columns: Sequence[str]) -> Table:
    """Read one variable, cell or field of a MATLAB file."""
    with wrap_reader_errors(location.path, "a MATLAB file"):
        if scipy.io.matlab.matfile_version(str(location.path))[0] == 2:
            variables, subsystem = _load_mat_v7_3(location.path)
        else:
            variables, subsystem = run_in_subprocess(load_legacy_mat, location.path)
        arrays = dict(_iter_leaf_arrays("", variables, subsystem))
        return from_named_arrays(location, arrays, text_columns, separator=".")


def _iter_leaf_arrays(path: str, value: Any, subsystem: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, field in value.items():
            yield from _iter_leaf_arrays(f"{path}.{key}" if path else key, field, subsystem)
    elif isinstance(value, StructArray):
        for key, entries in value.fields.items():
            if (stacked := _stack_scalars(entries, subsystem)) is not None:
                yield f"{path}.{key}", stacked
                continue
            for number, entry in enumerate(entries, 1):
                yield from _iter_leaf_arrays(f"{path}({number}).{key}", entry, subsystem)
    elif isinstance(value, CellArray):
        if (stacked := _stack_scalars(value.entries, subsystem)) is not None:
            yield path, _squeeze_vector(stacked.reshape(value.shape, order="F"))
            return
        for number, entry in enumerate(value.entries, 1):
            yield from _iter_leaf_arrays(f"{path}{{{number}}}", entry, subsystem)
    else:
        yield path, _to_array(value, subsystem)


def _stack_scalars(entries: Sequence[Any], subsystem: Sequence[Any]) -> np.ndarray | None:
    """Stack entries into a vector if each is one string or number; otherwise return None."""
    scalars = []
    for entry in entries:
        array = None if isinstance(entry, dict | CellArray | StructArray) else _to_array(entry, subsystem)
        if not isinstance(array, np.ndarray) or array.size > 1:
            return None
        scalars.append(array.item() if array.size else np.nan)
    return np.array(scalars, dtype=object if any(isinstance(scalar, str) for scalar in scalars) else None)


def _to_array(value: Any, subsystem: Sequence[Any]) -> Any:
    if not isinstance(value, OpaqueObject):
        return value if has_sparse_rows(value) else _squeeze_vector(value)
    strings = decode_string_array(value.reference, subsystem) if value.class_name == "string" else None
    if strings is not None:
        return _squeeze_vector(strings)
    hint = "Save numbers as a matrix and text with cellstr, or export a table with writetable"
    reason = f"is a MATLAB {value.class_name}, which cannot be read. {hint}"
    return UnreadableArray(reason, is_data_candidate=value.class_name not in _NON_NUMERIC_CLASSES)


def _squeeze_vector(array: Any) -> Any:
    """MATLAB has no vectors, only matrices of one row or column."""
    return np.ravel(array[:]) if len(array.shape) == 2 and min(array.shape) <= 1 else array


def _load_mat_v7_3(path: Path) -> tuple[dict[str, Any], Sequence[Any]]:
    file = open_hdf5(path)
    variables = {key: _from_hdf5(item) for key, item in file.items() if not key.startswith("#")}
    references = file["#subsystem#/MCOS"][()].flat if "#subsystem#/MCOS" in file else ()
    return variables, [file[reference] for reference in references]


def _from_hdf5(item: Any) -> Any:
    """Version 7.3 is HDF5 with the axes reversed, text as UTF-16 code units and cells as references."""
    class_name = np.asarray(item.attrs.get("MATLAB_class", "")).astype(str).item()

    def read_entries(references: Any) -> list[Any]:
        return [_from_hdf5(item.file[reference]) for reference in references[()].flat]

    if item.attrs.get("MATLAB_empty"):
        return np.empty(0)
    if "MATLAB_sparse" in item.attrs:
        data, indices, indptr = (
            item[key][:] if key in item else np.empty(0, int) for key in ("data", "ir", "jc")
        )
        if data.dtype.names:
            return OpaqueObject("sparse matrix of complex numbers", None)
        shape = (int(item.attrs["MATLAB_sparse"]), len(indptr) - 1)
        return to_validated_csr(scipy.sparse.csc_array((data, indices, indptr), shape=shape))
    if "MATLAB_object_decode" in item.attrs or class_name == "function_handle":
        return OpaqueObject(class_name, item[()] if hasattr(item, "shape") else None)
    if not hasattr(item, "shape"):
        # Each field of a struct array is a dataset of references without a class, one per struct.
        if any(
            getattr(field, "dtype", None) == "O" and "MATLAB_class" not in field.attrs
            for field in item.values()
        ):
            return StructArray({key: read_entries(field) for key, field in item.items()})
        return {key: _from_hdf5(field) for key, field in item.items()}
    if class_name == "cell":
        return CellArray(read_entries(item), item.shape[::-1])
    if class_name == "char":
        lines = item[()].T.astype("<u2")
        return np.array([line.tobytes().decode("utf-16-le", "replace") for line in lines])
    return LazyRows(item.shape[::-1], item.dtype, lambda start, stop: item[..., start:stop].T)
