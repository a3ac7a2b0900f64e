"""Fitting heads on folds that have different columns, and the numerical building blocks."""

from types import SimpleNamespace

import numpy as np
import pytest
from references import make_factor_views
from scipy.special import logsumexp
from sklearn.linear_model import Ridge

from coview.heads.infonce import MISMATCH_RATE, compute_infonce_bits
from coview.heads.out_of_fold import FoldEmbeddings, OutOfFoldEmbeddings
from coview.heads.outcome import OutcomeModel
from coview.heads.regressor import CrossViewRegressor
from coview.heads.ridge_path import InputDecomposition, RidgePath


def build_linear_basis(columns, train_indices):
    return [SimpleNamespace(values=columns, model=lambda projection: SimpleNamespace(transform=projection))]


def make_out_of_fold(full_columns, fold_columns):
    """The embeddings are noise, so only the columns can predict."""
    rows = np.arange(len(full_columns[0]))
    embeddings = list(np.random.default_rng(0).normal(size=(len(full_columns), len(rows), 2)))
    folds = [
        FoldEmbeddings(embeddings, rows[rows % 3 != k], rows[k::3], columns)
        for k, columns in enumerate(fold_columns)
    ]
    return OutOfFoldEmbeddings([2], FoldEmbeddings(embeddings, rows, rows[:0], full_columns), folds)


def test_each_fold_uses_its_own_columns():
    X, Y = make_factor_views(300, (9, 7), noise=0.05)
    out_of_fold = make_out_of_fold([X, Y], [[X[:, k + 1 :], -Y[:, k:]] for k in range(3)])
    regressor, predictions = CrossViewRegressor.fit(out_of_fold, None, (0, 1), build_linear_basis)
    for k, prediction in enumerate(predictions):
        np.testing.assert_allclose(prediction, -Y[k::3, k:], atol=0.5)
    np.testing.assert_allclose(regressor(out_of_fold.full_fit.embeddings[0], X), Y, atol=0.5)
    model = OutcomeModel.fit(out_of_fold, build_linear_basis, Y[:, 0])
    assert model.errors["0"] < 0.1 * model.errors[""]


def test_bases_and_decompositions_are_computed_once_per_view(monkeypatch):
    views = make_factor_views(90, (5, 5, 5, 5))
    out_of_fold = make_out_of_fold(views, [views] * 3)
    calls = []

    def build_bases(columns, train_indices):
        calls.append("basis")
        return build_linear_basis(columns, train_indices)

    def decompose_inputs(*arguments):
        calls.append("decomposition")
        return InputDecomposition(*arguments)

    monkeypatch.setattr("coview.heads.regressor.InputDecomposition", decompose_inputs)
    for target in (1, 2, 3):
        CrossViewRegressor.fit(out_of_fold, None, (0, target), build_bases)
    assert calls.count("basis") == 1
    # Two inputs, in three folds and the full fit.
    assert calls.count("decomposition") <= 8


@pytest.mark.parametrize("input_width", [10, 100])
def test_ridge_path_equals_scikit_learn(input_width):
    X, Y = make_factor_views(80, (input_width, 4))
    path = RidgePath(InputDecomposition(X, np.arange(60), np.arange(60, 80)), Y[:60] - Y[:60].mean(axis=0))
    eigenvalues = np.linalg.eigvalsh(59 * np.cov(X[:60].T))
    reference = Ridge(10 * eigenvalues @ eigenvalues / eigenvalues.sum()).fit(X[:60], Y[:60])
    expected = reference.predict(X[60:]) - Y[:60].mean(axis=0)
    np.testing.assert_allclose(path.compute_coefficients(10), reference.coef_.T, atol=1e-10)
    np.testing.assert_allclose(path.predict_validation_rows(10), expected, atol=1e-10)
    sums = [np.vdot(expected, Y[60:]), np.vdot(expected, expected)]
    np.testing.assert_allclose(path.compute_validation_sums(Y[60:])[:, 0], sums)


@pytest.mark.parametrize("scale", [1, 100])
def test_infonce_bits_equal_the_definition_for_any_range_of_scores(scale):
    scores = scale * np.random.default_rng(0).normal(size=(30, 30)) + 3 * scale * np.eye(30)
    capped = scores.copy()
    np.fill_diagonal(capped, scores.diagonal().clip(max=np.log(30)))
    log_ratios = scores.diagonal() - np.array([logsumexp(capped, axis) for axis in (0, 1)]) + np.log(30)
    nats = np.logaddexp(log_ratios + np.log1p(-MISMATCH_RATE), np.log(MISMATCH_RATE)).mean(axis=0)
    expected = nats.clip(max=np.log(30) + 2 * np.median(nats)) / np.log(2)
    np.testing.assert_allclose(compute_infonce_bits(scores.astype(np.float32)), expected, atol=1e-3)
