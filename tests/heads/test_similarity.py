"""`information` and `similarity`, compared with closed forms for Gaussian views."""

import numpy as np
import pytest
from evaluation.planted_views import make_linear_views
from hypothesis import given, settings
from hypothesis import strategies as st
from references import TWO_ENCODER_METHODS, make_factor_views, make_small_model
from scipy.special import softmax
from scipy.stats import multivariate_normal
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import coview
from coview.evaluation import information_scorer
from coview.runtime.lazy_value import resolve_lazy_value


def split_views(views, n):
    return [view[:n] for view in views], [view[n:] for view in views]


@pytest.mark.parametrize("correlations", [(0.3,), (0.9, 0.7), (0.95, 0.9, 0.8, 0.5)])
def test_bits_equal_gaussian_mutual_information(correlations):
    train, test = split_views(make_linear_views(7000, correlations), 3000)
    expected = -np.log2(1 - np.square(correlations)).sum() / 2
    assert coview.LinearCCA(5).fit(*train).information(*test) == pytest.approx(expected, rel=0.05, abs=0.02)


def test_bits_keep_rising_at_perfect_recall():
    bits = []
    for strength in (0.99, 0.999):
        train, test = split_views(make_linear_views(700, [strength] * 8, (8, 8)), 500)
        model = coview.LinearCCA(8).fit(*train)
        assert np.array_equal(model.similarity(*test).argmax(axis=1), np.arange(200))
        bits.append(model.information(*test))
    assert np.log2(200) + 5 < bits[0] < bits[1] - 5


def test_bits_equal_class_entropy_and_vanish_for_unrelated_views():
    rng = np.random.default_rng(0)
    classes = rng.integers(4, size=1500)
    train, test = split_views([10 * np.eye(9)[classes] + rng.normal(size=(1500, 9)) for _ in range(2)], 1000)
    assert coview.LinearCCA(6).fit(*train).information(*test) == pytest.approx(2, abs=0.1)
    assert coview.LinearCCA(6).fit(train[0], train[1][::-1]).information(*test) < 0.2


def test_log_odds_equal_log_density_ratio():
    train, (X, Y) = split_views(make_linear_views(5060), 5000)
    rows = np.hstack(train)
    all_pairs = np.hstack([X.repeat(60, axis=0), np.tile(Y, (60, 1))])
    joint, left, right = (
        multivariate_normal(rows[:, columns].mean(axis=0), np.cov(rows[:, columns].T)).logpdf(
            all_pairs[:, columns]
        )
        for columns in (slice(None), slice(5), slice(5, None))
    )
    expected = (joint - left - right).reshape(60, 60)
    actual = coview.LinearCCA(2).fit(*train).similarity(X, Y)
    assert np.abs(actual - expected)[expected > -5].mean() < 0.15


@pytest.mark.parametrize("method", ["cca", "kcca", "dcca", "autocca"])
def test_match_probabilities_are_calibrated(method):
    train, (X, Y) = split_views(make_factor_views(3500, (12, 10), 6, noise=2), 500)
    model = make_small_model(method, n_components=8).fit(*train)
    probabilities = np.vstack(
        [softmax(model.similarity(X[rows], Y[rows]), axis=1) for rows in np.arange(3000).reshape(-1, 50)]
    )
    correct = probabilities.argmax(axis=1) == np.arange(3000) % 50
    confidence = probabilities.max(axis=1)
    for third in np.split(np.argsort(confidence), 3):
        assert correct[third].mean() == pytest.approx(confidence[third].mean(), abs=0.06)


def test_hubness_is_lower_than_with_cosine_similarity(data_dir):
    stored = np.load(data_dir / "real" / "visual7w_embeddings.npz")
    train, (X, Y) = split_views([stored[name][:4000].astype("f4") for name in ("image", "text")], 3000)
    model = coview.LinearCCA(48, correlation_power=1).fit(*train)
    cosines = cosine_similarity(model.transform(X), model.transform(Y, view=1))
    counts, cosine_counts = (
        np.bincount(scores.argmax(axis=1)) for scores in (model.similarity(X, Y), cosines)
    )
    assert counts @ counts < 0.9 * cosine_counts @ cosine_counts


@pytest.mark.parametrize("method", TWO_ENCODER_METHODS)
def test_similarity_is_invariant_to_batch_direction_and_saving(method, tmp_path):
    X, Y = make_factor_views()
    (model := make_small_model(method).fit(X, Y)).save(tmp_path / "m.coview")
    odds = model.similarity(X[:9], Y[:7])
    np.testing.assert_allclose(model.similarity(X[2:3], Y[4:6]), odds[2:3, 4:6], atol=1e-4)
    np.testing.assert_allclose(model.similarity(Y[:7], X[:9], view=1), odds.T, atol=1e-4)
    np.testing.assert_allclose(coview.load(tmp_path / "m.coview").similarity(X[:9], Y[:7]), odds, atol=1e-4)


@pytest.mark.parametrize("method", ["cca", "kcca"])
def test_mutating_inputs_or_parameters_after_fit_has_no_effect(method):
    X, Y = make_factor_views()
    expected, (A, B) = make_small_model(method).fit(X, Y), (X.copy(), Y.copy())
    model = make_small_model(method).fit(A, B).set_params(reg=100, n_components=1)
    A[:], B[:] = 0, 0
    np.testing.assert_allclose(model.similarity(X, Y), expected.similarity(X, Y))
    np.testing.assert_allclose(model.predict_interval(X), expected.predict_interval(X))


@settings(max_examples=25)
@given(
    st.integers(3, 40), st.integers(1, 6), st.integers(1, 50), st.sampled_from(["cca", "kcca"]), st.booleans()
)
def test_small_fits_give_finite_similarities_and_predictions(n, first, second, method, binary):
    X, Y = make_factor_views(n, (first, second), seed=n)
    X = (np.median(X, axis=0) < X).astype(float) if binary else X
    model = make_small_model(method, n_components=None).fit(X, Y)
    assert np.isfinite(model.similarity(X, Y)).all() and np.isfinite(model.predict(X)).all()


def test_information_scorer_does_not_reward_redundant_components():
    X, Y = make_linear_views(600, (0.99, 0.6), (2, 2))
    pipeline = make_pipeline(StandardScaler(), coview.KernelCCA(2, rank=60, gamma=0.3, random_state=0))
    grid = {"kernelcca__kernel": ["rbf", "linear"]}
    by_score, by_bits = (
        GridSearchCV(pipeline, grid, scoring=scoring, cv=2) for scoring in (None, information_scorer)
    )
    assert by_score.fit(X, Y).best_params_ == {"kernelcca__kernel": "rbf"}
    assert by_bits.fit(X, Y).best_params_ == {"kernelcca__kernel": "linear"}


@pytest.mark.parametrize("missing_count", [0, 10])
def test_overfitted_networks_report_no_information(missing_count):
    """A CCA fitted on all rows would overfit the validation rows, on which the log-odds are calibrated."""
    (X, Y), new = split_views(np.random.default_rng(0).normal(size=(2, 650, 120)), 150)
    X, Y = X.copy(), Y.copy()
    Y[:missing_count] = np.nan
    settings = {
        "early_stopping": True,
        "input_noise": 0,
        "input_dropout": 0,
        "max_epochs": 30,
        "missing": "mean",
    }
    model = coview.DCCA(16, solver="ey", random_state=0, **settings).fit(X, Y)
    assert model.information(*new) == pytest.approx(0, abs=0.3)
    assert resolve_lazy_value(model.fitted_.heads.view_correlations)[0, 1, :4].mean() == pytest.approx(
        0, abs=0.25
    )
