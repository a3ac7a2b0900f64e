"""Built-in dense networks are applied from their weights, without PyTorch."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from devices import parametrize_devices
from references import make_factor_views, make_small_model
from scipy import sparse

import coview
from coview.data.blocks import CenteredSparseMatrix
from coview.features.network import Network
from coview.nn.networks import ACTIVATIONS

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures"

APPLY_MODELS = """
import sys
import numpy as np
import coview
from coview.cli import main
from coview.estimators.storage import load_for_inference

for path in sys.argv[1:]:
    model = load_for_inference(path)
    rows = np.random.default_rng(0).normal(size=(30, *model.view_shapes_[0]))
    assert np.isfinite(model.transform(rows)).all() and np.isfinite(model.predict(rows)).all()
np.save("features.npy", load_for_inference("m.coview").transform(np.load("x.npy")))
for line in ("transform x.npy", "predict x.npy", "match x.npy y.npy", "score x.npy y.npy --by-position"):
    command, *arguments = line.split()
    assert main([command, "m.coview", *arguments]) == 0
assert not sys.modules.keys() & {"sklearn", "torch"}
for path in [*sys.argv[1:], "m.coview"]:
    model = coview.load(path)
    model.transform(np.ones((2, *model.view_shapes_[0])))
assert "torch" not in sys.modules
"""


def make_network(kind="MLP", activation="relu", batch_norm=True, hidden=(7, 6, 5, 4)):
    """Every parameter and buffer is random, including those that are initialized to 0 or 1."""
    config = {"kind": kind, "n_inputs": 9, "n_outputs": 3, "hidden": hidden}
    config |= {"activation": activation, "batch_norm": batch_norm}
    network = Network.from_config(config, (9,), 3, seed=0, glorot=False)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in network.module.double().eval().state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.01 if name.endswith("running_var") else -1, 1, generator=generator)
    return network


@pytest.mark.parametrize(("batch_norm", "hidden"), [(True, (7, 6, 5, 4)), (False, (7, 6)), (True, ())])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("kind", ["MLP", "ShortcutMLP", "BoundedMLP"])
@parametrize_devices
def test_forward_pass_matches_module(kind, activation, batch_norm, hidden, device):
    network = make_network(kind, activation, batch_norm, hidden)
    rows = np.random.default_rng(0).normal(size=(20, 9))
    expected = network.module(torch.tensor(rows)).detach().numpy()
    loaded = Network.from_record(network.to_record())
    centered = CenteredSparseMatrix(sparse.csr_array(rows + 1), np.ones(9))
    for actual in (loaded(rows), loaded(centered), loaded(torch.tensor(rows, device=device)).cpu()):
        np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize(
    "change", [{"hidden": (7, 6, 5)}, {"hidden": (7, 6, 9, 4)}, {"n_inputs": 8}], ids=str
)
def test_weights_must_match_config(change):
    record = make_network().to_record()
    with pytest.raises(ValueError, match="do not fit"):
        Network.from_record(record | {"recipe": record["recipe"] | change})


def test_module_of_loaded_model_is_used_by_transform(tmp_path):
    X, Y = make_factor_views()
    model = make_small_model("dcca").fit(X, Y)
    model.save(tmp_path / "m.coview")
    loaded = coview.load(tmp_path / "m.coview")
    module = loaded.view_model(0).features.module
    assert isinstance(module, torch.nn.Module) and not module.training
    np.testing.assert_array_equal(loaded.transform(X), model.transform(X))
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert np.ptp(loaded.transform(X), axis=0).max() == 0


def test_saved_dense_models_are_applied_without_importing_torch(tmp_path):
    X, Y = make_factor_views(300)
    model = make_small_model("dccae", batch_norm=True, decoder="bounded").fit(X[:200], Y[:200])
    model.save(tmp_path / "m.coview")
    np.save(tmp_path / "x.npy", X[200:])
    np.save(tmp_path / "y.npy", Y[200:])
    names = ["format1-dcca", "format3-splitae", "format4-autocca-deep", "format4-dccae-pretrained"]
    paths = [FIXTURE_DIRECTORY / f"{name}.coview" for name in names]
    result = subprocess.run(
        [sys.executable, "-c", APPLY_MODELS, *paths], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(np.load(tmp_path / "features.npy"), model.transform(X[200:]), atol=1e-6)
