"""Levels of text columns, covariates, outcomes and labels: matching, privacy and growth."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from references import make_factor_views

import coview
from coview import LinearCCA
from coview.data.categorical import encode_levels, match_levels
from coview.data.dataset import MultiViewDataset
from coview.data.outcomes import validate_outcome
from coview.evaluation import held_out
from coview.evaluation.labels import validate_labels
from coview.preprocessing import Adjust, Categories
from coview.preprocessing.covariates import find_unadjustable_rows


def test_levels_match_across_letter_case_and_type():
    indices, levels = encode_levels(["north", "North ", "north", 1, "1.0", "1", "1", "01", None, " "])
    assert levels == ["01", "1", "north"]
    assert indices.tolist() == [2, 2, 2, 1, 1, 1, 1, 0, -1, -1]


def test_exact_spelling_wins_among_stored_levels():
    assert match_levels(["A", "a", 2.0, "b"], ["A", "a", "2"]).tolist() == [0, 1, 2, -1]


@pytest.mark.parametrize("make_column", [list, pl.Series, pd.Series, pd.Categorical, pd.array])
def test_text_none_is_a_class_and_none_is_missing(make_column):
    values = ["None", "NA", None] * 2
    assert validate_outcome(make_column(values)).tolist() == values
    assert validate_labels(make_column(values), 6).tolist() == values


@pytest.mark.parametrize(
    ("training", "query"),
    [(["1", "2"], [1, 2]), (["1.0", "2.0"], ["1", "2"]), (["a", "b"], ["A", " B"]), ([1, 2], ["1", "2.0"])],
)
def test_respelled_levels_give_the_same_features(training, query):
    X, Y = make_factor_views()
    indices = (Y[:, 0] > 0).astype(int)
    columns = [pd.Series(np.array(levels)[indices], name="site") for levels in (training, query)]
    model = LinearCCA(1).fit(X, Y, covariates=columns[0].astype("category"))
    np.testing.assert_allclose(*(model.transform(X, covariates=column) for column in columns))
    frames = [pd.DataFrame({"x": X[:, 0], "site": column}) for column in columns]
    model = LinearCCA(1, preprocess=[Categories("site"), None]).fit(frames[0], Y)
    np.testing.assert_allclose(*map(model.transform, frames))


def test_unseen_levels_are_named():
    X, Y = make_factor_views()
    frame = pd.DataFrame({"x": X[:, 0], "sex": ["f", "m"] * 100})
    model = LinearCCA(1, preprocess=[Categories(), None]).fit(
        frame, Y, covariates={"site": list("aabb") * 50}
    )
    with pytest.warns(UserWarning, match="covariate 'site' has levels .*: 'c'"):
        model.transform(frame[:2], covariates={"site": ["a", "c"]})
    with pytest.warns(UserWarning, match="Column 'sex' has levels .*: 'female'"):
        model.transform(frame[:2].assign(sex=["female", "m"]), covariates={"site": ["a", "b"]})
    with pytest.raises(ValueError, match="'x' held numbers in training"):
        model.transform(frame[:2].assign(x=["low", "high"]), covariates={"site": ["a", "b"]})


def test_categories_give_the_same_results_for_tensors():
    frame = pd.DataFrame({"a": list("pq") * 15, "x": np.arange(30.0), "b": [*"rst" * 9, None, "u", "r"]})
    dataset = MultiViewDataset.from_inputs(frame, frame)
    step = Categories().fit(dataset, 0)
    rows = dataset.sources[0].read_dense()
    encoded = step.apply(rows)
    np.testing.assert_array_equal(encoded[28], [28, 1, 0, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(step.apply(torch.tensor(rows)), encoded)
    np.testing.assert_array_equal(step.invert(torch.tensor(encoded[:27])), step.invert(encoded[:27]))


def test_view_without_a_usable_level_is_rejected():
    frame = pd.DataFrame({"site": list("abc") * 4})
    with pytest.raises(ValueError, match="no level has 5 rows"):
        Categories().fit(MultiViewDataset.from_inputs(frame, frame), 0)


def make_rare_level(row_count):
    site = np.array(["north", "south"] * 100, object)
    site[:row_count] = "hospice"
    return site


@pytest.mark.filterwarnings("ignore:.*(cannot be adjusted|has levels|count as unknown)")
@pytest.mark.parametrize("row_count", [1, 4, 5])
@pytest.mark.parametrize("role", ["column", "covariates", "outcome"])
def test_text_of_rare_level_is_not_stored(role, row_count, tmp_path):
    X, Y = make_factor_views()
    site = make_rare_level(row_count)
    if role == "column":
        model = LinearCCA(1, preprocess=[Categories(), None]).fit(pd.DataFrame(X).assign(site=site), Y)
    else:
        model = LinearCCA(1).fit(X, Y, **{role: site})
    model.save(tmp_path / "m.coview")
    assert (b"hospice" in (tmp_path / "m.coview").read_bytes()) == (row_count == 5)


@pytest.mark.parametrize("covariate", [make_rare_level(3), make_rare_level(3) == "hospice"])
def test_stored_adjustment_is_independent_of_rare_rows(covariate):
    X, Y = make_factor_views()
    changed = X.copy()
    changed[:3] += 100
    first, second = (
        Adjust().fit(MultiViewDataset.from_inputs(view, Y, covariates=covariate), 0).drop_rare_levels()
        for view in (X, changed)
    )
    np.testing.assert_allclose(first.coefficients, second.coefficients, atol=1e-9)
    np.testing.assert_allclose(first.center, second.center, atol=1e-9)


@pytest.mark.parametrize(
    "covariates",
    [
        make_rare_level(1),
        np.r_[9999, np.arange(199) % 60],
        np.r_[np.nan, np.arange(199)],
        np.c_[np.arange(200), np.r_[1, 1:200]],
    ],
    ids=["level", "extreme number", "missing", "difference of two columns"],
)
def test_unadjustable_row_is_excluded_from_training(covariates):
    X, Y = make_factor_views()
    dataset = MultiViewDataset.from_inputs(X, Y, covariates=covariates)
    assert np.flatnonzero(find_unadjustable_rows(dataset)).tolist() == [0]
    with pytest.warns(UserWarning, match="1 of the 200 rows cannot be adjusted"):
        model = LinearCCA(1, reg=0.1).fit(X, Y, covariates=covariates)
    expected = LinearCCA(1, reg=0.1).fit(X[1:], Y[1:], covariates=covariates[1:])
    np.testing.assert_allclose(model.correlations_, expected.correlations_)


def test_rare_outcome_class_is_named():
    X, Y = make_factor_views()
    with pytest.warns(UserWarning, match="count as unknown.*'hospice'"):
        assert LinearCCA(1).fit(X, Y, outcome=make_rare_level(2)).outcome_classes_ == ["north", "south"]
    with pytest.raises(ValueError, match="would reveal those rows"):
        LinearCCA(1).fit(X, Y, outcome=np.r_[0.5, np.zeros(199)])


@pytest.mark.filterwarnings("ignore:.*cannot be adjusted")
@pytest.mark.parametrize(("batch_size", "missing_fraction"), [(2, 0), (3, 0), (5, 0), (60, 0.2)])
def test_small_or_unknown_batches_leave_no_spurious_association(batch_size, missing_fraction):
    rng = np.random.default_rng(0)
    batch = rng.permutation(600) // batch_size
    X, Y = rng.normal(size=(2, 600, 4)) + 5 * rng.normal(size=(600, 1))[batch]
    covariates = np.where(rng.random(600) < missing_fraction, "", batch.astype(str))
    assert abs(held_out(LinearCCA(1, random_state=0), X, Y, covariates=covariates).total) < 0.2


def test_score_excludes_rows_with_missing_covariates():
    X, Y = make_factor_views()
    age = np.arange(200.0)
    model = LinearCCA(1).fit(X, Y, covariates=age)
    expected = model.score(X[50:], Y[50:], covariates=age[50:])
    assert model.score(X, Y, covariates=np.where(age < 50, np.nan, age)) == pytest.approx(expected)


def test_missing_view_values_do_not_shrink_the_adjustment():
    rng = np.random.default_rng(0)
    age = rng.normal(size=200)
    X = np.outer(age, [2.0, -3.0]) + 1000
    X[rng.random(X.shape) < 0.2] = np.nan
    step = Adjust().fit(MultiViewDataset.from_inputs(X, X, covariates=age), 0)
    np.testing.assert_allclose(step.coefficients, [[2, -3]], atol=1e-3)


def test_stored_sentinel_counts_as_missing(tmp_path):
    X, Y = make_factor_views()
    dataset = MultiViewDataset.from_inputs(X, Y, covariates={"age": np.arange(200)})
    dataset.covariate_sentinels = {"age": [-999.0]}
    LinearCCA(1).fit(dataset).save(tmp_path / "m.coview")
    model = coview.load(tmp_path / "m.coview")
    np.testing.assert_array_equal(
        *(model.transform(X[:1], covariates={"age": [age]}) for age in (-999, None))
    )


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_linear_in_text_columns():
    frame = pd.DataFrame(np.resize(["p", "q", "r"], (1000, 30)).T)
    dataset = MultiViewDataset.from_inputs(frame, frame)
    step = Categories().fit(dataset, 0)
    rows = dataset.sources[0].read_dense()
    assert measure_peak_bytes(lambda: step.invert(step.apply(rows))) < 30 * rows.nbytes


def test_memory_is_linear_in_unseen_levels():
    X, Y = make_factor_views(10_000)
    site = (np.arange(10_000) // 10).astype(str)
    model = LinearCCA(1).fit(X[:100], Y[:100], covariates=site[:100])
    with pytest.warns(UserWarning, match="and 986 more"):
        assert measure_peak_bytes(lambda: model.transform(X, covariates=site)) < 12 * X.nbytes
