"""Invariance to units, order, dtype, storage and device."""

from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from references import ALL_METHODS, make_factor_views, make_small_model
from threadpoolctl import threadpool_info, threadpool_limits

import coview
from coview.data.autocorrelation import detect_block_layout
from coview.data.dataset import MultiViewDataset
from coview.runtime import limits
from coview.training import batches

seeds = st.integers(0, 10_000)
few_examples = settings(max_examples=4)


def fit_transform(method, X, Y, **params):
    return make_small_model(method, **params).fit(X, Y).transform(X)


@pytest.mark.parametrize("method", ALL_METHODS)
@few_examples
@given(seed=seeds)
def test_invariant_to_units_and_offsets(method, seed):
    rng = np.random.default_rng(seed)
    views = make_factor_views(80, seed=seed)
    changed = [(v + rng.uniform(-1e4, 1e4, v.shape[1])) * 10 ** rng.uniform(-9, 9, v.shape[1]) for v in views]
    np.testing.assert_allclose(fit_transform(method, *changed), fit_transform(method, *views), atol=1e-4)


@few_examples
@given(seed=seeds)
def test_wide_network_is_invariant_to_units_and_column_order(seed):
    rng = np.random.default_rng(seed)
    views = make_factor_views(40, (150, 100), seed=seed)
    changed = [rng.permutation(v * 10 ** rng.uniform(-6, 6, v.shape[1]), axis=1) for v in views]
    np.testing.assert_allclose(fit_transform("dccae", *changed), fit_transform("dccae", *views), atol=1e-3)


@pytest.mark.parametrize("method", ["cca", "kcca"])
@pytest.mark.parametrize("width", [6, 120])
@few_examples
@given(seed=seeds)
def test_invariant_to_row_and_column_order(method, width, seed):
    rng = np.random.default_rng(seed)
    X, Y = make_factor_views(80, (width, 5), seed=seed)
    rows = rng.permutation(80)
    shuffled = X[rows][:, rng.permutation(width)], Y[rows][:, rng.permutation(5)]
    # In a few orders the shared factors are autocorrelated by chance, and such rows are split in blocks.
    assume(not any(detect_block_layout(MultiViewDataset.from_inputs(*views)) for views in ((X, Y), shuffled)))
    np.testing.assert_allclose(fit_transform(method, *shuffled), fit_transform(method, X, Y)[rows], atol=1e-5)


@pytest.mark.parametrize("method", ALL_METHODS)
@few_examples
@given(seed=seeds)
def test_invariant_to_dtype_and_views_wrapper(method, seed):
    X, Y = (view.astype(np.float32) for view in make_factor_views(80, seed=seed))
    single = fit_transform(method, X, Y, random_state=seed)
    np.testing.assert_array_equal(fit_transform(method, X, coview.Views(Y), random_state=seed), single)
    double = fit_transform(method, X.astype(float), Y.astype(float), random_state=seed)
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    # Rounding can change a choice in ensemble selection.
    np.testing.assert_allclose(single, double, atol=0.3 if method == "autocca" else 1e-3)


@pytest.mark.parametrize("method", ALL_METHODS)
def test_invariant_to_block_size_and_storage(method, tmp_path, monkeypatch):
    X, Y = make_factor_views(500)
    params = {"rank": 50} if method == "kcca" else {}
    expected = make_small_model(method, **params).fit(X, Y)
    monkeypatch.setattr(limits, "BLOCK_VALUES", 300)
    np.save(tmp_path / "x.npy", X)
    with h5py.File(tmp_path / "y.h5", "w") as file:
        stored = np.load(tmp_path / "x.npy", mmap_mode="r"), file.create_dataset("y", data=Y)
        model = make_small_model(method, **params).fit(*stored)
        # AutoCCA's base models are fitted in float32, and rounding moves rows between clusters.
        transform_atol = 1e-4 if method == "autocca" else 1e-6
        predict_atol = 0.1 if method == "autocca" else 1e-6
        np.testing.assert_allclose(model.transform(stored[0]), expected.transform(X), atol=transform_atol)
        np.testing.assert_allclose(model.predict(stored[0]), expected.predict(X), atol=predict_atol)


@pytest.mark.parametrize("method", ["cca", "kcca", "dccae"])
def test_tensor_code_path_matches_numpy(method):
    """A device other than plain "cpu" sends the large products through PyTorch, as CUDA does."""
    X, Y = (view[::-1, ::-1] for view in make_factor_views())
    np.testing.assert_allclose(
        fit_transform(method, X, Y, device="cpu:0"), fit_transform(method, X, Y), atol=1e-6
    )


def test_concurrent_fits_restore_blas_thread_counts():
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        before = threadpool_info()
        list(pool.map(lambda n: fit_transform("cca", *make_factor_views(n)), range(100, 500, 10)))
        assert threadpool_info() == before


def test_torch_dataset_matches_arrays():
    X, Y = make_factor_views()
    model = make_small_model("dccae").fit(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)))
    np.testing.assert_allclose(model.transform(X), fit_transform("dccae", X, Y), atol=1e-6)


def test_streaming_rows_sorted_by_class_matches_in_memory_score(monkeypatch):
    rng = np.random.default_rng(0)
    classes = np.repeat(np.arange(5), 1200)
    X, Y = (2 * rng.normal(size=(5, 8))[classes] + rng.normal(size=(6000, 8)) for _ in range(2))
    in_memory = make_small_model("dcca", n_components=4, max_epochs=8).fit(X, Y).score(X, Y)
    monkeypatch.setattr(batches, "MAX_RESIDENT_BYTES", 0)
    monkeypatch.setattr(batches, "SHUFFLE_BUFFER_BYTES", 64 * 800)
    assert make_small_model("dcca", n_components=4, max_epochs=8).fit(X, Y).score(X, Y) > in_memory - 0.05
