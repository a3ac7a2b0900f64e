"""Reader for AnnData and MuData files, in the current layout and that of AnnData before 0.7."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from coview.data.categorical import has_categorical_dtype
from coview.data.column_names import deduplicate_names, match_names
from coview.io.formats.hdf5 import open_hdf5, read_sparse_matrix
from coview.io.formats.named_arrays import to_matrix, to_text_column
from coview.io.location import SourceLocation
from coview.io.table import Table
from coview.runtime.optional_dependencies import import_optional_dependency
from coview.runtime.reader_errors import wrap_reader_errors


def read_anndata(location: SourceLocation, text_columns: Sequence[str]) -> Table:
    """Open X, raw, a layer or an `obsm` matrix. `text_columns` names columns of `obs`."""
    file = open_hdf5(location.path)
    with wrap_reader_errors(location.path, "an AnnData or MuData file"):
        root, part = find_anndata_group(location, file)
        paths = _find_matrix_paths(root)
        key = location._replace(part=part).select_part("matrix", list(paths), ["X"] if "X" in root else None)
        values, columns = _read_matrix(location, root, paths[key])
        obs = _read_dataframe(location, root, "obs")
        if root != file and "obs" in file and text_columns:
            # MuData stores the columns that are common to all modalities at the top level.
            shared = _read_dataframe(location, file, "obs")
            shared = shared[~shared.index.duplicated()].drop(columns=obs.columns, errors="ignore")
            obs = obs.join(shared).rename_axis(obs.index.name) if len(shared.columns) else obs
    if values.shape[0] != len(obs) or (columns is not None and values.shape[1:] != (len(columns),)):
        raise ValueError(f"{location} is damaged: the shape {values.shape} does not match obs and var.")
    requested = match_names(text_columns, list(obs.columns)).values()
    text = {obs.index.name or "id": obs.index} | {key: obs[key] for key in requested}
    categorical = frozenset(key for key in requested if has_categorical_dtype(obs[key]))
    table = Table(str(location), values, columns, _to_text_frame(text), categorical_columns=categorical)
    if not table.text.to_series().head(100).str.contains(r"^\d+$").all():
        return table
    # With AnnData's default index, the real IDs may be a column.
    candidates = {
        key: column
        for key, column in obs.items()
        if key not in text and column.dtype.kind != "f" and column.is_unique
    }
    return replace(table, fallback_ids=_to_text_frame(candidates))


def list_modalities(path: Path) -> list[str]:
    """List the modalities of a MuData file, in file order."""
    with open_hdf5(path) as file:
        return _read_modality_names(path, file)


def find_anndata_group(location: SourceLocation, file: Any) -> tuple[Any, str | None]:
    """Return the HDF5 group of the selected AnnData object, and the part name relative to it."""
    root = file
    part = location.part
    if location.path.suffix.lower() == ".h5mu":
        modality, _, part = (part or "").removeprefix("mod/").partition("/")
        modalities = _read_modality_names(location.path, file)
        root = file["mod"][location._replace(part=modality or None).select_part("modality", modalities)]
    if not ("obs" in root and "var" in root):
        raise ValueError(f"{location.path} is not an AnnData file: it has no obs and var.")
    return root, part or None


def _read_modality_names(path: Path, file: Any) -> list[str]:
    if "mod" not in file:
        raise ValueError(f"{path} is not a MuData file: it has no mod.")
    order = [name for name in file["mod"].attrs.get("mod-order", ()) if name in file["mod"]]
    return list(dict.fromkeys([*order, *file["mod"]]))


def _find_matrix_paths(root: Any) -> dict[str, str]:
    """Map each part name, full or abbreviated, to the HDF5 path of its matrix."""
    paths = {name: path for name, path in (("X", "X"), ("raw", "raw.X"), ("raw", "raw/X")) if path in root}
    for group in ("layers", "obsm"):
        item = root.get(group, ())
        keys = item.dtype.names if hasattr(item, "dtype") else item
        for key in keys or ():
            paths[f"{group}/{key}"] = f"{group}/{key}"
            paths.setdefault(key, f"{group}/{key}")
    return paths


def _read_matrix(location: SourceLocation, root: Any, path: str) -> tuple[Any, list[str] | None]:
    group, _, key = path.partition("/")
    if group == "obsm" and hasattr(root[group], "dtype"):
        return to_matrix(location, root[group][key]), None
    item = root[path]
    if item.attrs.get("encoding-type") == "dataframe":
        frame = _read_dataframe(location, root, path)
        return to_matrix(location, frame.to_numpy()), deduplicate_names(frame.columns)
    values = to_matrix(location, item if hasattr(item, "shape") else read_sparse_matrix(location, item))
    if group == "obsm":
        return values, None
    var = _read_dataframe(location, root, path.replace("X", "var") if group.startswith("raw") else "var")
    return values, deduplicate_names(to_text_column("", np.asarray(var.index)))


def _read_dataframe(location: SourceLocation, root: Any, path: str) -> Any:
    anndata_io = import_optional_dependency("anndata.io", location.path)
    item = root[path]
    if not hasattr(item, "dtype"):
        return anndata_io.read_elem(item)
    import pandas as pd

    # The old layout is a record array whose first field is the index. Its categories are in `uns`.
    index_key, *keys = item.dtype.names
    frame = pd.DataFrame({key: list(item[key]) for key in keys}, pd.Index(item[index_key]))
    for key in keys:
        if (categories := root.get(f"uns/{key}_categories")) is not None:
            frame[key] = pd.Categorical.from_codes(frame[key], np.ravel(categories[()]).tolist())
    return frame


def _to_text_frame(columns: dict[str, Any]) -> pl.DataFrame:
    return pl.DataFrame([to_text_column(key, np.asarray(column)) for key, column in columns.items()])
