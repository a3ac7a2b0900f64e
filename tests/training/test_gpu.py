"""Compares CUDA with CPU results. The distributed tests also use a GPU if one is available."""

import numpy as np
import pytest
import torch
from references import ALL_METHODS, DEEP_METHODS, make_factor_views, make_small_model
from scipy.sparse import csr_array
from training.test_checkpoints import fit_until_killed

import coview
from coview.runtime.distributed import ProcessGroup

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def fit_on_gpu_and_cpu(method, X, Y, **params):
    return [make_small_model(method, device=device, **params).fit(X, Y) for device in ("cuda", "cpu")]


@pytest.mark.parametrize("method", ALL_METHODS)
def test_gpu_model_loads_on_cpu(method, tmp_path):
    X, Y = make_factor_views()
    model = make_small_model(method, device="cuda").fit(X, Y)
    model.save(tmp_path / "m.coview")
    loaded = coview.load(tmp_path / "m.coview").set_params(device="cpu")
    np.testing.assert_allclose(loaded.transform(X), model.transform(X), atol=1e-3)
    np.testing.assert_allclose(loaded.predict(X), model.predict(X), atol=1e-3)


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize("form", ["reversed", "sparse", "missing"])
def test_gpu_fit_matches_cpu_fit(method, form):
    X, Y = make_factor_views()
    inputs = {"reversed": X[:, ::-1], "sparse": csr_array(X * (X > 1)), "missing": np.where(X > 4, np.nan, X)}
    X = inputs[form]
    params = {"precision": "float64"} if method in DEEP_METHODS else {}
    gpu_model, cpu_model = fit_on_gpu_and_cpu(method, X, Y, missing="mean", **params)
    np.testing.assert_allclose(gpu_model.transform(X), cpu_model.transform(X), atol=1e-4)


@pytest.mark.parametrize(
    "params", [{"solver": "trace"}, {"independence": True}, {"n_private": 2}, {"chunk_size": 16}]
)
def test_gpu_fit_matches_cpu_fit_for_each_objective(params):
    X, Y = make_factor_views()
    gpu_model, cpu_model = fit_on_gpu_and_cpu("dccae", X, Y, precision="float64", **params)
    np.testing.assert_allclose(gpu_model.transform(X), cpu_model.transform(X), atol=1e-4)


def test_checkpoint_resumes_on_gpu(tmp_path, monkeypatch):
    X, Y = make_factor_views()
    params = {"device": "cuda", "precision": "float64", "max_epochs": 6, "batch_size": 32}
    expected = make_small_model("dccae", **params).fit(X, Y).transform(X)
    model = make_small_model("dccae", checkpoint_dir=tmp_path, **params)
    fit_until_killed(monkeypatch, model, 25)
    np.testing.assert_allclose(model.fit(X, Y).transform(X), expected, atol=1e-8)


def test_float32_convolutions_do_not_use_tf32():
    X, Y = make_factor_views(300, (256, 5))
    X = X.reshape(-1, 16, 16)
    initial_precision = torch.backends.cudnn.conv.fp32_precision
    model = make_small_model("dcca", device="cuda", precision="float32", conv_channels=64).fit(X, Y)
    np.testing.assert_allclose(model.transform(X), model.set_params(device="cpu").transform(X), atol=3e-5)
    assert torch.backends.cudnn.conv.fp32_precision == initial_precision


@pytest.mark.parametrize("backend", [None, "nccl", "gloo", "cpu:gloo,cuda:nccl"])
def test_all_reduce_accepts_cpu_and_gpu_data_on_every_backend(backend, tmp_path):
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/rendezvous", world_size=1, rank=0)
    try:
        processes = ProcessGroup(distributed=True)
        # NCCL allows one process per GPU, so a group of one simulates a larger one.
        processes.world_size = 2
        tensor = torch.ones(3, device="cuda")
        processes.all_reduce_tensor(tensor)
        assert tensor.tolist() == [1, 1, 1]
        assert processes.all_reduce_array(np.arange(3.0)[::-1]).tolist() == [2, 1, 0]
    finally:
        torch.distributed.destroy_process_group()
