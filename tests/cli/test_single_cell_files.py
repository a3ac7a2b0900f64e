"""AnnData, MuData and 10x files stay sparse, and results go back into them."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.io import mmwrite

from coview.io import read_pairs, read_table

anndata, h5py = pytest.importorskip("anndata"), pytest.importorskip("h5py")
RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(np.exp(RNG.normal(size=(80, 1)) * RNG.normal(0, 0.4, 24))).astype(np.int32)
CELLS, NAMES = [f"AAC{row}-1" for row in range(80)], [f"g{j}" for j in range(20)] + list("pqrs")
TYPES = ["Gene Expression"] * 20 + ["Antibody Capture"] * 4


def make_anndata(columns, rows=slice(None)):
    obs, var = pd.DataFrame(index=CELLS).iloc[rows], pd.DataFrame(index=NAMES[columns])
    return anndata.AnnData(sparse.csr_matrix(COUNTS[rows, columns].astype(np.float32)), obs, var)


@pytest.fixture(autouse=True)
def single_cell_files(run):
    matrix = sparse.csc_array(COUNTS.T)
    with h5py.File("ten.h5", "w") as file:
        text = {"barcodes": CELLS, "features/name": NAMES, "features/feature_type": TYPES}
        file.update({f"matrix/{key}": np.array(values, "S") for key, values in text.items()})
        file.update({f"matrix/{key}": getattr(matrix, key) for key in ("data", "indices", "indptr", "shape")})
    Path("ten").mkdir()
    with gzip.open("ten/matrix.mtx.gz", "wb") as file:
        mmwrite(file, matrix)
    pd.DataFrame({"id": range(24), "name": NAMES, "type": TYPES}).to_csv(
        "ten/features.tsv.gz", sep="\t", header=False, index=False
    )
    Path("ten/barcodes.tsv").write_text("\n".join(CELLS))
    with h5py.File("both.h5mu", "w") as file:
        anndata.io.write_elem(
            file,
            "mod",
            {"rna": make_anndata(slice(20)), "prot": make_anndata(slice(20, 24), slice(None, None, -1))},
        )
        anndata.io.write_elem(file, "obs", pd.DataFrame({"donor": list("xy") * 40}, CELLS))
        file["mod"].attrs["mod-order"] = ["rna", "prot"]
    make_anndata(slice(20)).write_h5ad("rna.h5ad")


@pytest.mark.parametrize("source", ["ten.h5", "ten", "both.h5mu"])
def test_multimodal_file_gives_sparse_views(monkeypatch, source):
    monkeypatch.setattr("coview.runtime.limits.BLOCK_VALUES", 1)
    paired = read_pairs(source, drop=["g1"])
    assert paired.ids.to_series().to_list() == CELLS
    for view, columns in zip(paired.views(), ([0, *range(2, 20)], range(20, 24)), strict=True):
        assert view.columns == [NAMES[j] for j in columns]
        assert source == "ten" or view.values.is_sparse
        for rows in (slice(3, 70), np.array([70, 2, 2, 41, 3])):
            assert_array_equal(view.read_block(rows).toarray(), COUNTS[rows][:, columns])


def test_parts_are_selected_by_name():
    assert read_table("ten.h5::prot").columns == read_table("ten::antibody_capture").columns == list("pqrs")
    assert read_table("both.h5mu::prot", text_columns=["donor"]).text["donor"].to_list() == list("yx") * 40
    with pytest.raises(ValueError, match=r"several modalities \('rna', 'prot'\)"):
        read_table("both.h5mu")
    filtered = make_anndata(slice(5))
    filtered.raw = make_anndata(slice(20))
    filtered.write_h5ad("a.h5ad")
    raw = read_table("a.h5ad::raw")
    assert raw.columns == NAMES[:20]
    assert_array_equal(raw.values[:].toarray(), COUNTS[:, :20])


def write_old_layout():
    matrix = sparse.csr_array(COUNTS[:, :20])
    with h5py.File("old.h5ad", "w") as file:
        file["obs"] = np.rec.fromarrays(
            [np.array(CELLS, "S"), np.arange(80, dtype="i1") % 2], names="index,kind"
        )
        file["var"] = np.rec.fromarrays([np.array(NAMES[:20], "S")], names="index")
        file["uns/kind_categories"] = np.array(["B", "T"], "S")
        file.update({f"X/{key}": getattr(matrix, key) for key in ("data", "indices", "indptr")})
        file["X"].attrs.update(h5sparse_format="csr", h5sparse_shape=matrix.shape)


def test_legacy_anndata_layout_is_read():
    write_old_layout()
    table = read_table("old.h5ad", text_columns=["kind"])
    assert (table.text.row(1), table.columns) == ((CELLS[1], "T"), NAMES[:20])
    assert_array_equal(table.values[:].toarray(), COUNTS[:, :20])


def test_out_of_range_sparse_index_is_refused():
    with h5py.File("rna.h5ad", "r+") as file:
        file["X/indices"][5] = 10**9
    with pytest.raises(ValueError, match=r"rna.h5ad is damaged"):
        read_table("rna.h5ad").find_missing_values()


def test_features_are_written_to_obsm(run):
    run("fit ten.h5 --method cca -k 2")
    run("transform model.coview rna.h5ad -o z.npy")
    write_old_layout()
    make_anndata(slice(20)).to_df().T.to_csv("transposed.csv")
    for source in ("rna.h5ad", "old.h5ad", "both.h5mu::rna", "ten.h5 --view 0", "ten::rna", "transposed.csv"):
        run(f"transform model.coview {source} -o z.h5ad")
        copy = anndata.read_h5ad("z.h5ad")
        assert_array_equal(copy.to_df().loc[CELLS, NAMES[:20]], COUNTS[:, :20])
        assert_allclose(copy.obsm["X_coview"], np.load("z.npy"), atol=1e-4)
    run("transform model.coview both.h5mu::rna -o z.h5mu")
    assert_allclose(read_table("z.h5mu::rna/obsm/X_coview").values, np.load("z.npy"))
    assert "joint embedding of 80 rows" in run("transform model.coview ten.h5").err
    assert "give --view" in run("predict model.coview ten.h5", 1).err


def test_predictions_are_written_to_anndata_matrix(run):
    run("fit ten.h5 --method cca -k 2")
    for options in ("", "--interval 0.9"):
        run(f"predict model.coview rna.h5ad -o p.csv {options}")
        run(f"predict model.coview rna.h5ad -o p.h5ad {options}")
        actual, expected = anndata.read_h5ad("p.h5ad"), pd.read_csv("p.csv", index_col=0)
        assert (list(actual.obs_names), list(actual.var_names)) == (CELLS, list(expected.columns))
        assert_allclose(actual.X, expected, rtol=1e-6)


def test_few_missing_genes_are_imputed_and_many_are_refused(run):
    run("fit both.h5mu --method cca -k 2")
    make_anndata(slice(2, 20)).write_h5ad("few.h5ad")
    assert "lacks 2 of the model's 20 columns" in run("transform model.coview few.h5ad -o few.npy").err
    make_anndata(slice(20)).to_df().assign(g0=np.nan, g1=np.nan).to_csv("gaps.csv")
    run("transform model.coview gaps.csv -o gaps.npy")
    assert_allclose(np.load("few.npy"), np.load("gaps.npy"), atol=1e-4)
    make_anndata(slice(3, 20)).write_h5ad("many.h5ad")
    assert "lacks 3 columns of view 0" in run("transform model.coview many.h5ad", 1).err
