import numpy as np
import pandas as pd
import pytest
from references import ALL_METHODS, make_factor_views, make_small_model
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import coview
from coview.evaluation import held_out, select_model


def make_views(n=300, seed=0):
    """Three shared factors, the weakest of which sets three ordered classes."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(n, 3))
    X, Y = (factors * [3, 2, 1] @ rng.normal(size=(3, d)) + rng.normal(size=(n, d)) for d in (12, 10))
    return X, Y, factors[:, 2], np.array(["low", "mid", "high"])[np.digitize(factors[:, 2], [-0.5, 0.5])]


@pytest.mark.parametrize(
    ("method", "params"),
    [("cca", {}), ("cca", {"n_nonzero": 6}), ("kcca", {}), ("autocca", {}), ("dcca", {})],
)
def test_supervision_puts_outcome_first_and_keeps_other_components(method, params):
    X, Y, weakest, _ = make_views(600)
    model = make_small_model(method, n_components=3, **params).fit(
        X[:300], Y[:300], outcome=weakest[:300] > 0
    )
    assert abs(np.corrcoef(model.transform(X[300:])[:, 0], weakest[300:])[0, 1]) > 0.8
    assert model.correlations(X[300:], Y[300:]).min() > 0.7


def test_zero_outcome_weight_leaves_components_unchanged():
    X, Y, _, classes = make_views()
    model = coview.LinearCCA(2, outcome_weight=0).fit(X, Y, outcome=classes)
    np.testing.assert_allclose(model.transform(X), coview.LinearCCA(2).fit(X, Y).transform(X))


@pytest.mark.parametrize("method", ALL_METHODS)
def test_error_is_close_to_lda_and_correctly_estimated(method, tmp_path):
    calibration_errors = []
    for seed in range(3):
        X, Y, _, classes = make_views(1300, seed)
        make_small_model(method).fit(X[:300], Y[:300], outcome=classes[:300]).save(tmp_path / "m.coview")
        model = coview.load(tmp_path / "m.coview")
        reference = 1 - LinearDiscriminantAnalysis().fit(X[:300], classes[:300]).score(X[300:], classes[300:])
        error = np.mean(model.predict_outcome(X[300:]) != classes[300:])
        assert error < reference + 0.05 and abs(model.outcome_errors_[0,] - error) < 0.12
        probabilities = model.predict_outcome(X[300:], Y[300:], probabilities=True)
        correct = np.array(model.outcome_classes_)[probabilities.argmax(axis=1)] == classes[300:]
        calibration_errors.append(abs(probabilities.max(axis=1).mean() - correct.mean()))
    # Networks calibrate on their 60 validation rows, which gives one data set a standard error of 0.08.
    assert np.mean(calibration_errors) < 0.1


def test_numeric_outcome_with_missing_values_from_any_views():
    X, Y, weakest, _ = make_views(1300)
    number = 100 + 10 * weakest
    model = coview.LinearCCA(3).fit(
        X[:300], Y[:300], outcome=np.where(np.arange(300) % 3, number[:300], np.nan)
    )
    for key, views in {(0,): (X[300:],), (1,): (None, Y[300:]), (0, 1): (X[300:], Y[300:])}.items():
        error = np.sqrt(np.mean((model.predict_outcome(*views) - number[300:]) ** 2))
        assert error < 5 and model.outcome_errors_[key] == pytest.approx(error, rel=0.25)
    assert model.outcome_classes_ is None and model.outcome_errors_[()] == pytest.approx(10, rel=0.15)


def test_unrelated_outcome_has_chance_error_and_keeps_the_association():
    X, Y = make_factor_views(80, (150, 120), noise=4)
    outcomes = [np.random.default_rng(seed).permutation(80) % 2 for seed in range(10)]
    errors = [coview.LinearCCA(2).fit(X, Y, outcome=outcome).outcome_errors_[0, 1] for outcome in outcomes]
    assert np.mean(errors) > 0.45
    assert select_model(X, Y, method="cca", outcome=outcomes[0]).heldout.correlations.max() > 0.8


def test_series_outcome_is_aligned_by_index():
    X, Y, _, classes = make_views()
    frames = [pd.DataFrame(view).rename(index="s{}".format) for view in (X, Y)]
    model = coview.LinearCCA(2).fit(*frames, outcome=pd.Series(classes, frames[0].index)[::-1])
    assert model.outcome_errors_[0, 1] < 0.3


def test_invalid_outcomes_raise():
    X, Y, _, classes = make_views()
    invalid_outcomes = {
        "two values": ["a"] * 300,
        "each of the 300": classes[:100],
        "300 classes": np.arange(300).astype(str),
    }
    for message, outcome in invalid_outcomes.items():
        with pytest.raises(ValueError, match=message):
            coview.LinearCCA().fit(X, Y, outcome=outcome)
    with pytest.raises(ValueError, match="predicts no outcome"):
        coview.LinearCCA().fit(X, Y).predict_outcome(X)
    with pytest.raises(ValueError, match="clones need it too"):
        held_out(coview.LinearCCA().fit(X, Y, outcome=classes), X, Y)


@pytest.mark.parametrize("class_separation", [0, 0.2, 0.5])
def test_probabilities_are_calibrated_with_many_classes(class_separation):
    rng = np.random.default_rng(0)
    classes = rng.integers(25, size=2500)
    X = rng.normal(size=(2500, 60)) + class_separation * rng.normal(size=(25, 60))[classes]
    Y = rng.normal(size=(2500, 20))
    model = coview.LinearCCA(2).fit(X[:500], Y[:500], outcome=classes[:500].astype(str))
    probabilities = model.predict_outcome(X[500:], Y[500:], probabilities=True)
    accuracy = np.mean(model.predict_outcome(X[500:], Y[500:]) == classes[500:].astype(str))
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.02 + 0.1 * accuracy)
