"""What each check changes, and what it must leave unchanged."""

import numpy as np
import pandas as pd
import pytest

from benchmarks import false_links as simulators
from benchmarks.false_links import make_associated, make_autoregressive, make_noise
from coview.checks.runner import DataChecks
from coview.checks.sentinel_values import detect_sentinel_values
from coview.checks.shared_columns import find_shared_columns
from coview.data.dataset import MultiViewDataset
from coview.preprocessing import Log, Reduce


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def run_checks(X, Y, metadata=None, preprocess="auto", allow=(), max_rows=5000):
    dataset = MultiViewDataset.from_inputs(X, Y, **metadata or {})
    params = {"preprocess": preprocess, "missing": "auto"}
    return DataChecks.from_dataset(dataset, max_rows, np.random.default_rng(0), params, allow)


def count_series(simulate, run_count=20):
    runs = (run_checks(*simulate(np.random.default_rng(seed))) for seed in range(run_count))
    return sum(checks.dependence == "series" for checks in runs)


def get_duplicate_columns(X, Y):
    return find_shared_columns(MultiViewDataset.from_inputs(X, Y), None)[0]


def get_sentinels(*columns):
    return {step.value: step.columns for step in detect_sentinel_values(np.column_stack(columns))}


def test_clean_data_gets_no_note():
    for seed in range(30):
        views = make_associated(np.random.default_rng(seed), 1, 100 + 20 * seed, (3 + seed, 4))
        assert run_checks(*views).notes == []


@pytest.mark.parametrize("name", [name for name in simulators.DESIGNS if not name.startswith("gradient, n")])
def test_sorted_rows_are_independent(name):
    assert count_series(simulators.DESIGNS[name]) <= 1


def test_wide_views_sorted_by_a_column_are_independent():
    assert (
        count_series(lambda rng: simulators.sort_by_first_column(make_associated(rng, 1, 100, (300, 200))))
        <= 1
    )


def test_rows_sorted_by_the_outcome_are_independent(rng):
    outcome = np.sort(rng.normal(size=160))
    X, Y = simulators.add_shared_factor(rng, make_noise(rng), 1, outcome[:, None])
    assert run_checks(X, Y).dependence == "series"
    assert run_checks(X, Y, {"outcome": outcome}).dependence is None


@pytest.mark.parametrize(
    ("name", "values"),
    [("step", np.arange(160)), ("x", 1990 + np.arange(160) // 12), ("visit_day", np.arange(160) // 4)],
)
def test_time_column_is_not_a_sort_key(rng, name, values):
    X, Y = simulators.make_trends(rng)
    assert run_checks(pd.DataFrame(X).assign(**{name: values}), Y).dependence == "series"


def test_sort_key_does_not_hide_autocorrelated_residuals(rng):
    X, Y = make_autoregressive(rng, 0.8)
    assert run_checks(np.c_[np.sort(rng.normal(size=160)), X], Y).dependence == "series"


@pytest.mark.parametrize("row_count", [16, 25])
def test_short_random_walks_are_series(row_count):
    assert count_series(lambda rng: make_autoregressive(rng, 1, row_count, (3, 3))) >= 19


def test_only_a_time_column_declares_a_sequence(rng):
    views = make_autoregressive(rng, 0.8)
    dated = [pd.DataFrame(view, pd.date_range("2020-01-01", periods=160)) for view in views]
    assert run_checks(*views).get_training_dataset().sequences is None
    assert run_checks(*dated).get_training_dataset().sequences.tolist() == [0] * 160


@pytest.mark.parametrize("max_rows", [5000, 40])
def test_one_extreme_value_is_clipped(rng, max_rows):
    X, Y = make_noise(rng)
    X[7, 2] = 500
    checks = run_checks(X, Y, max_rows=max_rows)
    cleaned, _ = checks.get_training_dataset().read_rows()
    assert [note.split(" to ")[0] for note in checks.notes] == ["Clipped 1 outlier value(s)"]
    assert np.argwhere(cleaned != X).tolist() == [[7, 2]]
    assert 1 < cleaned[7, 2] <= np.delete(X[:, 2], 7).max()


def test_rows_that_are_extreme_throughout_or_in_two_views_are_excluded(rng):
    X, Y = make_noise(rng)
    X[3] += 80
    X[9, 0], Y[9, 1] = 70, -90
    kept_rows = run_checks(X, Y).get_training_dataset().row_indices
    assert np.setdiff1d(np.arange(160), kept_rows).tolist() == [3, 9]
    assert len(run_checks(X, Y, allow="wild-rows").get_training_dataset()) == 160


def test_outliers_are_detected_after_the_transform(rng):
    X, Y = make_noise(rng)
    X = np.exp(X)
    X[5, 0] = 200
    assert "Clipped 1 outlier" in run_checks(X, Y, preprocess=None).notes[0]
    for preprocess in ("auto", [[Log(), Reduce(2)], None]):
        assert run_checks(X, Y, preprocess=preprocess).notes == []


def test_sentinel_is_masked_only_where_it_is_out_of_range(rng):
    age = np.where(rng.random(200) < 0.05, -1, rng.integers(20, 70, 200))
    assert get_sentinels(rng.choice([-1, 1], 200), age, rng.normal(size=200)) == {-1: [1]}


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (range(93, 101), []),
        (range(95, 100), []),
        (range(-1, 4), []),
        ([10, 20, 30, 99], []),
        ([0, 1, 10, 1000], []),
        ([0, 65535], []),
        ([1, 2, 3, 4, 5, 98, 99], [98, 99]),
        ([-9, 0, 1], [-9]),
        ([-999, 0], [-999]),
        ([-999, *range(20), 999], [-999, 999]),
        ([*range(20), 5000], [5000]),
    ],
)
def test_regular_levels_are_not_sentinels(levels, expected):
    assert list(get_sentinels(np.resize(levels, 200))) == expected


def test_heavy_tailed_counts_have_no_sentinel(rng):
    assert detect_sentinel_values(rng.negative_binomial(0.3, 0.02, (400, 300))) == []


@pytest.mark.parametrize("is_class", [False, True])
def test_sentinels_in_covariates_and_outcome_are_missing(rng, is_class):
    age = rng.uniform(20, 80, 160)
    outcome = rng.integers(2, size=160) if is_class else rng.normal(size=160)
    age[0] = outcome[1:9] = -999
    checks = run_checks(*make_noise(rng), {"covariates": {"age": age}, "outcome": outcome})
    dataset = checks.get_training_dataset()
    assert dataset.covariate_sentinels == {"age": [-999]}
    assert dataset.row_indices.tolist() == list(range(1, 160))
    assert np.flatnonzero(pd.isna(dataset.outcome)).tolist() == list(range(8))
    assert outcome[1] == -999


@pytest.mark.parametrize(
    "convert",
    [
        lambda values: values,
        lambda values: (2.2046 * values).round(),
        lambda values: (32 - 1.8 * values).round(1),
        lambda values: 5 * (values / 5).round(),
        lambda values: np.r_[1000 * values[0], values[1:]],
        lambda values: np.where(np.arange(160) % 2, values, np.nan),
    ],
)
@pytest.mark.parametrize("decimals", [1, 8])
def test_duplicate_column_is_found(convert, decimals):
    for rng in map(np.random.default_rng, range(10)):
        X, Y = make_noise(rng)
        values = rng.normal(75, 12, 160)
        assert get_duplicate_columns(np.c_[X, values.round(decimals)], np.c_[convert(values), Y]) == [
            [6],
            [0],
        ]


def test_duplicate_binary_column_is_found(rng):
    X, Y = make_noise(rng)
    sex = rng.integers(2, size=160)
    assert get_duplicate_columns(np.c_[X, sex], np.c_[2 - sex, Y]) == [[6], [0]]


@pytest.mark.parametrize("level_count", [2, 5, 20])
def test_two_raters_are_not_duplicates(rng, level_count):
    X, Y = make_noise(rng)
    rating = rng.integers(level_count, size=160)
    second_rating = np.minimum(rating + (rng.random(160) < 0.2), level_count - 1)
    assert get_duplicate_columns(np.c_[X, rating], np.c_[second_rating, Y]) == [[], []]


def test_precise_measurements_and_separated_classes_are_not_duplicates(rng):
    values, classes = rng.normal(size=160), rng.integers(2, size=160)
    X, Y = np.c_[values, classes], np.c_[values, classes] + 0.05 * rng.normal(size=(160, 2))
    assert get_duplicate_columns(X, Y) == [[], []]


def test_sparse_columns_are_not_duplicates_by_chance(rng):
    for _ in range(10):
        X, Y = (
            rng.lognormal(3, 2.5, (60, width)).round()
            * (rng.random((60, width)) < rng.uniform(0.02, 0.3, width))
            for width in (500, 3000)
        )
        assert get_duplicate_columns(X, Y) == [[], []]


@pytest.mark.parametrize("with_ids", [True, False])
def test_subjects_in_one_view_are_grouped(rng, with_ids):
    X, _ = simulators.make_repeated_subjects(rng, 4, 0.4, widths=(40, 1), with_ids=True)
    subjects = X.index.str.split("_").str[0]
    checks = run_checks(
        X if with_ids else X.to_numpy(), rng.normal(size=(160, 5)), {"outcome": rng.normal(size=160)}
    )
    assert pd.Series(checks.get_training_dataset().groups).groupby(subjects).nunique().tolist() == [1] * 40
    assert checks.dependence == "replicates"
    assert not any(subject in " ".join(checks.notes) for subject in subjects)


def test_correlated_missing_values_exclude_only_mostly_missing_rows(rng):
    X, Y = make_noise(rng)
    X[:30, 0] = Y[:30, 0] = np.nan
    X[:10, :5] = Y[:10, :4] = np.nan
    X, Y = (view[np.random.default_rng(1).permutation(160)] for view in (X, Y))
    tables = run_checks(X, Y).get_training_dataset().read_rows()
    assert len(tables[0]) == 150
    assert not np.isnan(np.hstack(tables)).any()


def test_small_outcome_classes_are_not_subjects(rng):
    classes = rng.permutation(160) // 8
    X, Y = simulators.add_class_effects(rng, make_noise(rng), classes, 5)
    assert run_checks(X, Y).dependence == "replicates"
    assert run_checks(X, Y, {"outcome": classes.astype(str)}).dependence is None


def test_covariate_without_values_is_rejected(rng):
    with pytest.raises(ValueError, match="Impute or drop a covariate"):
        run_checks(*make_noise(rng), {"covariates": {"age": np.full(160, np.nan)}})
