"""Heads give the same results on PyTorch tensors as on NumPy arrays, and leave them on their device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from references import make_factor_views

from coview.heads.factor_analysis import FactorModel
from coview.heads.intervals import ConformalIntervals
from coview.heads.out_of_fold import FoldEmbeddings, OutOfFoldEmbeddings
from coview.heads.outcome import OutcomeModel
from coview.heads.pair_scorer import PairScorer
from coview.heads.regressor import CrossViewRegressor
from coview.heads.reliability import compute_joint_embedding, compute_posterior_means
from coview.heads.ridge_path import InputDecomposition, RidgePath, select_ridge

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


@pytest.fixture(scope="module")
def out_of_fold():
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(400, 3))
    embeddings = [(factors + 0.3 * rng.normal(size=(400, 3))).astype(np.float32) for _ in range(2)]
    columns = [np.hstack([embedding, embedding**2]) for embedding in embeddings]
    rows = np.arange(400)
    folds = [FoldEmbeddings(embeddings, rows[rows % 3 != k], rows[k::3], columns) for k in range(3)]
    return OutOfFoldEmbeddings([2, 1], FoldEmbeddings(embeddings, rows, rows[:0], columns), folds)


@pytest.fixture
def incomplete_views(out_of_fold):
    X, Y = (embedding.copy() for embedding in out_of_fold.full_fit.embeddings)
    X[:20] = Y[10:30] = np.nan
    return X, Y


def assert_same_on_device(function, device, *arrays):
    expected = function(*arrays)
    actual = function(*(torch.tensor(array, device=device) for array in arrays))
    assert actual.device.type == device
    assert actual.cpu().numpy().dtype == expected.dtype
    np.testing.assert_allclose(actual.cpu().numpy(), expected, rtol=1e-6, atol=1e-9)


def test_keys(out_of_fold, device):
    scorer = PairScorer.fit(out_of_fold, (0, 1))
    assert scorer.hub_weight > 0
    assert_same_on_device(
        lambda rows: scorer.compute_keys(1, rows), device, out_of_fold.full_fit.embeddings[1]
    )


def test_predictions(out_of_fold, device):
    scorer = PairScorer.fit(out_of_fold, (0, 1))
    regressor, _ = CrossViewRegressor.fit(out_of_fold, scorer, (0, 1), lambda columns, indices: [])
    assert regressor.centroid_targets is not None
    assert_same_on_device(
        lambda rows: regressor(rows, rows, scorer), device, out_of_fold.full_fit.embeddings[0]
    )


def test_intervals(device):
    predictions, noise = np.random.default_rng(0).normal(size=(2, 300, 1))
    targets = np.hstack([predictions + noise, np.exp(2 * predictions + 0.3 * noise)])
    predictions = np.hstack([predictions, np.exp(2 * predictions)])
    intervals = replace(ConformalIntervals.fit(predictions, targets), pseudocounts=np.array([0, 0.5]))
    assert_same_on_device(lambda rows: intervals(rows, 0.87), device, predictions)


def test_joint_embedding(incomplete_views, device):
    reliabilities = np.array([[0.9, 0.8, 0.5], [0.7, 0.8, 0.9]])

    def embed_views(*views):
        means = compute_posterior_means(dict(enumerate(views)), reliabilities)
        return compute_joint_embedding(means, reliabilities, True)

    assert_same_on_device(embed_views, device, *incomplete_views)


def test_factor_means(incomplete_views, device):
    model = FactorModel([], np.array([np.eye(3) + 0.2, 3 * np.eye(3)]))
    assert_same_on_device(lambda *views: model(dict(enumerate(views))), device, *incomplete_views)


@pytest.mark.parametrize("is_numeric", [False, True])
def test_outcome(out_of_fold, incomplete_views, is_numeric, device):
    values = out_of_fold.full_fit.embeddings[0].sum(axis=1, dtype=np.float64)
    outcome = values if is_numeric else np.digitize(values, [-1, 1]).astype(object)
    model = OutcomeModel.fit(out_of_fold, lambda columns, indices: [], outcome)

    def predict_outcome(*views):
        return model([regressor(view, view) for regressor, view in zip(model.regressors, views, strict=True)])

    assert_same_on_device(predict_outcome, device, *incomplete_views)


@pytest.mark.parametrize("input_width", [10, 100])
def test_ridge_path(input_width, device):
    X, Y = (view - view.mean(axis=0) for view in make_factor_views(80, (input_width, 4)))

    def predict_validation_rows(X, Y):
        path = RidgePath(InputDecomposition(X, np.arange(60), np.arange(60, 80)), Y[:60])
        return path.predict_validation_rows(select_ridge([path], [Y[60:]]))

    assert_same_on_device(predict_validation_rows, device, X, Y)
