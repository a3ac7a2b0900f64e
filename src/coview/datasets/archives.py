"""Finding an experiment's data file, and reading named arrays from it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from coview.runtime.reader_errors import wrap_reader_errors


def resolve_data_directory(data_dir: str | Path, name: str) -> Path:
    """Return `data_dir`, or its subdirectory `name` if it has one."""
    directory = Path(data_dir)
    if not directory.is_dir():
        raise FileNotFoundError(f"{directory} is not a directory; pass the data directory as --data-dir.")
    return directory / name if (directory / name).is_dir() else directory


def find_unique_file(directory: Path, *patterns: str) -> Path | None:
    """Return the only file in `directory` that matches any of `patterns`, or None."""
    paths = sorted({path for pattern in patterns for path in directory.glob(pattern)})
    if len(paths) > 1:
        names = " and ".join(path.name for path in paths)
        raise ValueError(f"{directory} holds {names}; keep one of them there.")
    return paths[0] if paths else None


def read_arrays(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, np.ndarray]:
    """Read the named arrays of an `.npz` file, without unpickling."""
    with (
        path.open("rb") as file,
        wrap_reader_errors(path, "an .npz file of number and string arrays"),
        np.lib.npyio.NpzFile(file) as archive,
    ):
        arrays = {name: archive[name] for name in (*required, *optional) if name in archive}
    require_arrays(path, arrays, required)
    return arrays


def require_arrays(path: Path, arrays: dict[str, np.ndarray], required: Sequence[str]) -> None:
    """Raise ValueError if one of the `required` arrays is missing."""
    if missing := [name for name in required if name not in arrays]:
        raise ValueError(f"{path} lacks {', '.join(missing)}; it must hold {', '.join(required)}.")


def validate_finite_matrix(path: Path, name: str, values: np.ndarray) -> np.ndarray:
    """Return `values` as a two-dimensional array of finite floats, at least 32 bits wide."""
    if values.ndim != 2 or not values.size or values.dtype.kind not in "fiu":
        raise ValueError(f"{name} in {path} must be a table of numbers, not {values.dtype} {values.shape}.")
    table = np.ascontiguousarray(values, np.result_type(values, np.float32))
    invalid = np.flatnonzero(~np.isfinite(table).all(axis=1))
    if len(invalid):
        raise ValueError(f"{name} in {path} has {len(invalid)} non-finite rows, first in row {invalid[0]}.")
    return table


def compute_checksum(*arrays: np.ndarray) -> str:
    """Return the SHA-256 digest that ties stored results to their input data."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
