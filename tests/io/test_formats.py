"""Every format, written by its reference library, gives the same table."""

import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from references import iter_corrupted_archives
from scipy import io as scipy_io
from scipy import sparse

from coview.data.blocks import to_dense
from coview.io import find_ids, read_table, reading
from coview.runtime.atomic import protect_inputs, register_output

VALUES = np.random.default_rng(0).normal(size=(12, 3)) * [1, 1e-12, 1e6]
IDS = [f"{number:05}" for number in range(12)]
FRAME = pd.DataFrame(VALUES, pd.Index(IDS, name="id"), list("abc"))


@pytest.fixture(autouse=True, params=["in memory", "on disk"])
def storage(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(reading, "BLOCK_VALUES", 0)
    return request.param


def assert_reads_frame(source, **options):
    (table,) = find_ids([read_table(source, **options)])
    assert table.columns == list("abc")
    assert table.ids.to_series().to_list() == IDS
    np.testing.assert_allclose(to_dense(table.values[:]), VALUES, rtol=1e-15)
    np.testing.assert_allclose(
        to_dense(table.select_columns(["C", "a"]).values[3:7]), VALUES[3:7, [2, 0]], rtol=1e-15
    )
    return table


def test_parquet_is_read_lazily_when_large(tmp_path, storage):
    pl.DataFrame(FRAME.reset_index().to_dict("list")).write_parquet(
        tmp_path / "a [1].parquet", row_group_size=5
    )
    assert assert_reads_frame(tmp_path / "a [1].parquet").is_in_memory == (storage == "in memory")


def test_parquet_with_embeddings_and_numeric_ids(tmp_path):
    pl.DataFrame({"user_id": range(12), "e": VALUES.tolist()}).write_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    assert (table.text.columns, table.columns) == (["user_id"], ["e_0", "e_1", "e_2"])
    assert_array_equal(table.values[:], VALUES)


def test_shards_are_read_in_natural_order(tmp_path):
    for suffix in ("npy", "parquet"):
        (tmp_path / suffix).mkdir()
        (tmp_path / suffix / "_SUCCESS").touch()
    for row in range(12):
        np.save(tmp_path / f"npy/part{row}.npy", VALUES[row : row + 1])
        shard = pl.DataFrame(FRAME[row : row + 1].reset_index().to_dict("list"))
        shard.select(shard.columns[:: -1 if row % 2 else 1]).write_parquet(
            tmp_path / f"parquet/part{row}.parquet"
        )
    assert_reads_frame(tmp_path / "parquet")
    assert_array_equal(read_table(tmp_path / "npy").values[1:11], VALUES[1:11])
    np.save(tmp_path / "npy/part12.npy", np.ones((1, 4)))
    with pytest.raises(ValueError, match=r"part12.npy has rows of shape"):
        read_table(tmp_path / "npy")


def test_npy_keeps_images_and_maps_large_files(tmp_path, storage):
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    np.save(tmp_path / "a.npy", images)
    table = read_table(tmp_path / "a.npy")
    assert_array_equal(table.values, images)
    assert isinstance(table.values, np.memmap) == (storage == "on disk")


def test_npz_selects_arrays_and_rejects_pickles(tmp_path):
    np.savez(path := tmp_path / "a.npz", x=VALUES, y=VALUES.T, ids=IDS, x_names=list("abc"))
    assert_reads_frame(f"{path}::x")
    with pytest.raises(ValueError, match=r"several arrays \('x', 'y'\); name one, as in .*a.npz::x"):
        read_table(path)
    with pytest.raises(ValueError, match="no array 'z'"):
        read_table(f"{path}::z")
    sparse.save_npz(path, sparse.coo_array(VALUES))
    assert_array_equal(read_table(path).values.toarray(), VALUES)
    np.savez(path, x=VALUES.astype(object))
    with pytest.raises(ValueError, match="pickled"):
        read_table(path)


def test_matlab_reads_ids_and_column_names(tmp_path):
    scipy_io.savemat(tmp_path / "a.mat", {"X": VALUES, "ids": np.array(IDS, object), "columns": list("abc")})
    assert_reads_frame(tmp_path / "a.mat")


@pytest.mark.parametrize("name", ["a.npz", "a.mat"])
def test_damaged_archive_error_names_the_file(tmp_path, monkeypatch, name):
    # A file that is only truncated cannot crash SciPy, and hundreds of subprocesses would be slow.
    monkeypatch.setattr("coview.io.formats.matlab.run_in_subprocess", lambda read, path: read(path))
    messages = []
    for path in iter_corrupted_archives(tmp_path / name, {"x": VALUES, "ids": np.arange(len(VALUES)) * 1j}):
        try:
            np.testing.assert_array_equal(read_table(path).values, VALUES)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 100 and all(name in message for message in messages)


def test_matlab_7_3_stores_its_axes_reversed(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["X"] = VALUES.T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert_array_equal(read_table(path).values[2:5], VALUES[2:5])


def test_hdf5_uses_vectors_of_the_same_group(tmp_path, storage):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(
            {"g/x": VALUES, "g/ids": IDS, "g/columns": list("abc"), "h/x": VALUES, "h/ids": IDS[::-1]}
        )
    assert assert_reads_frame(f"{tmp_path}/a.h5::/g/x").is_in_memory == (storage == "in memory")


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_anndata_reads_layers_obsm_and_obs(tmp_path, convert):
    anndata = pytest.importorskip("anndata")
    obs = pd.DataFrame({"donor": list("xy") * 6}, index=IDS)
    adata = anndata.AnnData(
        convert(-VALUES), obs, pd.DataFrame(index=list("abc")), layers={"counts": convert(VALUES)}
    )
    adata.obsm["protein"] = FRAME.rename_axis(None)
    adata.write_h5ad(path := tmp_path / "a.h5ad")
    assert_reads_frame(f"{path}::counts")
    assert_reads_frame(f"{path}::obsm/protein")
    table = read_table(path, text_columns=["donor"])
    assert_array_equal(to_dense(table.values[:]), -VALUES)
    assert table.text["donor"].to_list() == list("xy") * 6


def test_excel_keeps_leading_zeros_and_tiny_numbers(tmp_path):
    pytest.importorskip("fastexcel")
    with pd.ExcelWriter(path := tmp_path / "a.xlsx", engine="xlsxwriter") as workbook:
        FRAME.to_excel(workbook, sheet_name="Blood tests", startrow=3, startcol=1)
        workbook.sheets["Blood tests"].write(0, 0, "A title")
        FRAME.T.to_excel(workbook, sheet_name="Transposed")
    assert_reads_frame(f"{path}::blood tests")
    assert_reads_frame(f"{path}::Transposed", transpose=True)
    with pytest.raises(ValueError, match="several sheets"):
        read_table(path)


def test_missing_dependency_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "a.h5").touch()
    with pytest.raises(ImportError, match=r"\.\[hdf5\]"):
        read_table(tmp_path / "a.h5")


@pytest.mark.parametrize("suffix", ["npy", "npz", "mat", "h5", "h5ad", "xlsx", "parquet", "zip", "gz", "doc"])
@pytest.mark.parametrize("content", [b"", b"content of another format" * 20])
def test_wrong_format_error_names_the_file(tmp_path, suffix, content):
    (path := tmp_path / f"wrong.{suffix}").write_bytes(content)
    with pytest.raises((ValueError, OSError, ImportError), match=f"wrong.{suffix}"):
        read_table(path)


def write_sheet(path, columns):
    pytest.importorskip("fastexcel")
    pd.DataFrame(columns).to_excel(path, index=False)
    return path


@pytest.mark.parametrize("decimal", [None, ",", "."])
def test_excel_numeric_cells_ignore_the_decimal_mark(tmp_path, decimal):
    text = ["1.5", "2.25", 3.125] if decimal == "." else ["1,5", "2,25", 3.125]
    path = write_sheet(tmp_path / "a.xlsx", {"dose": text, "mass": [12.345, 987, 1.5]})
    expected = [[1.5, 12.345], [2.25, 987], [3.125, 1.5]]
    assert_array_equal(read_table(path, decimal=decimal).values, expected)
    table = read_table(path, decimal=decimal, text_columns=["mass"])
    assert_array_equal(table.select_columns(["dose", "mass"]).values, expected)


@pytest.mark.parametrize(("decimal", "expected"), [(",", [1.234, 5678]), (".", [1234, 5.678])])
def test_excel_text_cells_follow_decimal(tmp_path, decimal, expected):
    path = write_sheet(tmp_path / "a.xlsx", {"a": ["1,234"] * 2, "b": ["5.678"] * 2, "c": [0.5, 2.5]})
    assert_array_equal(read_table(path, decimal=decimal).values[0], [*expected, 0.5])
    with pytest.raises(ValueError, match="--decimal"):
        read_table(path).validate_features()


def test_excel_rows_above_a_headerless_table_are_not_samples(tmp_path):
    pytest.importorskip("fastexcel")
    FRAME.to_excel(tmp_path / "a.xlsx", startrow=2, startcol=1, header=False, index=False)
    np.testing.assert_allclose(read_table(tmp_path / "a.xlsx").values, VALUES, rtol=1e-15)


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "h5ad", "h5", "npz", "mat"])
def test_typed_formats_keep_levels_that_resemble_missing_values(tmp_path, suffix):
    levels = ["None", "NA", "N/A", "Mild", "null", ""] * 2
    expected = [level or None for level in levels]
    path = tmp_path / f"a.{suffix}"
    if suffix in ("parquet", "xlsx"):
        frame = FRAME.assign(grade=expected)
        frame.to_parquet(path) if suffix == "parquet" else frame.to_excel(path)
    elif suffix == "h5ad":
        obs = pd.DataFrame({"grade": pd.Categorical(expected)}, IDS)
        pytest.importorskip("anndata").AnnData(VALUES, obs).write_h5ad(path)
    elif suffix == "h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(x=VALUES, grade=levels)
    elif suffix == "npz":
        np.savez(path, x=VALUES, grade=levels)
    else:
        scipy_io.savemat(path, {"x": VALUES, "grade": np.array(levels, object)})
    assert read_table(path, text_columns=["grade"]).text["grade"].to_list() == expected


def write_tenx(directory, file_name, features):
    counts = np.arange(2 * len(features)).reshape(2, -1)
    scipy_io.mmwrite(directory / "matrix.mtx", sparse.coo_array(counts.T))
    (directory / "barcodes.tsv").write_text("AAAC-1\nAAAG-1\n")
    (directory / file_name).write_text("".join("\t".join(feature) + "\n" for feature in features))
    return counts


def test_tenx_peaks_are_named_by_their_coordinates(tmp_path):
    counts = write_tenx(
        tmp_path, "peaks.bed", [("chr1", "10", "90"), ("chr2", "5", "70"), ("chrX", "1", "8")]
    )
    table = read_table(f"{tmp_path}::atac")
    assert table.columns == ["chr1:10-90", "chr2:5-70", "chrX:1-8"]
    assert_array_equal(table.values.toarray(), counts)


def test_tenx_control_features_are_read_only_on_request(tmp_path):
    controls = ["Multiplexing Capture", "Negative Control Probe", "Unassigned Codeword", "Genomic Control"]
    types = ["Gene Expression"] * 2 + controls
    counts = write_tenx(tmp_path, "features.tsv", [(f"f{i}", "TBCE", name) for i, name in enumerate(types)])
    assert reading.list_view_sources(tmp_path) == [f"{tmp_path}::Gene Expression"]
    assert read_table(tmp_path).columns == ["TBCE", "TBCE (repeat 2)"]
    assert_array_equal(read_table(f"{tmp_path}::Multiplexing Capture").values.toarray(), counts[:, [2]])


def test_file_behind_a_part_name_is_protected_from_writes(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=VALUES)
    with protect_inputs():
        read_table(f"{path}::x")
        with pytest.raises(ValueError, match="also an input"):
            register_output(path)


@pytest.mark.parametrize("suffix", ["parquet", "h5ad"])
def test_categorical_dtype_of_numeric_levels_is_recorded(tmp_path, suffix):
    metadata = pd.DataFrame({"batch": pd.Categorical([1, 2] * 6), "age": range(12)}, IDS)
    path = tmp_path / f"a.{suffix}"
    if suffix == "parquet":
        FRAME.join(metadata).to_parquet(path)
    else:
        pytest.importorskip("anndata").AnnData(VALUES, metadata).write_h5ad(path)
    table = read_table(path, text_columns=["batch", "age"])
    assert table.categorical_columns == {"batch"}
    assert table.text["batch"].to_list() == ["1", "2"] * 6


def test_anndata_before_0_7_decodes_categories(tmp_path):
    pytest.importorskip("anndata")
    with pytest.importorskip("h5py").File(tmp_path / "a.h5ad", "w") as file:
        file["X"] = VALUES
        file["obs"] = np.rec.fromarrays([np.array(IDS, "S"), [1, -1, 0] * 4], names="index,site")
        file["var"] = np.rec.fromarrays([np.array(list("abc"), "S")], names="index")
        file["uns/site_categories"] = np.array(["NA", "EU"], "S")
    table = assert_reads_frame(tmp_path / "a.h5ad", text_columns=["site"])
    assert table.text["site"].to_list() == ["EU", None, "NA"] * 4


def test_parquet_shard_with_a_null_column_takes_the_other_shards_dtype(tmp_path):
    pl.DataFrame({"e": [None], "x": [1]}).write_parquet(tmp_path / "part0.parquet")
    pl.DataFrame({"e": [[0.5, 1.5]], "x": [2]}).write_parquet(tmp_path / "part1.parquet")
    assert_array_equal(read_table(tmp_path).values[:], [[np.nan, np.nan, 1], [0.5, 1.5, 2]])


def test_empty_sheet_has_no_rows(tmp_path):
    with pytest.raises(ValueError, match="no rows"):
        read_table(write_sheet(tmp_path / "a.xlsx", {}))
