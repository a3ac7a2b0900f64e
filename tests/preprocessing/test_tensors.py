"""Steps, feature maps and inference give the same results on PyTorch tensors as on NumPy arrays."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from devices import parametrize_devices
from references import make_factor_views, make_small_model
from scipy import sparse

import coview
from coview.data.dataset import MultiViewDataset
from coview.data.sources import RowSource
from coview.features import network
from coview.preprocessing import CLR, Blank, Counts, Fill, Lags, Log, Reduce, TfIdf, UnitLength


@pytest.fixture(autouse=True)
def forbid_implicit_conversion(monkeypatch):
    """Make NumPy functions reject CPU tensors, as they reject CUDA tensors."""

    def reject_conversion(*arguments, **options):
        raise TypeError("a tensor was passed to NumPy")

    monkeypatch.setattr(torch.Tensor, "__array__", reject_conversion)


def make_counts_with_nan(dtype):
    rng = np.random.default_rng(0)
    X, Y = make_factor_views(300, (20, 5), noise=0.5)
    X = rng.poisson(np.exp(2 + X / 4)).astype(dtype)
    X[rng.random(X.shape) < 0.05] = np.nan
    X[7] = np.nan
    return X, Y


def assert_tensor_matches(actual, expected, device, tolerance):
    assert actual.device.type == torch.device(device).type
    np.testing.assert_allclose(actual.cpu().numpy(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
@pytest.mark.parametrize(
    "step",
    [
        Blank(3),
        Blank(columns=[1]),
        CLR(),
        Counts(),
        Counts(depth=False),
        Fill(),
        Lags(3, 2),
        Log(),
        Log(only_skewed=True),
        Reduce(6),
        TfIdf(),
        UnitLength(),
    ],
    ids=repr,
)
@parametrize_devices
def test_step_matches_numpy(step, dtype, tolerance, device):
    X, Y = make_counts_with_nan(dtype)
    step = step.fit(MultiViewDataset.from_inputs(X, Y), 0)
    expected = step.apply(X)
    if expected.dtype == np.float32:
        tolerance = 1e-4
    rows = torch.tensor(X, device=device)
    assert_tensor_matches(step.apply(rows), expected, device, tolerance)
    assert_tensor_matches(rows, X, device, 0)
    outputs = np.nan_to_num(expected)
    assert_tensor_matches(
        step.invert(torch.tensor(outputs, device=device)), step.invert(outputs), device, tolerance
    )


@parametrize_devices
def test_counts_are_validated_on_tensors(device):
    X, Y = make_counts_with_nan(np.float64)
    step = Counts().fit(MultiViewDataset.from_inputs(X, Y), 0)
    with pytest.raises(ValueError, match="negative"):
        step.apply(torch.tensor(-X, device=device))
    with pytest.raises(ValueError, match="fractions"):
        step.apply(torch.tensor(X + 0.5, device=device))


def assert_inference_matches_cpu(model, X, Y, device, **metadata):
    def run_inference():
        pairwise = {name: (values, values) for name, values in metadata.items()}
        return {
            "transform": model.transform(X, **metadata),
            "predict": model.predict(X, **metadata),
            "reverse predict": model.predict(Y, view=1, **metadata),
            "match_keys": model.match_keys(X, **metadata),
            "similarity": model.similarity(X, Y, **pairwise),
            "correlations": model.correlations(X, Y, **metadata),
        }

    expected = run_inference()
    model.set_params(device=device)
    for name, actual in run_inference().items():
        assert type(actual) is np.ndarray and actual.dtype == expected[name].dtype
        np.testing.assert_allclose(actual, expected[name], rtol=1e-3, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("cca", {"confounds": [0]}),
        ("kcca", {}),
        ("kcca", {"kernel": "poly"}),
        ("kcca", {"kernel": "exponential"}),
        ("kcca", {"approximation": "fourier", "rank": 101}),
        ("dccae", {"batch_norm": True}),
        ("autocca", {}),
    ],
    ids=str,
)
@parametrize_devices
def test_inference_matches_cpu(method, params, dtype, device):
    X, Y = (view.astype(dtype) for view in make_factor_views(300))
    Y = Y**2
    model = make_small_model(method, device="cpu", **params).fit(X, Y)
    pipeline = model.view_model(0)
    assert_tensor_matches(
        pipeline.transform(torch.tensor(X, device=device)), model.transform(X), device, 1e-3
    )
    assert_inference_matches_cpu(model, X, Y, device)


@pytest.mark.parametrize("is_sparse", [False, True])
@parametrize_devices
def test_inference_with_steps_matches_cpu(is_sparse, device):
    X, Y = make_counts_with_nan(np.float64)
    X = sparse.csr_array(np.nan_to_num(X)) if is_sparse else X
    preprocess = [[Counts(), Reduce(8)], [Lags(1, 1), UnitLength()]]
    model = coview.LinearCCA(2, preprocess=preprocess, missing="auto", device="cpu").fit(X, Y)
    assert_inference_matches_cpu(model, X, Y, device)


@parametrize_devices
def test_inference_with_covariates_matches_cpu(device):
    X, Y = make_factor_views()
    covariates = pd.DataFrame({"age": X[:, 0] ** 2, "site": ["a", "b"] * 100})
    model = coview.LinearCCA(2, device="cpu").fit(X, Y, covariates=covariates)
    assert_inference_matches_cpu(model, X, Y, device, covariates=covariates)


@parametrize_devices
def test_convolutional_network_is_copied_at_most_once(device, monkeypatch):
    X, Y = (view.reshape(-1, 10, 10) for view in make_factor_views(widths=(100, 100)))
    model = make_small_model("dcca", device="cpu").fit(X, Y)
    expected = model.transform(X)
    copied_modules = []
    deepcopy = network.deepcopy
    monkeypatch.setattr(network, "deepcopy", lambda module: copied_modules.append(module) or deepcopy(module))
    monkeypatch.setattr("coview.estimators.inference.compute_block_size", lambda *_: 50)
    np.testing.assert_allclose(model.set_params(device=device).transform(X), expected, atol=1e-4)
    assert len(copied_modules) == (device == "cuda")


@pytest.mark.parametrize("method", ["kcca", "dcca"])
@pytest.mark.parametrize("function", ["transform", "predict", "match_keys"])
@parametrize_devices
def test_blocks_and_fitted_state_are_uploaded_once(method, function, device, monkeypatch):
    X, Y = make_factor_views()
    model = make_small_model(method, device="cpu", preprocess=UnitLength()).fit(X, Y)
    getattr(model, function)(X)
    uploads = []
    from_numpy = torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda array: uploads.append(array) or from_numpy(array))
    model.set_params(device=device)
    state_upload_counts = []
    for block_size in (100, 50):
        uploads.clear()
        monkeypatch.setattr("coview.estimators.inference.compute_block_size", Mock(return_value=block_size))
        getattr(model, function)(X)
        blocks = [array for array in uploads if array.shape == (block_size, X.shape[1])]
        np.testing.assert_array_equal(np.vstack(blocks), X)
        state_upload_counts.append(sum(array.ndim == 2 for array in uploads) - len(blocks))
    if device == "cuda":
        # CPU tensors share memory with their arrays, so those are not cached.
        assert state_upload_counts[0] == state_upload_counts[1]


@parametrize_devices
def test_tensor_input_is_not_read_on_the_host(device, monkeypatch):
    X, Y = make_counts_with_nan(np.float64)
    model = coview.LinearCCA(2, preprocess=[Counts(), None], missing="mean", device="cpu").fit(X, Y)
    expected = model.transform(X)
    monkeypatch.setattr(RowSource, "read_block", None)
    monkeypatch.setattr("coview.estimators.inference.compute_block_size", lambda *_: 70)
    rows = torch.tensor(X, device=device)
    np.testing.assert_allclose(model.set_params(device=device).transform(rows), expected, atol=1e-10)
    rows[100, 2] = np.inf
    with pytest.raises(ValueError, match="row 100, column 2"):
        model.transform(rows)
