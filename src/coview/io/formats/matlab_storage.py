"""MATLAB's storage: cells, structs, objects, string arrays and the file formats before version 7.3.

A subprocess imports this module for each such file, so it has few imports.
"""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_HEADER_BYTES = 128
_SUBSYSTEM_KEY = "__function_workspace__"
_OBJECT_MAGIC_NUMBER = 0xDD000000


class CellArray(NamedTuple):
    """A cell array, with its entries in column-major order."""

    entries: list[Any]
    shape: tuple[int, ...]


class StructArray(NamedTuple):
    """An array of several structs, as a list of values per field. A single struct is a dict."""

    fields: dict[str, list[Any]]


class OpaqueObject(NamedTuple):
    """An instance of a class, whose contents are in the file's subsystem."""

    class_name: str
    reference: Any


def load_legacy_mat(path: Path) -> tuple[dict[str, Any], Sequence[Any]]:
    """Return the variables of a file, and the cells of its subsystem."""
    from scipy.io import matlab

    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
        # SciPy names every object "None", so each variable must be loaded separately.
        is_version_5 = matlab.matfile_version(file)[0] > 0
        streams = [stream for _, stream in matlab.varmats_from_mat(file)] if is_version_5 else [file]
        items = [item for stream in streams for item in matlab.loadmat(stream).items()]
    variables, subsystem = {}, []
    for key, value in items:
        if key == "None" and isinstance(value, matlab.MatlabOpaque):
            key = value.item()[0].decode()
        if key == _SUBSYSTEM_KEY:
            # The subsystem is a nested MAT file with an 8-byte header.
            nested = matlab.loadmat(io.BytesIO(header + value.tobytes()[8:]), variable_names=[key])[key]
            if "MCOS" in (nested.dtype.names or ()):
                subsystem = list(nested["MCOS"].item().item()[-1].flat)
        elif not key.startswith("__"):
            variables[key] = _from_scipy(value)
    return variables, subsystem


def _from_scipy(value: Any) -> Any:
    from scipy.io import matlab

    if isinstance(value, matlab.MatlabOpaque):
        *_, class_name, reference = value.item()
        return OpaqueObject(np.asarray(class_name).astype(str).item(), reference)
    if isinstance(value, matlab.MatlabFunction):
        return OpaqueObject("function_handle", None)
    if value is None:
        return np.empty(0)
    if value.dtype.names:
        fields = {key: [_from_scipy(entry) for entry in value[key].ravel("F")] for key in value.dtype.names}
        return (
            {key: entries[0] for key, entries in fields.items()} if value.size == 1 else StructArray(fields)
        )
    if value.dtype == object:
        return CellArray([_from_scipy(entry) for entry in value.ravel("F")], value.shape)
    return value


def decode_string_array(reference: Any, subsystem: Sequence[Any]) -> np.ndarray | None:
    """Decode a string array, or return None if its layout, which is undocumented, is not the expected one.

    The subsystem's first cell is an index. It gives each object a record of properties, and each property
    the number of a later cell. A string array's only property contains its shape, lengths and text.
    """
    try:
        magic_number, *_, object_id, _ = np.ravel(reference).tolist()
        index = np.frombuffer(np.ravel(subsystem[0][()]).tobytes(), "<u4").tolist()
        record_offset = index[3] // 4
        object_offset = index[4] // 4 + 6 * object_id
        for _ in range(index[object_offset + 3]):
            # A record is a count and three numbers per property, padded to an even length.
            record_offset += (3 * index[record_offset] + 2) // 2 * 2
        payload = np.ravel(subsystem[2 + index[record_offset + 3]][()])
        version, ndim = payload[:2].tolist()
        if (magic_number, version, index[record_offset], payload.dtype) != (
            _OBJECT_MAGIC_NUMBER,
            1,
            1,
            "<u8",
        ):
            return None
        shape = payload[2 : 2 + ndim].tolist()
        text_offset = 2 + ndim + int(np.prod(shape))
        text = io.BytesIO(payload[text_offset:].tobytes())
        # A missing string has length -1.
        lengths = payload[2 + ndim : text_offset].view("<i8").clip(min=0).tolist()
        strings = [text.read(2 * length).decode("utf-16-le") for length in lengths]
        return np.array(strings, dtype=str).reshape(shape, order="F")
    except (IndexError, ValueError):
        return None
