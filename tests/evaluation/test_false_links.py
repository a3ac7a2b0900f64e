"""Error rates on a few seeded runs of the benchmark of spurious associations."""

import numpy as np
import onnxruntime
import pytest
from numpy.polynomial.legendre import legvander
from scipy import stats
from scipy.spatial.distance import cdist

import coview
from benchmarks import false_links as simulators
from benchmarks.false_links import (
    ASSOCIATED,
    CORRELATION_INTERVALS,
    DESIGNS,
    UNRELATED,
    make_associated,
    make_autoregressive,
    make_noise,
    simulate_status,
)
from coview.data.innovations import compute_innovations
from coview.evaluation import compare, select_model
from coview.evaluation.significance import significance
from coview.io import export_onnx
from coview.report import write_report

SEVERE_KINDS = ["random walks", "every row twice", "a duplicate column in two units", "five outlier rows"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def count_associations(simulate, seeds, method):
    return sum(simulate_status(simulate, seed, method) == "associated" for seed in seeds)


def get_max_false_positives(run_count):
    return stats.binom.ppf(0.99, run_count, 0.05)


def test_linear_false_positive_rate_is_nominal_for_every_kind():
    counts = {name: count_associations(simulate, range(4), "cca") for name, simulate in UNRELATED.items()}
    assert sum(counts.values()) <= get_max_false_positives(4 * len(counts)), counts
    # Only a kind with a false positive needs more runs to bound its rate.
    for name in filter(counts.get, counts):
        count = counts[name] + count_associations(UNRELATED[name], range(4, 20), "cca")
        assert count <= get_max_false_positives(20), name


def test_default_method_false_positive_rate_is_nominal():
    names = [name for name, simulate in UNRELATED.items() if count_associations(simulate, [20], "auto")]
    assert len(names) <= get_max_false_positives(len(UNRELATED)), names


def test_correlated_missing_values_do_not_mislead_a_kernel():
    simulate = UNRELATED["missing values in the same rows"]
    assert count_associations(simulate, range(4), "kcca") <= get_max_false_positives(4)


@pytest.mark.parametrize("name", [name for name in ASSOCIATED if "weak" not in name])
def test_association_is_detected(name):
    assert count_associations(ASSOCIATED[name], range(4), "cca") == 4


@pytest.mark.parametrize("name", DESIGNS)
def test_ordered_rows_are_not_called_unrelated(name):
    assert "unrelated" not in [simulate_status(DESIGNS[name], seed, "cca") for seed in range(4)]


def test_correlation_intervals_cover():
    names = ["independent rows", "ten subjects", "correlation 0.6"]
    covered = [
        simulators.is_correlation_covered(*CORRELATION_INTERVALS[n], s) for n in names for s in range(30)
    ]
    assert np.mean(covered) >= 0.9


@pytest.mark.parametrize("name", SEVERE_KINDS)
def test_every_evaluation_runs_the_checks_unless_allowed(name, tmp_path):
    X, Y = UNRELATED[name](np.random.default_rng(3))
    model = coview.LinearCCA(1)
    if name == "every row twice":
        X, Y = np.hstack([X, X**2]), np.hstack([Y, Y**2])
        model = coview.KernelCCA(1, random_state=0)
    assert significance(model, X, Y, allow="all").p_values[0] < 0.01
    result = write_report(model.fit(X, Y), X, Y, tmp_path / "report.html")
    assert result.p_values[0] > 0.05
    assert "To overrule" in (tmp_path / "report.html").read_text()
    table = compare(X, Y, methods=["cca"], n_components=1)
    assert table.notes
    assert table.rows[0].correlation < table.rows[0].chance + 0.1


def test_new_pairs_are_checked_for_autocorrelation(rng):
    model = coview.LinearCCA(1).fit(*make_noise(rng))
    results = [significance(model, *make_autoregressive(rng, 1), new_pairs=True) for _ in range(60)]
    assert sum(result.p_values[0] <= 0.05 for result in results) <= get_max_false_positives(60)


def test_estimator_splits_a_series_in_blocks():
    series = [make_autoregressive(np.random.default_rng(seed), 0.95, 300, (40, 40)) for seed in range(5)]
    groupings = (None, np.arange(300))
    blocked, shuffled = (
        np.median([coview.LinearCCA(2).fit(X, Y, groups=groups).reg_ for X, Y in series])
        for groups in groupings
    )
    assert blocked > 10 * shuffled
    blocked, shuffled = (
        max(
            coview.DCCA(2, max_epochs=20, random_state=0).fit(*series[0], groups=groups).history_["val_score"]
        )
        for groups in groupings
    )
    assert blocked < 1 < shuffled


def test_sentinel_is_missing_in_training_inference_and_onnx(rng, tmp_path):
    X, Y = make_associated(rng, 1, 300)
    is_missing = rng.random(X.shape) < 0.05
    with_sentinel, with_nan = (np.where(is_missing, value, X) for value in (-999, np.nan))
    options = {"method": "cca", "n_components": 1, "params": {"reg": 0.1}}
    select_model(with_sentinel, Y, **options).model.save(tmp_path / "m.coview")
    model = coview.load(tmp_path / "m.coview")
    expected = select_model(with_nan, Y, **options).model.transform(with_nan)
    np.testing.assert_allclose(model.transform(with_sentinel), expected, atol=1e-6)
    rows = with_sentinel.astype(export_onnx(model, tmp_path / "m.onnx"))
    (actual,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"rows": rows})
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_counts_ratings_and_classes_are_unchanged(rng):
    counts = rng.negative_binomial(0.3, 0.02, (400, 300))
    ratings = rng.integers(-1, 4, (400, 3))
    classes = rng.integers(2, size=(400, 1))
    for X, Y in [
        (counts, ratings),
        (ratings, ratings[::-1]),
        (classes, 9 * classes + rng.normal(size=(400, 2))),
    ]:
        assert "To overrule" not in " ".join(select_model(X, Y, method="cca").notes)


def test_trend_of_training_rows_does_not_leak_into_test_rows(rng):
    walk = rng.normal(size=(200, 40)).cumsum(axis=0)
    regressors = legvander(np.linspace(-1, 1, 200), 3)
    # Like a kernel's scores: equal on the training rows, and weak independent noise on the others.
    views = np.stack([walk, walk])
    views[:, 70:120] = rng.normal(0, 0.01, (2, 50, 40))
    left, right = (compute_innovations(view, regressors, np.arange(80, 120)) for view in views)
    assert abs(stats.pearsonr(left, right).statistic.mean()) < 0.06


def test_selected_kernel_stores_no_training_row(rng):
    X, Y = make_noise(rng, 400)
    Y[:, 0] = X[:, 0] * X[:, 1] + 0.2 * Y[:, 0]
    selection = select_model(X, Y)
    view = selection.model.view_model(0)
    assert selection.heldout.correlations[0] > 0.85
    kernel = view.features.base_models[list(selection.model.members_).index("kernel")].features
    assert cdist(kernel.landmarks, view.preprocess_rows(X)).min() > 0.1


def test_unobserved_rows_and_columns_give_nan(rng):
    X, Y = make_associated(rng, 1)
    X[0] = Y[:, 2] = np.nan
    model = coview.LinearCCA(1, missing="mean").fit(X, Y)
    assert np.flatnonzero(np.isnan(model.transform(X))).tolist() == [0]
    assert np.flatnonzero(np.isnan(model.predict(X[1:])).all(axis=0)).tolist() == [2]
