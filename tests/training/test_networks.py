import threading

import numpy as np
import torch
from references import make_factor_views, make_small_model
from threadpoolctl import threadpool_info, threadpool_limits

import coview
from coview.data.dataset import MultiViewDataset
from coview.evaluation.model_utils import fit_clone
from coview.nn import MLP, Traits
from coview.nn.networks import initialize_weights


class ResidualEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.nonlinear = MLP(6, 2, (8,))
        self.linear = torch.nn.Linear(6, 2)

    def forward(self, rows):
        assert not any("forward" in vars(layer) for layer in self.modules())
        return self.nonlinear(rows) + self.linear(rows)


def test_initialize_weights_reaches_nested_layers():
    with torch.device("meta"):
        uninitialized = ResidualEncoder()
    weights = [
        tensor
        for name, tensor in initialize_weights(uninitialized, 0).state_dict().items()
        if "weight" in name
    ]
    assert len(weights) == 4 and all(tensor.abs().min() > 0 for tensor in weights)


def test_custom_module_is_unmodified_and_its_traits_are_used():
    module = ResidualEncoder()
    noises = []
    for traits in (None, Traits(linear=True, output="linear")):
        module.traits = traits
        model = make_small_model("dcca", encoder=(module, "mlp"), precision="bfloat16").fit(
            *make_factor_views()
        )
        noises.append(model.settings_["input_noise"][0])
    assert noises[0] > noises[1] == 0


def test_subsample_fit_uses_settings_of_full_dataset():
    dataset = MultiViewDataset.from_inputs(*make_factor_views(30_000))
    model = coview.DCCA(max_epochs=1)
    subsampled, full = (
        fit_clone(model, rows, 0).settings_ for rows in (dataset.subsample_rows(3000), dataset)
    )
    assert full["encoders"][0]["batch_norm"]
    for name in ("encoders", "learning_rate", "weight_decay", "batch_size"):
        assert subsampled[name] == full[name]


def test_fit_respects_thread_limit(monkeypatch):
    X, Y = make_factor_views(30_000, (150, 150))
    started_threads = []
    start = threading.Thread.start
    monkeypatch.setattr(
        threading.Thread, "start", lambda thread: (started_threads.append(thread), start(thread))
    )
    with threadpool_limits(1):
        coview.LinearCCA().fit(X, Y)
        model = make_small_model("dcca", hidden_layer_sizes=(600,), max_epochs=1).fit(X[:2000], Y[:2000])
        counts = {library["num_threads"] for library in threadpool_info()} | {torch.get_num_threads()}
    assert counts == {1}
    assert not started_threads
    assert np.isfinite(model.correlations_).all()
