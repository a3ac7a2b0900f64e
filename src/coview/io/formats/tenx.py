"""Reader for 10x Genomics feature-barcode matrices (HDF5 or a directory), which have one cell per column."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from coview.data.column_names import deduplicate_names
from coview.io.formats.hdf5 import open_hdf5
from coview.io.formats.named_arrays import to_matrix, to_text_column
from coview.io.lazy import open_lazy_csr, take_columns
from coview.io.location import SourceLocation
from coview.io.table import Table
from coview.runtime.reader_errors import wrap_reader_errors

# muon's names, so that .h5 and .h5mu files of the same cells are addressed alike.
_FEATURE_TYPE_ALIASES = {"rna": "Gene Expression", "prot": "Antibody Capture", "atac": "Peaks"}
# Sample tags and Xenium's controls measure the assay, not the cell.
_TECHNICAL_TYPE_PATTERN = re.compile(r"Multiplexing Capture|Negative Control .*|Genomic Control|.* Codeword")
# The files that can list the features, with the feature type to assume if they state none.
_FEATURE_FILES = {
    "features.tsv": "Gene Expression",
    "genes.tsv": "Gene Expression",
    "peaks.bed": "Peaks",
    "motifs.tsv": "Motifs",
}


class _FeatureBarcodeMatrix(NamedTuple):
    feature_names: pl.Series
    feature_types: pl.Series
    barcodes: pl.Series
    read_counts: Callable[[], Any]


def is_tenx(path: Path) -> bool:
    """Return whether a directory or an HDF5 file has Cell Ranger's layout."""
    if path.is_dir():
        return bool(_find_files(path, "matrix.mtx"))
    with open_hdf5(path) as file, wrap_reader_errors(path, "an HDF5 file"):
        return bool(_find_matrix_groups(file))


def list_feature_types(path: Path) -> list[str]:
    """List the feature types that are views, in file order; before Cell Ranger 3, the genomes."""
    with wrap_reader_errors(path, "a 10x matrix"):
        return _drop_technical_types(list(_open_by_feature_type(path)))


def read_tenx(location: SourceLocation) -> Table:
    """Read the counts of one feature type, with one row per cell."""
    with wrap_reader_errors(location.path, "a 10x matrix"):
        matrices = _open_by_feature_type(location.path)
        resolved = location._replace(part=_FEATURE_TYPE_ALIASES.get(location.part or "", location.part))
        feature_type = resolved.select_part(
            "feature type", list(matrices), _drop_technical_types(list(matrices))
        )
        names, types, barcodes, read_counts = matrices[feature_type]
        counts = read_counts()
    if counts.shape != (len(barcodes), len(names)):
        raise ValueError(
            f"{location.path} lists {len(barcodes):,} cells and {len(names):,} features, "
            f"but its matrix has {counts.shape[0]:,} and {counts.shape[1]:,}."
        )
    indices = (types == feature_type).arg_true()
    values = take_columns(counts, indices.to_list())
    return Table(str(location), values, deduplicate_names(names[indices]), barcodes.to_frame("barcode"))


def _drop_technical_types(feature_types: list[str]) -> list[str]:
    return [name for name in feature_types if not _TECHNICAL_TYPE_PATTERN.fullmatch(name)]


def _open_by_feature_type(path: Path) -> dict[str, _FeatureBarcodeMatrix]:
    if path.is_dir():
        matrices = [_open_directory(path)]
    else:
        matrices = [_open_hdf5_group(path, group) for group in _find_matrix_groups(open_hdf5(path))]
    return {
        name: matrix
        for matrix in matrices
        for name in matrix.feature_types.drop_nulls().unique(maintain_order=True)
    }


def _find_matrix_groups(file: Any) -> list[Any]:
    required = {"barcodes", "data", "indices", "indptr", "shape"}
    groups = (item for item in file.values() if hasattr(item, "keys") and required <= set(item))
    return [group for group in groups if "features" in group or "gene_names" in group]


def _open_hdf5_group(path: Path, group: Any) -> _FeatureBarcodeMatrix:
    def read_text(key: str) -> pl.Series:
        return to_text_column(key, group[key][:])

    if "features" in group:
        names = read_text("features/name")
        types = read_text("features/feature_type")
    else:
        names = read_text("gene_names")
        types = pl.Series([group.name.lstrip("/")] * len(names))
    # A CSC matrix has the same arrays as its transpose in CSR.
    arrays = (group["data"], group["indices"], group["indptr"], group["shape"][:][::-1])
    return _FeatureBarcodeMatrix(names, types, read_text("barcodes"), lambda: open_lazy_csr(path, *arrays))


def _open_directory(directory: Path) -> _FeatureBarcodeMatrix:
    def read_counts() -> Any:
        from scipy.io import mmread

        return to_matrix(directory, mmread(_get_only_file(directory, "matrix.mtx")).T)

    suffix = next((suffix for suffix in _FEATURE_FILES if _find_files(directory, suffix)), "features.tsv")
    features = _read_tsv(_get_only_file(directory, suffix))
    if suffix == "peaks.bed":
        # The same names as in the HDF5 file: chr1:100-200.
        features = features.select(pl.format("{}:{}-{}", *features.columns[:3]))
    names = features.to_series(min(1, features.width - 1))
    types = features.to_series(2) if features.width > 2 else pl.Series([_FEATURE_FILES[suffix]] * len(names))
    barcodes = _read_tsv(_get_only_file(directory, "barcodes.tsv")).to_series()
    return _FeatureBarcodeMatrix(names, types, barcodes, read_counts)


def _read_tsv(path: Path) -> pl.DataFrame:
    options: dict[str, Any] = {"separator": "\t", "quote_char": None, "comment_prefix": "# "}
    return pl.read_csv(path.read_bytes(), has_header=False, infer_schema=False, **options)


def _get_only_file(directory: Path, suffix: str) -> Path:
    paths = _find_files(directory, suffix)
    if not paths:
        raise ValueError(f"{directory} has no {suffix}.gz, which a 10x directory needs.")
    if len({path.name.removesuffix(".gz") for path in paths}) > 1:
        raise ValueError(
            f"{directory} contains {paths[0].name} and {paths[-1].name}; use one directory per sample."
        )
    return paths[0]


def _find_files(directory: Path, suffix: str) -> list[Path]:
    """Match by suffix, because GEO prefixes each file name with the sample name."""
    paths = (path for path in directory.iterdir() if not path.name.startswith("."))
    return sorted(path for path in paths if path.name.removesuffix(".gz").endswith(suffix))
