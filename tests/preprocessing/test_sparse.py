"""Sparse views give the results of dense ones, without being converted to dense."""

import numpy as np
import pytest
from references import make_factor_views, make_small_model
from scipy import sparse

import coview
from coview.data.blocks import CenteredSparseMatrix, compute_squared_row_norms
from coview.data.summary import ColumnSummary
from coview.preprocessing import Counts, Reduce
from coview.preprocessing.scaling import Scaler


def make_sparse_views(n=1500):
    X, Y = make_factor_views(n, (600, 5))
    return sparse.csr_array(np.maximum(X - 2 * X.std(axis=0), 0)), Y


@pytest.fixture
def forbid_dense(monkeypatch):
    """Return a function that makes converting the whole view to dense fail."""

    def patch_toarray():
        toarray = sparse.csr_array.toarray

        def convert_if_small(matrix, *arguments, **options):
            assert matrix.shape != (1500, 600)
            return toarray(matrix, *arguments, **options)

        monkeypatch.setattr(sparse.csr_array, "toarray", convert_if_small)
        monkeypatch.setattr(CenteredSparseMatrix, "toarray", None)

    return patch_toarray


@pytest.mark.parametrize("preprocess", [None, [[Counts(), Reduce(30)], None]], ids=repr)
def test_linear_fits_agree(preprocess, forbid_dense):
    X, Y = make_sparse_views()
    model = coview.LinearCCA(2, reg=0.5, preprocess=preprocess)
    expected = model.fit_transform(X.toarray(), Y)
    forbid_dense()
    np.testing.assert_allclose(model.fit_transform(X, Y), expected, atol=2e-3)


@pytest.mark.parametrize("approximation", ["nystroem", "fourier"])
def test_kernel_fits_agree(approximation):
    X, Y = make_sparse_views()
    model = make_small_model("kcca", rank=50, approximation=approximation)
    np.testing.assert_allclose(model.fit_transform(X, Y), model.fit_transform(X.toarray(), Y), atol=1e-6)


def test_network_multiplies_sparse_rows_in_first_layer(monkeypatch):
    X, Y = make_sparse_views(2000)
    dense = make_small_model("dcca", max_epochs=10).fit(X[:1500].toarray(), Y[:1500])
    monkeypatch.setattr(CenteredSparseMatrix, "toarray", None)
    model = make_small_model("dcca", max_epochs=10).fit(X[:1500], Y[:1500])
    assert model.score(X[1500:], Y[1500:]) > dense.score(X[1500:], Y[1500:]) - 0.05 > 1.2
    np.testing.assert_allclose(model.transform(X), model.transform(X.toarray()), atol=1e-6)


def test_autoencoder_reconstructs_sparse_rows():
    X, Y = make_sparse_views()
    reconstruction = make_small_model("dccae", max_epochs=20).fit(X, Y).reconstruct(X)
    assert np.corrcoef(reconstruction.ravel(), X.toarray().ravel())[0, 1] > 0.3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scaler_centers_sparse_column_with_large_offset(dtype):
    X = make_sparse_views()[0].toarray()
    X[:, 0] = 1e9 + np.random.default_rng(0).normal(size=len(X))
    scaler = Scaler.from_summary(ColumnSummary.from_block(X, 0), "standard")
    scaled = scaler(sparse.csr_array(X), dtype)
    assert isinstance(scaled, CenteredSparseMatrix)
    np.testing.assert_allclose(compute_squared_row_norms(scaled), np.sum(scaler(X) ** 2, axis=1), rtol=1e-4)
