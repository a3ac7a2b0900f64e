import numpy as np
import onnxruntime
import pytest
from evaluation.planted_views import make_linear_views, make_quadratic_views
from references import make_factor_views
from safetensors.numpy import load_file
from scipy.spatial.distance import cdist
from sklearn.linear_model import LinearRegression

import coview
from coview.datasets.planted import planted_factors
from coview.io import export_onnx
from coview.learners import ensemble


@pytest.fixture(scope="module")
def planted_fit():
    X, Y, factors = planted_factors((0.99, 0.9, 0.8), 7000)
    return coview.AutoCCA(random_state=0).fit(X[:5000], Y[:5000]), X, Y, factors


def test_weakest_planted_factor_is_recovered(planted_fit):
    model, X, _, factors = planted_fit
    Z = model.transform(X[5000:])
    weakest = factors[5000:, 2]
    assert LinearRegression().fit(Z, weakest).score(Z, weakest) > 0.9
    assert list(model.trials_) == ["linear", "kernel", "stacked", "deep"]


def test_components_are_sorted_and_uncorrelated(planted_fit):
    model, X, Y, _ = planted_fit
    correlation_matrix = np.corrcoef(model.transform(X[:5000]).T, model.transform(Y[:5000], view=1).T)
    expected = np.kron([[0, 1], [1, 0]], np.diag(model.correlations_)) + np.eye(len(correlation_matrix))
    np.testing.assert_allclose(correlation_matrix, expected, atol=2e-3)
    assert list(model.correlations_) == sorted(model.correlations_, reverse=True)


def test_ensemble_exports_to_onnx(planted_fit, tmp_path):
    model, X, _, _ = planted_fit
    rows = X[:50].astype(export_onnx(model, tmp_path / "m.onnx"))
    (actual,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"rows": rows})
    np.testing.assert_allclose(actual, model.transform(X[:50]), atol=2e-3)


def test_component_count_matches_planted_count():
    for count in (2, 40):
        model = coview.AutoCCA(members=["linear"]).fit(*make_linear_views(4000, [0.7] * count, (60, 60)))
        assert count <= model.n_components_ <= 1.2 * count


def test_information_matches_best_of_linear_and_kernel_cca():
    for X, Y in (make_linear_views(2600), make_quadratic_views(2600)):
        models = (coview.AutoCCA(), coview.LinearCCA(2), coview.KernelCCA(2))
        bits = [
            model.set_params(random_state=0).fit(X[:600], Y[:600]).information(X[600:], Y[600:])
            for model in models
        ]
        assert bits[0] > 0.95 * max(bits[1:])


def test_model_file_contains_no_training_row(tmp_path):
    X, Y = make_quadratic_views(200)
    X, Y = (
        np.c_[X, make_factor_views(200, (5,))[0] / 20],
        np.c_[Y, make_factor_views(200, (3,), seed=1)[0] / 20],
    )
    model = coview.AutoCCA(random_state=0, scale=False).fit(X, Y)
    model.save(tmp_path / "m.coview")
    views = model.fitted_.views
    checked_count = 0
    features = [
        view.without_input_steps.compute_features(rows) for view, rows in zip(views, (X, Y), strict=True)
    ]
    for stored in load_file(tmp_path / "m.coview").values():
        for rows in (X, Y, X - X.mean(axis=0), Y - Y.mean(axis=0), *features):
            if stored.ndim == 2 and stored.shape[1] == rows.shape[1] and len(stored) > 20:
                checked_count += 1
                assert cdist(stored, rows).min() > 1e-3
    assert checked_count >= 4 and len(model.members_) > 1


def test_time_budget_skips_nonlinear_models():
    model = coview.AutoCCA(time_budget=1e-6).fit(*make_quadratic_views(300))
    assert list(model.members_) == ["linear"]
    assert model.trials_["kernel"]["verdict"] == "no time was left"


def test_time_budget_stops_training():
    model = coview.DCCA(2, max_epochs=10**6, time_budget=0.2, random_state=0).fit(*make_factor_views())
    assert model.history_["epoch"][-1] < 10**5 and model.correlations_[0] > 0.8


def test_final_cca_uses_rows_beyond_subsample(monkeypatch, tmp_path):
    monkeypatch.setattr(ensemble, "MAX_SUBSAMPLE_ROWS", 500)
    X, Y = make_quadratic_views(2500)
    np.save(tmp_path / "x.npy", X)
    model = coview.AutoCCA(2, random_state=0).fit(np.load(tmp_path / "x.npy", mmap_mode="r"), Y)
    assert model.n_samples_ == 2500 and model.correlations_[1] > 0.9
    np.testing.assert_allclose(model.correlations(X, Y), model.correlations_, atol=1e-4)


def test_unknown_member_is_rejected():
    with pytest.raises(ValueError, match="forest"):
        coview.AutoCCA(members=["forest"]).fit(*make_factor_views())


def test_default_dcca_word_retrieval_matches_linear_cca(data_dir):
    stored = np.load(data_dir / "words" / "words_en_de.npz")
    pairs = np.random.default_rng(1).permutation(stored["pairs"])[:4500]
    X, Y = (
        stored[f"{name}_vectors"][indices].astype("f4")
        for name, indices in zip(("en", "de"), pairs.T, strict=True)
    )
    linear, deep = (
        np.mean(
            estimator_class(64, random_state=0)
            .fit(X[1000:], Y[1000:])
            .similarity(X[:1000], Y[:1000])
            .argmax(1)
            == range(1000)
        )
        for estimator_class in (coview.LinearCCA, coview.DCCA)
    )
    assert deep >= 0.95 * linear > 0.4
