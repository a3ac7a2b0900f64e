import json

import numpy as np
import pytest
from evaluation.planted_views import TINY_NETWORK, make_linear_views

import coview
from coview.evaluation.comparison import compare


def make_labeled_views(row_count=400):
    """The classes are shared, but each view's largest direction is view-specific noise."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=row_count)
    views = [
        np.column_stack(
            [
                labels + 0.1 * rng.normal(size=row_count),
                rng.normal(size=(row_count, 1)) + 0.3 * rng.normal(size=(row_count, 4)),
            ]
        )
        for _ in range(2)
    ]
    return *views, np.array(["well", "ill"], dtype=object)[labels]


def test_all_methods_and_baselines_have_metrics():
    X, Y, labels = make_labeled_views()
    labels[::7] = None
    result = compare(X, Y, n_components=1, labels=labels, params=TINY_NETWORK)
    rows = {row["method"]: row for row in json.loads(json.dumps(result.to_dict(), allow_nan=False))["rows"]}
    assert set(rows) == {"raw", "pca", *coview.estimators.METHODS}
    assert all(None not in row.values() for method, row in rows.items() if method != "raw")
    assert (result.n_train, result.n_tune, result.n_test) == (240, 80, 80)
    assert rows["cca"]["svm_error"] == rows["raw"]["svm_error"] == 0
    assert rows["cca"]["clustering_accuracy"] == 1
    assert rows["pca"]["svm_error"] > 0.3
    assert "prediction" in rows["splitae"]["note"]


def test_parallel_results_match_sequential():
    X, Y, labels = make_labeled_views()
    options = {
        "methods": ["raw", "cca", "corrae"],
        "labels": labels,
        "params": TINY_NETWORK,
        "n_components": 1,
    }
    messages = []
    sequential, parallel = (
        compare(X, Y, n_jobs=count, progress=messages.append, **options).rows for count in (1, 2)
    )
    assert messages == ["Fitting raw", "Fitting cca", "Fitting corrae"] * 2
    for expected, actual in zip(sequential, parallel, strict=True):
        assert vars(expected) | {"seconds": 0} == pytest.approx(vars(actual) | {"seconds": 0}, abs=1e-4)


def test_labels_do_not_affect_fitting():
    X, Y, labels = make_labeled_views()
    correct, mismatched = (
        compare(X, Y, methods=["cca"], labels=order).rows[0] for order in (labels, labels[::-1])
    )
    assert (correct.correlation, correct.matching) == (mismatched.correlation, mismatched.matching)
    assert correct.svm_error < mismatched.svm_error


def test_three_grouped_views_recover_planted_correlations():
    X, Y, Z = make_linear_views(1000, widths=(5, 4, 6))
    result = compare(X, coview.Views(Y, Z), n_components=2, methods=["cca"], groups=np.arange(1000) // 4)
    assert result.rows[0].correlation == pytest.approx(1.6, abs=0.1)
    assert result.rows[0].matching > 2 * result.chance_matching


def test_failed_method_is_reported_and_others_run():
    cca, kcca = compare(*make_linear_views(100), n_components=6, methods=["cca", "kcca"]).rows
    assert "n_components <= 5" in cca.note
    assert kcca.correlation > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["pls"]}, "some of raw"),
        ({"params": {"gama": 1}}, "gama"),
        ({"labels": ["a"] * 100}, "classes"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        compare(*make_linear_views(100), **options)
