import copy
import threading

import numpy as np
import pytest
import torch
from references import (
    DEEP_METHODS,
    compute_pearson,
    compute_qr_correlations,
    make_factor_views,
    make_small_model,
    solve_ridge_cca,
)
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import coview
from coview import DCCA, DCCAE
from coview.datasets.noisy_digits import pair_digits
from coview.learners.base import Learner
from coview.training import config, run


def compute_ey_loss(f, g):
    covariance = np.cov(f.T, g.T)
    return -2 * np.trace(covariance[:2, 2:]) + (((covariance[:2, :2] + covariance[2:, 2:]) / 2) ** 2).sum()


def compute_squared_distances(f, g):
    return ((f - g) ** 2).sum(axis=1)


AGREEMENT_LOSSES = [
    ("dcca", {"solver": "trace", "reg": 0.01}, lambda f, g: -solve_ridge_cca(f, g, (0.01, 0.01))[0].sum()),
    ("dcca", {"solver": "ey"}, compute_ey_loss),
    ("dccae", {"solver": "trace", "reg": 0.01}, lambda f, g: -solve_ridge_cca(f, g, (0.01, 0.01))[0].sum()),
    ("dccae", {"solver": "ey"}, compute_ey_loss),
    ("corrae", {}, lambda f, g: -compute_pearson(f, g).sum()),
    ("distae", {}, lambda f, g: np.mean(compute_squared_distances(f, g) / (f**2 + g**2).sum(axis=1))),
    ("distae", {"distance": "plain"}, lambda f, g: np.mean(compute_squared_distances(f, g))),
    ("splitae", {}, None),
]


@pytest.mark.parametrize(("method", "params", "agreement"), AGREEMENT_LOSSES)
def test_first_loss_matches_method_formula(method, params, agreement):
    X, Y = (view - view.mean(axis=0) for view in make_factor_views(60))
    torch.manual_seed(0)
    f, g, p, q = (torch.nn.Linear(*sizes) for sizes in ((6, 2), (5, 2), (2, 6), (2, 5)))

    def apply_layer(layer, rows):
        return rows @ layer.weight.detach().double().numpy().T + layer.bias.detach().double().numpy()

    embeddings = apply_layer(f, X), apply_layer(g, Y)
    error = np.mean(
        compute_squared_distances(X, apply_layer(p, embeddings[0]))
        + compute_squared_distances(Y, apply_layer(q, embeddings[method != "splitae"]))
    )
    expected = (
        0
        if agreement is None
        else agreement(*(embedding - embedding.mean(axis=0) for embedding in embeddings))
    )
    if method != "dcca":
        params = params | {"decoder": (p, q), "reconstruction_weight": 0.3}
        expected += 0.3 * error
    settings = {"max_epochs": 1, "batch_size": 60, "scale": False, "precision": "float64", "encoder": (f, g)}
    model = make_small_model(method, **settings, **params).fit(X, Y)
    assert model.history_["loss"][0] == pytest.approx(expected, 1e-9)


@pytest.mark.parametrize("solver", ["trace", "ey"])
def test_linear_encoders_converge_to_linear_cca(solver):
    X, Y = make_factor_views(500, noise=2.0)
    model = DCCA(3, hidden_layer_sizes=(), solver=solver, early_stopping=False, random_state=0).fit(X, Y)
    np.testing.assert_allclose(model.correlations_, compute_qr_correlations(X, Y)[:3], atol=5e-3)


def test_defaults_learn_nonlinear_association_as_canonical_variates():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (1600, 3))
    Y = np.column_stack([X[:, 0] ** 2, np.cos(2 * X[:, 1])]) + 0.1 * rng.normal(size=(1600, 2))
    model = DCCA(2, random_state=0).fit(X[:600], Y[:600])
    assert model.correlations(X[600:], Y[600:]).min() > 0.9
    np.testing.assert_allclose(np.cov(model.transform(X[:600]).T), np.diag(model.correlations_**2), atol=1e-5)


@pytest.mark.parametrize(
    ("n", "widths", "noise"), [(40, (10, 8), 0.5), (300, (30, 20), 3.0), (150, (2000, 600), 5.0)]
)
def test_defaults_stay_near_linear_cca_on_few_noisy_rows(n, widths, noise):
    X, Y = make_factor_views(n + 1000, widths, factors=3, noise=noise)
    deep, linear = (
        model.fit(X[:n], Y[:n]).score(X[n:], Y[n:])
        for model in (DCCA(3, random_state=0), coview.LinearCCA(3))
    )
    assert deep > 0.85 * linear


@pytest.mark.parametrize("method", ["dccae", "splitae"])
def test_row_space_training_preserves_reconstruction_loss(method, tmp_path):
    X, Y = make_factor_views(30, (200, 90))
    # The learning rate is negligible, so the recorded loss is that of the returned networks.
    params = {"learning_rate": 1e-12, "max_epochs": 1, "input_noise": 0, "precision": "float64"}
    make_small_model(method, scale=False, **params).fit(X, Y).save(tmp_path / "m.coview")
    model = coview.load(tmp_path / "m.coview")
    reconstruction = model.predict(X) if method == "splitae" else model.reconstruct(Y, view=1)
    error = np.mean(
        compute_squared_distances(X, model.reconstruct(X)) + compute_squared_distances(Y, reconstruction)
    )
    assert model.history_["reconstruction"][0] == pytest.approx(error, rel=1e-8)
    assert model.settings_["encoders"][0]["n_inputs"] == 200


def test_size_limit_counts_original_columns_of_wide_views():
    with pytest.raises(ValueError, match="past the limit"):
        DCCA(hidden_layer_sizes=(100_000,)).fit(*make_factor_views(10, (30_000, 5)))


def test_convolutional_features_beat_pixels():
    digits = load_digits()
    pairs = pair_digits(digits.images / 16, digits.target, np.random.default_rng(0))
    model = DCCAE(9, max_epochs=15, decoder="conv", random_state=0).fit(
        pairs.rotated[:1400], pairs.noisy[:1400]
    )
    assert model.settings_["encoders"][0]["kind"] == "ConvEncoder"
    assert model.reconstruct(pairs.rotated[:3]).shape == model.predict(pairs.rotated[:3]).shape == (3, 8, 8)
    learned, raw = (
        KNeighborsClassifier(1).fit(rows[:50], pairs.labels[:50]).score(rows[1400:], pairs.labels[1400:])
        for rows in (model.transform(pairs.rotated), pairs.get_views(flat=True)[0])
    )
    assert learned > raw + 0.15


@pytest.mark.parametrize("method", DEEP_METHODS[1:])
def test_reconstruction_and_prediction_are_in_original_scale(method):
    X, Y = (100 * view + 1e3 for view in make_factor_views(300, factors=2, noise=0.2))
    model = make_small_model(method, max_epochs=120).fit(X, Y)
    assert np.mean((model.reconstruct(X) - X) ** 2) < 0.15 * X.var(axis=0).mean()
    assert np.mean((model.predict(X) - Y) ** 2) < 0.3 * Y.var(axis=0).mean()


def test_splitae_raises_for_view_without_encoder():
    X, Y = make_factor_views()
    model = make_small_model("splitae").fit(X, Y)
    for call in (lambda: model.transform(Y, view=1), lambda: model.score(X, Y)):
        with pytest.raises(ValueError, match="no encoder for view 1"):
            call()


def test_corrae_is_not_rotated():
    X, Y = make_factor_views(factors=1)
    features = make_small_model("corrae", reconstruction_weight=0, max_epochs=60).fit(X, Y).transform(X)
    np.testing.assert_allclose(features.std(axis=0, ddof=1), 1)
    assert abs(np.corrcoef(features.T)[0, 1]) > 0.9


@pytest.mark.parametrize(("solver", "max_stop_epoch"), [("blend", 80), ("trace", 115)])
def test_early_stopping_ends_the_run_and_restores_best_weights(solver, max_stop_epoch):
    X, Y = make_factor_views(2000, (60, 60), factors=1, noise=6)
    # Without noise and weight decay, the networks soon overfit 200 pairs.
    params = {"input_noise": 0, "weight_decay": 0, "hidden_layer_sizes": (64,), "solver": solver}
    model = make_small_model("dcca", n_components=1, max_epochs=200, **params)
    model.fit(X[:200], Y[:200], X_val=X[200:], y_val=Y[200:])
    scores = np.array(model.history_["val_score"])
    assert model.settings_["ending"] == "stopped early"
    assert len(scores) <= max_stop_epoch
    # The run ends once the score has been 5% below its best for more than 30% of max_epochs.
    last_near_best_epoch = np.flatnonzero(scores >= 0.95 * scores.max())[-1] + 1
    assert len(scores) == last_near_best_epoch + 61
    assert model.settings_["best_epoch"] <= last_near_best_epoch
    (correlation,) = model.correlations(X[200:], Y[200:])
    assert -np.log2(1 - correlation**2) / 2 == pytest.approx(scores.max(), rel=0.03)
    if solver == "blend":
        baseline = coview.LinearCCA(1).fit(X[:200], Y[:200])
        assert model.score(X[200:], Y[200:]) > baseline.score(X[200:], Y[200:]) - 0.02


def test_custom_modules_are_copied_and_seeded():
    X, Y = make_factor_views(widths=(5, 5))
    module = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 2))
    initial_weights = copy.deepcopy(module.state_dict())
    first, second = (make_small_model("dcca", encoder=module).fit(X, Y).transform(X) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert all(torch.equal(initial_weights[name], tensor) for name, tensor in module.state_dict().items())
    with pytest.raises(ValueError, match="must return 3 values"):
        DCCA(3, encoder=module).fit(X, Y)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_view_threads_match_serial_fit_and_restore_global_state(monkeypatch, precision):
    X, Y = make_factor_views(400, (200, 200))
    settings = {"hidden_layer_sizes": (600,), "precision": precision}
    original = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch_rng_state = torch.get_rng_state()
        numpy_rng_state = np.random.get_state()[1].copy()  # noqa: NPY002
        threaded = make_small_model("dccae", **settings).fit(X, Y)
        counts = [torch.get_num_threads()]
        thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
        thread.start()
        thread.join()
    finally:
        torch.set_num_threads(original)
    assert counts == [2, 2]
    assert torch.equal(torch_rng_state, torch.get_rng_state())
    np.testing.assert_array_equal(numpy_rng_state, np.random.get_state()[1])  # noqa: NPY002
    for module in (config, run):
        monkeypatch.setattr(module, "COMPUTE_BOUND_OPERATIONS", np.inf)
    serial = make_small_model("dccae", **settings).fit(X, Y)
    np.testing.assert_allclose(threaded.history_["loss"], serial.history_["loss"], rtol=0.05)


def test_progress_bar_goes_to_standard_error(capsys):
    make_small_model("dcca", verbose=True).fit(*make_factor_views())
    output = capsys.readouterr()
    assert "100%" in output.err and not output.out


def test_rows_with_missing_view_are_trained_on():
    views = make_factor_views(1100, (6, 5, 4), noise=0.5)
    X, Y, Z = (view[:600].copy() for view in views)
    Y[:300], Z[300:] = np.nan, np.nan
    model = make_small_model("dccae", missing="mean", max_epochs=40).fit(X, coview.Views(Y, Z))
    correlations = compute_pearson(
        model.transform(views[1][600:], view=1), model.transform(views[2][600:], view=2)
    )
    assert correlations.min() > 0.7


@pytest.mark.parametrize("seed", [1, 5, 7])
def test_selection_bias_on_small_validation_set_does_not_replace_linear_cca(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(500, 8))
    X, Y = (factors @ rng.normal(size=(8, 200)) + 5 * rng.normal(size=(500, 200)) for _ in range(2))
    model = coview.DCCA(8, random_state=0).fit(X[:100], Y[:100])
    assert model.settings_["beats_linear"] is False
    # The fallback selects its ridges on the networks' folds, which are larger than those of LinearCCA.
    monkeypatch.setattr(Learner, "get_fold_size", lambda *_: model.settings_["held_out_pairs"])
    expected = coview.LinearCCA(8).fit(X[:100], Y[:100]).information(X[100:], Y[100:])
    assert model.information(X[100:], Y[100:]) == pytest.approx(expected, abs=1e-3)
    assert expected > 6.5


def test_default_dcca_falls_back_to_linear_cca_without_significant_gain(tmp_path):
    X, Y = make_factor_views(200, (30, 20), noise=3)
    coview.DCCA(2, random_state=0).fit(X, Y).save(tmp_path / "m.coview")
    model = coview.load(tmp_path / "m.coview")
    linear = coview.LinearCCA(2).fit(X, Y)
    np.testing.assert_allclose(model.similarity(X[:9], Y[:9]), linear.similarity(X[:9], Y[:9]), atol=1e-5)
    inputs = np.random.default_rng(0).uniform(-2, 2, (400, 1))
    model = coview.DCCA(1, random_state=0).fit(inputs[:80], inputs[:80] ** 2)
    assert model.settings_["beats_linear"] and model.score(inputs[80:], inputs[80:] ** 2) > 0.9
