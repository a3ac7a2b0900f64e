"""The joint embedding, and fitting with missing views or missing values."""

import numpy as np
import onnxruntime
import pytest
from references import ALL_METHODS, compute_qr_correlations, make_factor_views, make_small_model

import coview
from benchmarks.analysis import compute_factor_r2, make_incomplete_views
from coview.data.dataset import MultiViewDataset
from coview.evaluation import select_model
from coview.io.onnx import export_onnx
from coview.preprocessing import Fill, Reduce


@pytest.mark.parametrize("method", ALL_METHODS)
def test_missing_view_may_be_none_or_nan_rows(method, tmp_path):
    X, Y, Z = make_factor_views(120, (6, 5, 4))
    make_small_model(method).fit(X, coview.Views(Y, Z)).save(tmp_path / "m.coview")
    model, incomplete = coview.load(tmp_path / "m.coview"), Y.copy()
    incomplete[:60] = np.nan
    joint = model.transform_joint(X, incomplete, Z)
    np.testing.assert_allclose(joint[:60], model.transform_joint(X, coview.Views(None, Z))[:60], atol=1e-6)
    np.testing.assert_allclose(joint[60:], model.transform_joint(X, Y, Z)[60:], atol=1e-6)
    X[0] = np.nan
    assert np.isnan(model.transform_joint(X, incomplete)).any(axis=1).tolist() == [True] + [False] * 119


def test_joint_embedding_approximates_bayes_estimate_and_ignores_unrelated_view():
    rng = np.random.default_rng(0)
    factor, noise_stds = rng.normal(size=(1500, 1)), np.array([0.3, 0.6, 1.5])
    views = [factor + std * rng.normal(size=(1500, 1)) for std in noise_stds] + [rng.normal(size=(1500, 40))]
    model = coview.LinearCCA(1, reg=0.01).fit(views[0], coview.Views(*views[1:]))
    np.testing.assert_allclose(model.reliabilities_[:, 0], [*(1 + noise_stds**2) ** -0.5, 0], atol=0.1)
    expected = np.hstack(views[:3]) @ noise_stds**-2
    assert abs(np.corrcoef(model.transform_joint(*views)[:, 0], expected)[0, 1]) > 0.995


def test_invalid_views_raise():
    X, Y = make_factor_views()
    model = coview.LinearCCA(2).fit(X, Y)
    for views, message in [((None, None), "from 1 to 2"), ((X, Y, Y), "got 3"), ((X, Y[:9]), "inconsistent")]:
        with pytest.raises(ValueError, match=message):
            model.transform_joint(*views)
    Y[3, 1] = np.nan
    with pytest.raises(ValueError, match="row 3, column 1"):
        model.transform_joint(X, Y)


def test_unpaired_rows_leave_classical_cca_unchanged():
    X, Y = make_factor_views(300, noise=0.1)
    expected = compute_qr_correlations(X[100:], Y[100:])[:2]
    X[:50], Y[50:100] = np.nan, np.nan
    model = coview.LinearCCA(2, reg=0, missing="mean").fit(X, Y)
    np.testing.assert_allclose(model.correlations_, expected, atol=1e-8)
    np.testing.assert_allclose(np.nanstd(model.transform(X), axis=0, ddof=1), 1, atol=1e-8)
    loadings = np.corrcoef(X[50:].T, model.transform(X[50:]).T)[:6, 6:]
    np.testing.assert_allclose(model.loadings_[0], loadings, atol=1e-8)


@pytest.mark.parametrize(
    ("method", "params"), [("cca", {}), ("kcca", {}), ("autocca", {}), ("cca", {"preprocess": Reduce(30)})]
)
def test_incomplete_samples_improve_the_factors(method, params):
    views, factors = make_incomplete_views(0)
    is_complete, scores = ~np.isnan(np.hstack(views)).any(axis=1), []
    for rows in (slice(None), is_complete):
        X, *others = (view[rows] for view in views)
        model = make_small_model(method, n_components=4, missing="auto", **params).fit(
            X, coview.Views(*others)
        )
        scores.append(compute_factor_r2(model.transform_joint(*views), factors))
    assert scores[0] > scores[1] + 0.01


def test_missingness_alone_creates_no_association():
    X, Y = np.random.default_rng(0).normal(size=(2, 400, 4))
    X[:100], Y[:100] = np.nan, Y[:100] + 5
    model = coview.KernelCCA(1, gamma=0.5, reg=0.1, missing="mean")
    assert model.fit(X, Y).correlations_[0] < 0.5 < 0.8 < model.fit(np.nan_to_num(X), Y).correlations_[0]


@pytest.mark.parametrize("noise", [1, 1e6])
def test_fit_needs_no_complete_sample(noise):
    views = make_factor_views(240, (6, 5, 4), noise=noise, seed=1)
    for number, view in enumerate(views):
        view[number::3] = np.nan
    chosen = select_model(views[0], coview.Views(*views[1:]))
    assert any("look unrelated" in note for note in chosen.notes) == (noise > 1)
    assert noise > 1 or chosen.heldout.correlations[0] == pytest.approx(
        chosen.model.correlations_[0], abs=0.1
    )


def test_imputation_approximates_conditional_mean():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(2, 12))
    covariance = mixing.T @ mixing + np.eye(12)
    X = rng.multivariate_normal(np.full(12, 50), covariance, 2000)
    incomplete = np.where(rng.random(X.shape) < 0.1, np.nan, X)
    step = Fill().fit(MultiViewDataset.from_inputs(incomplete, X), 0)
    X[:, :2] = np.nan
    expected = 50 + (X[:, 2:] - 50) @ np.linalg.solve(covariance[2:, 2:], covariance[2:, :2])
    assert np.mean((step(X)[:, :2] - expected) ** 2) < 0.03


def test_independent_columns_are_imputed_by_their_mean():
    X = np.random.default_rng(0).normal(size=(500, 10))
    X[::7, 3] = np.nan
    np.testing.assert_array_equal(Fill().fit(MultiViewDataset.from_inputs(X, X), 0)(X), X)


def test_imputation_beats_the_mean_and_survives_saving_and_export(tmp_path):
    X, Y = make_factor_views(600, (20, 15))
    incomplete = np.where(np.random.default_rng(1).random(X.shape) < 0.3, np.nan, X)
    models = [
        coview.LinearCCA(3, missing=missing).fit(incomplete[:300], Y[:300]) for missing in ("auto", "mean")
    ]
    assert models[0].score(incomplete[300:], Y[300:]) > models[1].score(incomplete[300:], Y[300:]) + 0.05
    models[0].save(tmp_path / "m.coview")
    dtype = export_onnx(coview.load(tmp_path / "m.coview"), tmp_path / "m.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        None, {"rows": incomplete.astype(dtype)}
    )
    np.testing.assert_allclose(exported, models[0].transform(incomplete), atol=1e-4)
