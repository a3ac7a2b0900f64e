"""Validation rows fit no preprocessing step, and test rows influence no choice."""

from dataclasses import dataclass

import numpy as np
import pytest
from evaluation.planted_views import make_linear_views, make_quadratic_views
from references import make_factor_views, make_small_model

import coview
from coview.evaluation import outer_folds, select_model
from coview.fitting import cross_validation
from coview.preprocessing import Step

METHODS = ["cca", "kcca", "autocca", "dcca"]


@dataclass
class PairLookup(Step):
    """Replaces each row that it was fitted on with the matching row of view 1: the worst possible leak."""

    matching_rows: dict | None = None

    def fit(self, dataset, view):
        X, Y = dataset.read_rows()
        return PairLookup(dict(zip(X[:, 0], Y, strict=True)))

    def apply(self, rows):
        return np.array([self.matching_rows.get(row[0], row) for row in rows])


def compute_coverage(bounds, Y):
    lower, upper = bounds
    return np.mean((lower <= Y) & (upper >= Y))


@pytest.mark.parametrize("method", METHODS)
def test_steps_are_refitted_without_each_validation_fold(method, monkeypatch):
    X, Y = make_factor_views(150)
    row_indices = {value: index for index, value in enumerate(X[:, 0])}
    fitted_rows = {"first": set(), "second": set()}
    recorded_splits = []

    @dataclass
    class SpyStep(Step):
        name: str

        def fit(self, dataset, view):
            values = dataset.read_rows()[view][:, 0]
            fitted_rows[self.name].add(frozenset(row_indices[value] for value in values))
            return self

        def apply(self, rows):
            return rows

    def record_splits(*args, make_splits=cross_validation.make_splits, **kwargs):
        recorded_splits.append(make_splits(*args, **kwargs))
        return recorded_splits[-1]

    monkeypatch.setattr(cross_validation, "make_splits", record_splits)
    make_small_model(method, preprocess=[[SpyStep("first"), SpyStep("second")], None]).fit(X, Y)

    (splits,) = recorded_splits
    all_rows = frozenset(range(len(X)))
    training_rows = [all_rows.difference(indices) for indices in splits.validation_indices]
    # Networks are trained once, on fold 0, and keep its steps.
    expected = {training_rows[0]} if method == "dcca" else {*training_rows, all_rows}
    assert fitted_rows == {"first": expected, "second": expected}


@pytest.mark.parametrize("method", METHODS)
def test_memorizing_step_does_not_narrow_intervals(method):
    X, Y = np.random.default_rng(0).normal(size=(2, 900, 3))
    model = make_small_model(method, preprocess=[PairLookup(), None]).fit(X[:300], Y[:300])
    assert compute_coverage(model.predict_interval(X[300:]), Y[300:]) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("estimator_class", [coview.LinearCCA, coview.AutoCCA])
def test_covariate_adjustment_does_not_leak_on_wide_noise(estimator_class):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(2, 460, 200))
    covariates = rng.normal(size=(460, 15))
    model = estimator_class(random_state=0).fit(X[:60], Y[:60], covariates=covariates[:60])
    bounds = model.predict_interval(X[60:], covariates=covariates[60:])
    assert compute_coverage(bounds, Y[60:]) == pytest.approx(0.9, abs=0.03)
    if estimator_class is coview.AutoCCA:
        assert abs(model.information_) < 0.1


@pytest.mark.parametrize(
    ("method", "make_views", "expected_class"),
    [
        ("auto", make_linear_views, coview.LinearCCA),
        ("auto", make_quadratic_views, coview.AutoCCA),
        ("autocca", make_quadratic_views, coview.AutoCCA),
    ],
)
def test_pairing_of_test_rows_changes_no_choice(method, make_views, expected_class, monkeypatch):
    monkeypatch.setattr(outer_folds, "_TARGET_TEST_COUNT", 80)
    X, Y = make_views(500)
    Y = np.exp(Y)
    original = select_model(X, Y, method=method)
    assert original.heldout.n_folds == 1
    # Linear CCA is scored on these rows and as many again, by a clone that makes its choices without either.
    test_indices = select_model(X, Y, method="autocca").heldout.row_indices

    Y[test_indices] = Y[np.roll(test_indices, 1)]
    permuted = select_model(X, Y, method=method)
    np.testing.assert_array_equal(permuted.heldout.row_indices, original.heldout.row_indices)
    assert permuted.heldout.total < original.heldout.total - 0.4

    actual, expected = permuted.model, original.model
    assert type(actual) is type(expected) is expected_class
    assert repr(actual.preprocess) == repr(expected.preprocess)
    assert actual.n_components_ == expected.n_components_
    assert actual.reg_ == pytest.approx(expected.reg_)
    # The order of summation alone changes the weights by 2e-4.
    assert getattr(actual, "members_", {}) == pytest.approx(getattr(expected, "members_", {}), abs=1e-3)


def test_pairing_of_test_rows_changes_neither_the_scored_model_nor_its_component_count(monkeypatch):
    monkeypatch.setattr(outer_folds, "_TARGET_TEST_COUNT", 80)
    X, Y = make_linear_views(500)
    original = select_model(X, np.exp(Y), method="cca")
    test_indices = original.heldout.row_indices
    Y[test_indices] = Y[np.roll(test_indices, 1)]
    permuted = select_model(X, np.exp(Y), method="cca")
    assert permuted.heldout.total < original.heldout.total / 2
    assert permuted.model.n_components_ == original.model.n_components_
    np.testing.assert_allclose(permuted.heldout.scores[0], original.heldout.scores[0], atol=1e-8)
