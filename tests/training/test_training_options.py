"""The options that reproduce the paper's training procedure, and the early-abort check."""

import copy

import numpy as np
import pytest
import torch
from references import compute_qr_correlations, make_factor_views, make_small_model
from sklearn.datasets import load_digits
from training.rank_program import N_ROWS, NO_AUGMENTATION, ONE_STEP, record_gradients

import coview
from coview.nn import MLP, CCALoss
from coview.nn.networks import initialize_weights
from coview.training.pretraining import RestrictedBoltzmannMachine


def test_sgd_matches_reference_implementation():
    x, y = (torch.tensor(view - view.mean(axis=0)) for view in make_factor_views(N_ROWS))
    torch.manual_seed(0)
    encoders = [torch.nn.Linear(6, 2), torch.nn.Linear(5, 2)]
    sgd = {"optimizer": "sgd", "momentum": 0.8, "schedule": "constant", "learning_rate": 0.1}
    params = ONE_STEP | sgd | {"max_epochs": 5, "weight_decay": 0.02, "solver": "trace", "scale": False}
    model = make_small_model("dcca", encoder=encoders, **params).fit(x, y)

    f, g = (copy.deepcopy(encoder).double() for encoder in encoders)
    weights = [*f.parameters(), *g.parameters()]
    losses = []
    velocities = [torch.zeros_like(weight) for weight in weights]
    for _ in range(5):
        loss = CCALoss()(f(x), g(y))
        losses.append(loss.item())
        gradients = torch.autograd.grad(
            loss + 0.01 * sum(weight.square().sum() for weight in weights), weights
        )
        velocities = [
            0.8 * velocity - 0.1 * gradient for velocity, gradient in zip(velocities, gradients, strict=True)
        ]
        for weight, velocity in zip(weights, velocities, strict=True):
            weight.data += velocity
    np.testing.assert_allclose(model.history_["loss"], losses, rtol=1e-9)


def test_full_reconstruction_batch_gives_same_gradient():
    model = make_small_model("dccae", **ONE_STEP | NO_AUGMENTATION)
    expected = record_gradients(model, *make_factor_views(N_ROWS))
    actual = record_gradients(model.set_params(reconstruction_batch_size=N_ROWS), *make_factor_views(N_ROWS))
    np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_decoders_receive_only_the_reconstruction_batch():
    sizes = set()

    class RecordingLinear(torch.nn.Linear):
        def forward(self, embeddings):
            if self.training:
                sizes.add(len(embeddings))
            return super().forward(embeddings)

    params = {"decoder": (RecordingLinear(2, 6), "mlp"), "batch_size": 50, "reconstruction_batch_size": 10}
    make_small_model("corrae", early_stopping=False, **params).fit(*make_factor_views(200))
    assert sizes - {4} == {10}


def test_glorot_bound_is_four_times_larger_before_logistic():
    with torch.device("meta"):
        uninitialized = MLP(200, 50, (100,), "logistic", batch_norm=False)
    network = initialize_weights(uninitialized, 0, glorot=True)
    assert network[1].weight.abs().max().item() == pytest.approx(4 * (6 / 300) ** 0.5, rel=0.01)
    assert network[3].weight.abs().max().item() == pytest.approx((6 / 150) ** 0.5, rel=0.01)


def test_rbm_assigns_highest_probability_to_training_patterns():
    patterns = torch.tensor([[1.0, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 0], [1, 0, 0, 0, 1, 1]])
    machine = RestrictedBoltzmannMachine.fit(patterns.repeat(300, 1), 8, 80, torch.Generator().manual_seed(0))
    states = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 6)
    hidden_logits = states @ machine.weights.T + machine.hidden_bias
    log_weights = states @ machine.visible_bias + hidden_logits.exp().log1p().sum(1)
    most_probable = log_weights.softmax(0).topk(3)
    assert sorted(states[most_probable.indices].tolist()) == sorted(patterns.tolist())
    assert most_probable.values.sum() > 0.7


def test_rbm_does_not_saturate_on_inputs_with_high_mean():
    digits = torch.tensor(load_digits().data / 16).float().repeat(1, 12)
    rng = torch.Generator().manual_seed(0)
    noisy = (digits + torch.rand(digits.shape, generator=rng)).clamp(max=1)
    machine = RestrictedBoltzmannMachine.fit(noisy, 1024, 2, rng)
    assert machine.compute_hidden_logits(noisy).sigmoid().std(dim=0).median() > 0.03


@pytest.mark.parametrize("method", ["dccae", "splitae"])
def test_pretrained_networks_reconstruct_before_training(method, tmp_path):
    X = 10 + load_digits().data
    params = {"max_epochs": 1, "learning_rate": 1e-12, "hidden_layer_sizes": (48, 32), "n_components": 12}
    model = make_small_model(method, pretraining_epochs=40, scale=False, **params).fit(X, X[:, ::-1])
    assert np.mean((model.reconstruct(X) - X) ** 2) < 0.6 * X.var(axis=0).mean()
    assert 10 <= model.reconstruct(50 * X).min() <= model.reconstruct(50 * X).max() <= 26.001
    model.save(tmp_path / "m.coview")
    np.testing.assert_array_equal(coview.load(tmp_path / "m.coview").reconstruct(X), model.reconstruct(X))


def test_pretraining_error_lists_unmet_requirements():
    with pytest.raises(ValueError, match="needs activation='logistic' and batch_norm=False"):
        make_small_model("dcca", pretraining_epochs=1, activation="relu", batch_norm=True).fit(
            *make_factor_views()
        )


def test_early_abort_stops_only_networks_without_gain(monkeypatch):
    monkeypatch.setattr("coview.training.loop._MIN_ABORT_CHECK_STEP", 60)
    X, Y = make_factor_views(400)
    linear, nonlinear = (coview.DCCA(2, random_state=0).fit(X, view) for view in (Y, Y**2))
    assert [model.settings_["beats_linear"] for model in (linear, nonlinear)] == [False, True]
    assert linear.history_["epoch"][-1] < linear.settings_["max_epochs"] / 5 < nonlinear.history_["epoch"][-1]


def test_early_stopping_loss_uses_validation_objective():
    X, Y = make_factor_views(400)
    model = make_small_model("dcca", solver="trace", reg=0, early_stopping="loss", max_epochs=1)
    model.fit(X[:300], Y[:300], X_val=X[300:], y_val=Y[300:])
    expected = compute_qr_correlations(model.transform(X[300:]), model.transform(Y[300:], view=1)).sum()
    assert model.history_["val_score"] == pytest.approx([expected], rel=1e-4)


def test_dccae_without_gain_is_linear_cca_with_decoders(monkeypatch):
    monkeypatch.setattr("coview.training.loop._MIN_ABORT_CHECK_STEP", 40)
    X, Y = make_factor_views(300)
    model = coview.DCCAE(3, random_state=0).fit(X, Y)
    assert model.settings_["beats_linear"] is False
    np.testing.assert_allclose(compute_qr_correlations(model.transform(X), X), 1, atol=1e-6)
    assert model.correlations_.sum() == pytest.approx(compute_qr_correlations(X, Y)[:3].sum(), abs=0.05)
    assert np.mean((model.reconstruct(X) - X) ** 2) < 0.25 * X.var(axis=0).mean()
