"""Results keep their IDs as text, in every format."""

import csv
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from coview.io import Table, read_table, write_blocks, write_table
from coview.io.anndata_output import write_anndata_features
from coview.io.writing import prepend_id_columns, write_frames

IDS = ["00042", "=1+1", "-7", "@home", "'=quoted", 'a,"b"', "+1-2", "<r><b</r>"]
COLUMNS = ["=SUM(A1)", "<script>"]
VALUES = np.random.default_rng(0).normal(size=(len(IDS), 2))


@pytest.mark.parametrize("extension", ["csv", "tsv", "csv.gz", "parquet", "xlsx"])
def test_blocks_round_trip(tmp_path, extension):
    if extension == "xlsx":
        pytest.importorskip("xlsxwriter")
    write_blocks(path := tmp_path / f"a.{extension}", [VALUES[:3], VALUES[3:]], columns=COLUMNS, ids=IDS)
    table = read_table(path)
    assert (table.text["id"].to_list(), table.columns) == (IDS, COLUMNS)
    assert_allclose(table.values, VALUES, rtol=1e-15)
    assert list(tmp_path.iterdir()) == [path]


def test_npy_in_blocks(tmp_path):
    images = np.arange(6000.0).reshape(1000, 2, 3)
    write_blocks(tmp_path / "a.npy", np.split(images, [1, 400]))
    assert_array_equal(np.load(tmp_path / "a.npy"), images)


def test_no_csv_cell_starts_a_formula(tmp_path):
    write_table(tmp_path / "a.csv", VALUES, columns=COLUMNS, ids=IDS)
    header, *rows = csv.reader((tmp_path / "a.csv").read_text().splitlines())
    assert header == ["id", "'=SUM(A1)", "<script>"]
    assert [row[0] for row in rows] == [
        "00042",
        "'=1+1",
        "-7",
        "'@home",
        "''=quoted",
        'a,"b"',
        "'+1-2",
        IDS[-1],
    ]


def test_no_workbook_cell_is_a_formula(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    write_table(tmp_path / "a.xlsx", VALUES, columns=COLUMNS, ids=IDS)
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    cells = [*sheet["A"][1:], *sheet[1][1:]]
    assert [(cell.value, cell.data_type) for cell in cells] == [(text, "s") for text in IDS + COLUMNS]


@pytest.mark.parametrize("extension", ["csv", "parquet", "npy"])
def test_failed_write_keeps_the_existing_file(tmp_path, extension):
    def generate_blocks():
        yield VALUES
        raise ValueError("bad row")

    (path := tmp_path / f"a.{extension}").write_text("earlier")
    with pytest.raises(ValueError, match="bad row"):
        write_blocks(path, generate_blocks())
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier", [path])


@pytest.mark.parametrize("ids", [IDS[1:], [*IDS, "more"]])
def test_ids_must_match_the_rows(tmp_path, ids):
    with pytest.raises(ValueError, match="not the number of rows"):
        write_table(tmp_path / "a.csv", VALUES, ids=ids)


def test_id_columns_yield_their_names_to_result_columns(tmp_path):
    ids = pl.DataFrame({"Rank": ["a"], "rank_id": ["b"], "Unnamed: 0": ["c"]})
    frame = prepend_id_columns(ids, pl.DataFrame({"rank": [1], "id": [2]}))
    assert frame.row(0, named=True) == {"Rank_id": "a", "rank_id_id": "b", "id_id": "c", "rank": 1, "id": 2}
    write_table(tmp_path / "a.csv", [[0.5]], ids=pl.DataFrame({"column_1": ["a"]}))
    assert (tmp_path / "a.csv").read_text() == "column_1_id,column_1\na,0.5\n"


def test_categorical_columns_are_escaped(tmp_path):
    write_frames(tmp_path / "a.csv", [pl.Series("level", ["=1+1"], pl.Categorical).to_frame()])
    assert (tmp_path / "a.csv").read_text() == "level\n'=1+1\n"


def test_sparse_h5ad_has_one_index_dtype_and_keeps_reserved_names_apart(tmp_path):
    anndata = pytest.importorskip("anndata")
    h5py = pytest.importorskip("h5py")
    values = sparse.csr_array(np.array([[0, 1.5], [0, 0], [2.5, 3.5]]))
    text = pl.DataFrame({name: [name] * 3 for name in ("_index", "a/b", "a_b", "coview_cluster")})
    path = tmp_path / "a.h5ad"
    write_anndata_features(path, Table("a.npz", values, text=text), None, VALUES[:3], np.array([2, 0, 1]))
    with h5py.File(path) as file:
        assert file["X/indices"].dtype == file["X/indptr"].dtype
    data = anndata.read_h5ad(path)
    assert_array_equal(data.X.toarray(), values.toarray())
    assert data.obs.iloc[0].tolist() == [*text.columns, 2]
    assert data.obs["coview_cluster"].isna().tolist() == [False, True, False]


WRITE_UNDER_SIZE_LIMITS = """
import errno, pathlib, resource
import anndata, numpy as np, polars as pl, scipy.sparse
from coview.io import Table
from coview.io.anndata_output import write_anndata_features, write_anndata_predictions

values = np.random.default_rng(0).normal(size=(3000, 8))
ids = pl.DataFrame({"id": [f"P{row}" for row in range(3000)]})
anndata.AnnData(values).write_h5ad("source.h5ad")
path = pathlib.Path("output.h5ad")
writers = [
    lambda: write_anndata_features(path, Table("a.csv", values), ids, values),
    lambda: write_anndata_features(path, Table("a.npz", scipy.sparse.csr_array(values)), ids, values),
    lambda: write_anndata_features(path, Table("source.h5ad", values), None, values),
    lambda: write_anndata_predictions(path, Table("a.csv", values, ids=ids), np.split(values, 3), None, 8),
]
hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
for write in writers:
    resource.setrlimit(resource.RLIMIT_FSIZE, (hard_limit, hard_limit))
    write()
    size = path.stat().st_size
    path.unlink()
    for limit in np.linspace(0, size - 1, 12, dtype=int).tolist():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard_limit))
        try:
            write()
        except OSError as error:
            assert error.errno == errno.EFBIG, error
        assert [entry.name for entry in path.parent.iterdir()] == ["source.h5ad"]
"""


def test_failed_h5ad_write_raises_os_error_and_leaves_no_file(tmp_path):
    pytest.importorskip("anndata")
    pytest.importorskip("resource")
    # HDF5 would crash at exit, which only a subprocess shows.
    result = subprocess.run(
        [sys.executable, "-c", WRITE_UNDER_SIZE_LIMITS], cwd=tmp_path, capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
