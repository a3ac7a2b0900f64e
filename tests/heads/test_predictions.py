"""`predict` and `predict_interval`."""

import numpy as np
import pytest
from evaluation.planted_views import make_quadratic_views
from references import ALL_METHODS, make_factor_views, make_small_model
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

import coview


def test_prediction_matches_linear_regression_with_one_component():
    X, Y = make_factor_views(2000, (10, 8), 6)
    best = LinearRegression().fit(X[:1000], Y[:1000]).score(X[1000:], Y[1000:])
    assert r2_score(Y[1000:], coview.LinearCCA(1).fit(X[:1000], Y[:1000]).predict(X[1000:])) > best - 0.005


@pytest.mark.parametrize("method", ["kcca", "dcca", "autocca"])
def test_prediction_captures_nonlinear_association(method):
    X, Y = make_quadratic_views(2000)
    model = coview.estimators.make_model(method, n_components=2, random_state=0).fit(X[:1000], Y[:1000])
    assert r2_score(Y[1000:], model.predict(X[1000:])) > r2_score(Y[1000:], X[1000:] ** 2) - 0.1


@pytest.mark.parametrize("method", ALL_METHODS)
def test_intervals_have_nominal_coverage_and_beat_marginal_quantiles(method):
    X, Y = make_factor_views(5000, (8, 8))
    model = make_small_model(
        method, n_components=3, **{"splitae": {"max_epochs": 20}, "kcca": {"rank": 150}}.get(method, {})
    )
    lower, upper = model.fit(X[:1000], Y[:1000]).predict_interval(X[1000:])
    assert 0.87 <= np.mean((lower <= Y[1000:]) & (Y[1000:] <= upper)) <= 0.93
    assert np.mean(upper - lower) < 0.8 * np.ptp(np.quantile(Y, [0.05, 0.95], axis=0), axis=0).mean()


@pytest.mark.parametrize("coverage", [0.5, 0.8, 0.97])
def test_intervals_have_nominal_coverage_for_wide_count_data(coverage):
    X, Y = make_factor_views(2300, (400, 10), noise=2)
    Y = np.random.default_rng(0).poisson(30 * np.exp(Y / 4))
    model = coview.AutoCCA(random_state=0).fit(X[:300], Y[:300])
    lower, upper = model.predict_interval(X[300:], coverage)
    assert np.mean((lower <= Y[300:]) & (Y[300:] <= upper)) == pytest.approx(coverage, abs=0.03)
    assert lower.min() >= 0


def test_unsupported_coverage_raises():
    X, Y = make_factor_views(40)
    model = coview.LinearCCA().fit(X, Y)
    with pytest.raises(ValueError, match="40 held-out pairs"):
        model.predict_interval(X, 0.99)
    with pytest.raises(ValueError, match="coverage"):
        model.predict_interval(X, 90)
