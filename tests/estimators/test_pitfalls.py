"""Inputs that give wrong results, or crash, in other CCA libraries."""

import numpy as np
import pandas as pd
import pytest
import torch
from references import (
    ALL_METHODS,
    DEEP_METHODS,
    TWO_ENCODER_METHODS,
    compute_qr_correlations,
    make_factor_views,
    make_small_model,
)
from sklearn.exceptions import ConvergenceWarning

import coview
from coview import DCCA, KernelCCA, LinearCCA
from coview.evaluation.selection import select_model
from coview.nn import CCALoss


def make_frames(widths=(6, 5)):
    views = zip(make_factor_views(widths=widths), "xy", strict=True)
    return [pd.DataFrame(view).add_prefix(name).rename(index="s{}".format) for view, name in views]


@pytest.mark.parametrize("method", ALL_METHODS)
def test_frames_with_different_row_order_are_rejected(method):
    X, Y = make_frames()
    with pytest.raises(ValueError, match=r"coview\.align"):
        make_small_model(method).fit(X, Y.sample(frac=1, random_state=0))


def test_align_restores_row_order():
    X, Y = make_frames()
    model = LinearCCA(2, reg=0).fit(*coview.align(X, Y.sample(frac=1, random_state=0)))
    np.testing.assert_allclose(model.correlations_, compute_qr_correlations(X, Y)[:2])


@pytest.mark.parametrize("method", TWO_ENCODER_METHODS)
def test_columns_are_matched_by_name_or_rejected(method):
    views = make_frames((5, 5))
    model = make_small_model(method).fit(*views)
    for index, view in enumerate(views):
        np.testing.assert_allclose(model.transform(view.iloc[:, ::-1], index), model.transform(view, index))
        with pytest.raises(ValueError, match="unseen 'other'"):
            model.transform(view.rename(columns={view.columns[0]: "other"}), index)
    with pytest.raises(ValueError, match="columns of view 1, given as view 0"):
        model.transform(views[1])


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize(
    "change",
    [lambda v: v * [1e-8, 1e-8, 1e-8, 1, 1, 1], lambda v: v * [1e4, 1, 1, 1, 1, 1], lambda v: v + 1e6],
)
def test_invariant_to_extreme_units_and_offsets(method, change):
    X, Y = make_factor_views(widths=(6, 6))
    baseline = make_small_model(method).fit(X, Y)
    changed = make_small_model(method).fit(change(X), change(Y))
    np.testing.assert_allclose(changed.transform(change(X)), baseline.transform(X), atol=1e-4)


def test_float32_columns_with_extreme_scales():
    X, Y = make_factor_views()
    X, Y = (X * np.logspace(-12, 12, 6)).astype(np.float32), (Y * np.logspace(-6, 6, 5)).astype(np.float32)
    np.testing.assert_allclose(
        LinearCCA(5, reg=0).fit(X, Y).correlations_, compute_qr_correlations(X, Y), atol=1e-4
    )


@pytest.mark.parametrize(
    "model", [LinearCCA(3), LinearCCA(3, reg=0), LinearCCA(3, reg=1), KernelCCA(3)], ids=str
)
@pytest.mark.parametrize(
    "extra", [lambda X: np.full(len(X), 0.1), lambda X: X[:, 2], lambda X: 32 - 1.8 * X[:, 2]]
)
def test_invariant_to_constant_or_duplicate_column(model, extra):
    X, Y = make_factor_views()
    expected = model.fit(X, Y).correlations_
    np.testing.assert_allclose(
        model.fit(np.column_stack([X, extra(X)]), Y).correlations_, expected, atol=1e-7
    )


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_compositional_rows_match_reference(dtype):
    X, Y = (
        (np.exp(v / 4) / np.exp(v / 4).sum(axis=1, keepdims=True)).astype(dtype) for v in make_factor_views()
    )
    expected = compute_qr_correlations(X[:, 1:], Y[:, 1:])
    np.testing.assert_allclose(LinearCCA(4, reg=0).fit(X, Y).correlations_, expected, atol=1e-6)
    np.testing.assert_allclose(LinearCCA(2).fit(X, Y).correlations_, expected[:2], atol=0.02)


@pytest.mark.parametrize("method", ALL_METHODS)
def test_constant_view_is_rejected(method):
    X, Y = make_factor_views()
    with pytest.raises(ValueError, match="View 1 is constant"):
        make_small_model(method).fit(X, np.full_like(Y, 0.1))


def test_more_columns_than_rows():
    X, Y = make_factor_views(540, (300, 200), noise=4.0)
    assert LinearCCA(2).fit(X[:40], Y[:40]).correlations(X[40:], Y[40:]).min() > 0.75
    with pytest.raises(ValueError, match="reg=0 needs more rows than features"):
        LinearCCA(2, reg=0).fit(X[:40], Y[:40])


def test_near_constant_training_column_gives_bounded_features():
    X, Y = make_factor_views(1000)
    X = np.column_stack([X, np.zeros(1000)])
    X[[3, 700], -1] = 1e-6, 1
    for method in ("cca", "kcca", "dcca"):
        assert np.abs(make_small_model(method).fit(X[:200], Y[:200]).transform(X)).max() < 10


@pytest.mark.parametrize("model", [KernelCCA(1), DCCA(1, random_state=0)], ids=["kcca", "dcca"])
def test_single_outlier_does_not_suppress_its_column(model):
    X, Y = np.random.default_rng(0).normal(size=(2, 900, 5))
    Y[:, 0] = X[:, 0] + 0.3 * Y[:, 0]
    X[5, 0] = 1e4
    assert model.fit(X[:400], Y[:400]).score(X[400:], Y[400:]) > 0.85


def test_unrelated_views_stay_near_permutation_null():
    X, Y = np.random.default_rng(0).normal(size=(2, 80, 40))
    selection = select_model(X, Y, method="cca", n_components=3)
    assert selection.model.correlations_.min() > 0.6
    assert np.all(selection.heldout.correlations < selection.heldout.chance + 0.1)


def test_n_components_error_states_the_maximum():
    X, Y = make_factor_views()
    with pytest.raises(ValueError, match="n_components <= 5"):
        LinearCCA(6).fit(X, Y)
    with pytest.raises(ValueError, match="n_components <= 2"):
        LinearCCA(3).fit(X, Y[:, :2] @ np.random.default_rng(0).normal(size=(2, 5)))
    for method in ("kcca", "dcca"):
        with pytest.raises(ValueError, match="n_components <= 1"):
            make_small_model(method).fit(X, Y[:, :1] > 0)


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_errors_locate_nonfinite_values_and_row_count_mismatch(method, value, word):
    X, Y = make_frames()
    with pytest.raises(ValueError, match="View 0 has 200 rows and view 1 has 199"):
        make_small_model(method).fit(X, Y[:-1])
    Y.iloc[17, 3] = value
    with pytest.raises(ValueError, match=f"View 1 has {word} at row 17, column 'y3'"):
        make_small_model(method, missing="error").fit(X, Y)


@pytest.mark.parametrize("method", ALL_METHODS)
def test_missing_mean_matches_manual_imputation(method):
    X, Y = make_factor_views()
    X[::7, 1] = np.nan
    imputed = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
    model = make_small_model(method, missing="mean").fit(X, Y)
    np.testing.assert_allclose(
        model.transform(X), make_small_model(method).fit(imputed, Y).transform(imputed), atol=1e-4
    )


@pytest.mark.parametrize("method", ALL_METHODS)
def test_invariant_to_array_dtype_and_layout(method):
    X, Y = (np.clip(view * 15 + 128, 0, 255).round() for view in make_factor_views())
    expected = make_small_model(method).fit(X, Y).transform(X)
    for convert in (np.uint8, np.int64, np.asfortranarray, np.copy):
        first, second = convert(X), convert(Y)
        first.flags.writeable = second.flags.writeable = False
        np.testing.assert_allclose(
            make_small_model(method).fit(first, second).transform(first), expected, atol=1e-5
        )
        np.testing.assert_array_equal(first, X)


def test_one_column_per_view():
    X, Y = make_factor_views(widths=(1, 1))
    for sign in (1, -1):
        assert LinearCCA().fit(X, sign * Y).correlations_ == pytest.approx([abs(np.corrcoef(X.T, Y.T)[0, 1])])


def test_rbf_bandwidth_scales_with_data():
    X, Y = make_factor_views(400)
    baseline, tenfold = (
        KernelCCA(2).fit(c * X[:200], c * Y[:200]).score(c * X[200:], c * Y[200:]) for c in (1, 10)
    )
    assert tenfold == pytest.approx(baseline) and baseline > 1.6


@pytest.mark.parametrize("reg", [1e-4, 0])
def test_constant_embedding_columns_have_finite_gradient(reg):
    first, second = map(torch.tensor, make_factor_views(30, (4, 4)))
    first[:, :2] = 1
    CCALoss(reg)(first.requires_grad_(), second.requires_grad_()).backward()
    assert first.grad.isfinite().all() and second.grad.isfinite().all()


def test_gradient_with_tied_correlations_matches_finite_differences():
    rows = np.random.default_rng(0).normal(size=(20, 6))
    basis = torch.tensor(np.linalg.qr(rows - rows.mean(axis=0))[0])
    first, second = basis[:, :3].clone(), 0.6 * basis[:, :3] + 0.8 * basis[:, 3:]
    assert torch.autograd.gradcheck(CCALoss(), (first.requires_grad_(), second.requires_grad_()))


def test_loss_of_identical_embeddings_equals_their_width():
    embedding = torch.tensor(np.random.default_rng(0).normal(size=(100, 5)))
    assert float(CCALoss()(embedding, embedding)) == pytest.approx(-5, abs=1e-3)


@pytest.mark.parametrize("method", DEEP_METHODS)
@pytest.mark.parametrize("row_count", [301, 302])
def test_training_with_tiny_last_batch(method, row_count):
    # The default solver's linear initialization is already optimal here.
    params = {"solver": "ey"} if method in ("dcca", "dccae") else {}
    history = (
        make_small_model(method, batch_size=100, early_stopping=False, **params)
        .fit(*make_factor_views(row_count))
        .history_
    )
    assert history["loss"][-1] < history["loss"][0]


def test_batch_and_validation_sizes_must_exceed_n_components():
    X, Y = make_factor_views(600, (20, 20))
    wide = {"max_epochs": 2, "hidden_layer_sizes": (200,), "solver": "trace"}
    settings = DCCA(130, **wide).fit(X, Y).settings_
    assert settings["batch_size"] > 130 and settings["held_out_pairs"] == 0
    assert DCCA(130, early_stopping=True, **wide).fit(X, Y).settings_["held_out_pairs"] > 130
    with pytest.raises(ValueError, match="batch_size=10 must be larger than n_components=10"):
        DCCA(10, batch_size=10).fit(X, Y)
    with pytest.raises(ValueError, match="validation split has 6 pairs"):
        DCCA(10, validation_fraction=0.01).fit(X, Y)
    with pytest.raises(ValueError, match="validation split has 5 pairs"):
        DCCA(10).fit(X, Y, X_val=X[:5], y_val=Y[:5])


@pytest.mark.parametrize("method", ALL_METHODS)
def test_single_row_matches_batch(method):
    X, Y = make_factor_views()
    model = make_small_model(method).fit(X, Y)
    np.testing.assert_allclose(model.transform(X[7:8]), model.transform(X)[7:8], atol=1e-9)


class DivergingLinear(torch.nn.Linear):
    """Returns NaN, or a constant, after a number of training steps."""

    def __init__(self, steps, factor):
        super().__init__(5, 2)
        torch.nn.init.normal_(self.weight, std=0.3, generator=torch.Generator().manual_seed(0))
        torch.nn.init.zeros_(self.bias)
        self.steps, self.factor = steps, factor

    def forward(self, rows):
        self.steps -= self.training
        return super().forward(rows) * (self.factor if self.training and self.steps < 0 else 1)


def test_divergence_restores_best_state_or_raises():
    X, Y = make_factor_views(widths=(5, 5))
    with pytest.warns(ConvergenceWarning, match="diverged"):
        model = DCCA(2, encoder=DivergingLinear(150, np.nan), max_epochs=200, random_state=0).fit(X, Y)
    assert model.score(X, Y) > 1.6
    for diverging_model in (DCCA(2, encoder=DivergingLinear(0, np.nan)), DCCA(2, learning_rate=1e6)):
        with pytest.raises(ValueError, match="diverged"):
            diverging_model.fit(X, Y)


def test_rank_deficient_encoder_is_rejected():
    X, Y = make_factor_views(widths=(5, 5))
    bottleneck = torch.nn.Sequential(torch.nn.Linear(5, 1), torch.nn.Linear(1, 3))
    with pytest.raises(ValueError, match="have rank 1"):
        DCCA(3, encoder=bottleneck, max_epochs=3).fit(X, Y)
