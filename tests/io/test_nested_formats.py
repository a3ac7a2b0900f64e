"""Nested parts of Parquet, MATLAB and HDF5 files are read or reported."""

import pickle
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.io import savemat

from coview.io import find_ids, read_pairs, read_table

h5py = pytest.importorskip("h5py")
VALUES = np.arange(18).reshape(6, 3) + 0.5
IDS = ["p0", "p1", "p2", "p3", "p4", "p55"]
ORDER = [4, 2, 5, 0, 1, 3]


@pytest.fixture(autouse=True)
def write_second_view(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(VALUES, pd.Index(IDS, name="id"), list("xyz")).iloc[ORDER].to_csv("b.csv")


def assert_pairs(first, second="b.csv", **options):
    x, y = read_pairs(first, second, **options).views()
    assert len(x) == len(VALUES)
    assert_array_equal(x.read_shaped(), y.read_shaped())


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(6), pd.RangeIndex(1, 7, name="eid"), pd.RangeIndex(10, 22, 2)]
)
def test_parquet_range_index_is_an_id(index):
    frame = pd.DataFrame(VALUES, index, list("abc"))
    frame.to_parquet("a.parquet")
    frame.iloc[ORDER].add_prefix("other ").to_parquet("b.parquet")
    assert_pairs("a.parquet", "b.parquet")


def test_pandas_default_index_is_not_an_id_column():
    pd.DataFrame(VALUES[ORDER], columns=list("abc")).to_parquet("a.parquet")
    assert_pairs("a.parquet")
    assert read_table("a.parquet").text.is_empty()


def test_parquet_structs_nested_lists_and_odd_columns():
    columns = {
        "id": [name.encode() for name in IDS],
        "s": [{"a": row[0], "inner": [[row[1]], [row[2]]]} for row in VALUES],
        "wait": pd.to_timedelta(range(6), "h"),
        "token": [uuid.UUID(int=2**127 + row).bytes for row in range(6)],
        "words": [["a"]] * 6,
        "ragged": [[1.0] * row for row in range(6)],
    }
    pd.DataFrame(columns).to_parquet("a.parquet")
    with pytest.raises(ValueError, match=r"'ragged' holds lists of 1 to 5 .* --drop ragged"):
        read_pairs("a.parquet", "b.csv")
    assert_pairs("a.parquet", drop=["ragged"])
    table = read_table("a.parquet")
    assert table.columns == ["s.a", "s.inner_0_0", "s.inner_1_0"] and "'wait', 'words'" in table.notes[0]


def test_parquet_uuids_and_a_null_first_embedding():
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    ids = [uuid.UUID(int=2**127 + row) for row in range(6)]
    columns = {
        "id": arrow.array([value.bytes for value in ids], arrow.uuid()),
        "e": [None, *VALUES[1:].tolist()],
    }
    parquet.write_table(arrow.table(columns), "a.parquet")
    table = read_table("a.parquet")
    assert table.text["id"].to_list() == list(map(str, ids))
    assert_array_equal(table.values, [[np.nan] * 3, *VALUES[1:]])


def test_partition_keys_become_columns():
    frame = pl.DataFrame(VALUES).with_columns(id=pl.Series(IDS), site=pl.Series(["a b", "c"] * 3), year=2024)
    frame.to_pandas().to_parquet("a", partition_cols=["year", "site"])
    assert_pairs("a")
    assert read_table("a").text["site"].to_list() == ["a b"] * 3 + ["c"] * 3


@pytest.mark.parametrize(
    "ids",
    [
        np.array(IDS, "S")[:, None],
        np.array(IDS, "S")[None],
        np.array(IDS, "S3").view("S1").reshape(6, 3),
    ],
)
@pytest.mark.parametrize("ids_path", ["data/ids", "about/sample_id"])
def test_hdf5_ids_of_any_shape(ids, ids_path):
    with h5py.File("a.h5", "w") as file:
        file.update({"data/x": VALUES, ids_path: ids})
    assert_pairs("a.h5")


def test_ids_of_another_length_transpose_or_raise():
    np.savez("a.npz", x=VALUES.T, ids=IDS)
    assert_pairs("a.npz")
    assert_pairs("a.npz", "a.npz", transpose=True)
    for ids in (IDS[1:], np.array(IDS, object)):
        np.savez("a.npz", x=VALUES, ids=ids)
        with pytest.raises(ValueError, match="'ids' may hold the IDs"):
            read_pairs("a.npz", "b.csv")


def test_vector_with_matching_values_is_the_join_key():
    np.savez("a.npz", x=VALUES, who=IDS)
    assert_pairs("a.npz")
    np.savez("a.npz", x=VALUES[ORDER], captions=list("abcdef"))
    assert_pairs("a.npz")


def test_pandas_fixed_format_keeps_column_order():
    with h5py.File("a.h5", "w") as file:
        frame = file.create_group("df")
        frame.attrs.update(pandas_type=np.bytes_("frame"), nblocks=2)
        axes = {"axis0": list("abc"), "axis1": IDS, "block0_items": ["a", "c"], "block1_items": ["b"]}
        for key, labels in axes.items():
            frame[key] = np.array(labels, "S")
            frame[key].attrs["name"] = np.bytes_(pickle.dumps(None, 0))
        frame.update(block0_values=VALUES[:, [0, 2]], block1_values=VALUES[:, [1]])
    assert_pairs("a.h5")


def test_matlab_cells_structs_and_char_matrices():
    views = np.empty((1, 2), object)
    views[0] = [VALUES[:, :1].repeat(2, 1), sparse.csc_array(VALUES)]
    runs = np.array([(name, VALUES) for name in "ab"], [("name", object), ("X", object)])
    savemat("a.mat", {"X": views, "data": {"X": VALUES}, "runs": runs, "ids": IDS, "gnd": np.ones(6)})
    for part in ("X{2}", "data.X", "runs(2).X"):
        assert_pairs(f"a.mat::{part}")
    with pytest.raises(ValueError, match=r"several arrays \('X\{1\}', 'X\{2\}', 'data.X'"):
        read_table("a.mat")


def write_matlab_7_3(write_variables):
    with h5py.File("a.mat", "w", userblock_size=512) as file:

        def add_dataset(name, values, kind, **attributes):
            file[name] = values
            file[name].attrs.update(MATLAB_class=np.bytes_(kind), **attributes)
            return file[name].ref

        write_variables(file, add_dataset)
    with Path("a.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def test_matlab_7_3_sparse_matrices_and_string_arrays():
    def write_variables(file, add_dataset):
        matrix = sparse.csc_array(VALUES)
        file.update({"fea/data": matrix.data, "fea/ir": matrix.indices, "fea/jc": matrix.indptr})
        file["fea"].attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=6)
        add_dataset("gnd", np.ones((1, 6)), "double")
        add_dataset("ids", np.array([[0xDD000000, 2, 1, 1, 1, 1]], "u4"), "string", MATLAB_object_decode=3)
        # The header's offsets, the records of properties from byte 40, and the objects from byte 64.
        index = [4, 0, 40, 40, 64, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, *[0] * 6, 1, 0, 0, 1, 0, 1]
        text = np.frombuffer("".join(IDS).encode("utf-16-le").ljust(32, b"\0"), "u8")
        payload = np.r_[np.array([1, 2, 6, 1, *map(len, IDS)], "u8"), text]
        parts = [np.array(index, "u4").view("u1"), np.zeros(2), payload]
        cells = [add_dataset(f"#refs#/{i}", part, "uint8") for i, part in enumerate(parts)]
        file["#subsystem#/MCOS"] = np.array(cells, h5py.ref_dtype)

    write_matlab_7_3(write_variables)
    assert_pairs("a.mat")


def test_matlab_table_raises_instead_of_selecting_labels():
    def write_variables(file, add_dataset):
        add_dataset("gnd", np.ones((1, 6)), "double")
        add_dataset("T", np.zeros((1, 6), "u4"), "table", MATLAB_object_decode=3)

    write_matlab_7_3(write_variables)
    with pytest.raises(ValueError, match="T is a MATLAB table"):
        read_table("a.mat")
    assert find_ids([read_table("a.mat::gnd")])[0].values.shape == (6, 1)


def test_scipy_crash_becomes_value_error():
    savemat("a.mat", {"X": VALUES})
    content = bytearray(Path("a.mat").read_bytes())
    content[176] = 0  # The type of the matrix's numbers.
    Path("a.mat").write_bytes(content)
    with pytest.raises(ValueError, match=r"a.mat is not a MATLAB file, or is damaged"):
        read_table("a.mat")


def test_matlab_struct_title_is_not_an_id():
    savemat("a.mat", {"spectra": {"name": "spectra", "id": 7, "data": VALUES[ORDER]}})
    assert_pairs("a.mat::spectra.data")


def test_pytables_booleans_are_numbers():
    flags = (VALUES > 7).astype(np.uint8)
    # PyTables stores a boolean as an 8-bit bitfield, alone or inside a compound type.
    bitfield = h5py.h5t.STD_B8LE
    records = np.rec.fromarrays([np.array(IDS, "S3"), flags[:, 0]], names="id,flag")
    compound = h5py.h5t.create(h5py.h5t.COMPOUND, 4)
    compound.insert(b"id", 0, h5py.h5t.py_create(records.dtype["id"]))
    compound.insert(b"flag", 3, bitfield)
    with h5py.File("a.h5", "w") as file:
        frame = file.create_group("df")
        frame.attrs.update(pandas_type=np.bytes_("frame"), nblocks=1)
        for key, labels in {"axis0": list("abc"), "axis1": IDS, "block0_items": list("abc")}.items():
            frame[key] = np.array(labels, "S")
            frame[key].attrs["name"] = np.bytes_(pickle.dumps(None, 0))
        for key, values, file_type in ((b"df/block0_values", flags, bitfield), (b"rows", records, compound)):
            dataset = h5py.h5d.create(file.id, key, file_type, h5py.h5s.create_simple(values.shape))
            dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, values, file_type)
    assert_array_equal(read_table("a.h5::df").values, flags)
    assert_array_equal(read_table("a.h5::rows/flag").values, flags[:, :1])
