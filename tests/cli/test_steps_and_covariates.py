import io
import json

import numpy as np
import pandas as pd
import pytest
from preprocessing.test_steps import make_batch_effect_views, make_counts, make_lagged_views
from references import make_factor_views

import coview
from coview.preprocessing import CLR, Counts, Lags, Reduce


def write_views(X, Y, **columns):
    ids = pd.Index([f"P{row}" for row in range(len(X))], name="id")
    pd.DataFrame(X, ids).add_prefix("a").assign(**columns).to_csv("a.csv")
    pd.DataFrame(Y, ids).add_prefix("b").to_csv("b.csv")
    return ids


def read_stdout_table(run, line):
    return pd.read_csv(io.StringIO(run(line).out), index_col=0)


def test_counts_get_automatic_or_explicit_steps(run):
    write_views(*make_counts(level=1))
    assert "Steps for a.csv (counts)" in run("fit a.csv b.csv --method cca").err
    assert read_stdout_table(run, "predict model.coview a.csv").to_numpy().min() >= 0
    run("fit a.csv b.csv --method cca --preprocess [[counts,Reduce(9)],CLR(pseudocount=0.5)]")
    assert coview.load("model.coview").preprocess == [[Counts(), Reduce(9)], [CLR(0.5)]]
    run("fit a.csv b.csv --method cca --preprocess none")
    assert coview.load("model.coview").preprocess_ == [[], []]
    assert "The steps are" in run("fit a.csv b.csv --preprocess open('a.csv')", status=1).err


def test_sequences_are_read_again_from_later_files(run):
    (X, Y), trial = make_lagged_views(600), np.arange(600) // 30
    write_views(X, Y, trial=trial)
    run("fit a.csv b.csv --method cca -k 1 --set reg=0.1 --sequence trial --preprocess [Lags(5,0),none]")
    expected = coview.LinearCCA(1, reg=0.1, preprocess=[Lags(5, 0), None]).fit_transform(
        X, Y, sequences=trial
    )
    np.testing.assert_allclose(read_stdout_table(run, "transform model.coview a.csv"), expected, atol=1e-6)
    assert json.loads(run("score model.coview a.csv b.csv --json").out)["held_out"][0] > 0.8
    run("report model.coview a.csv b.csv")


@pytest.mark.parametrize("covariates", ["sheet.csv", "age,batch"])
def test_covariates_come_from_file_or_columns(run, covariates):
    X, Y, table = make_batch_effect_views(0, "abc")
    numbered = table.assign(batch=table["batch"].map({"a": 1, "b": 2, "c": 3}))
    ids = write_views(X, Y, **({} if covariates == "sheet.csv" else numbered.to_dict("list")))
    numbered.set_index(ids)[::-1].to_csv("sheet.csv")
    option = "--covariates sheet.csv" * (covariates == "sheet.csv")
    run(f"fit a.csv b.csv --method cca -k 2 --set reg=0 --covariates {covariates}")
    model = coview.LinearCCA(2, reg=0).fit(X, Y, covariates=table)
    actual = read_stdout_table(run, f"predict model.coview a.csv {option}")
    np.testing.assert_allclose(actual, model.predict(X, covariates=table), atol=1e-6)
    run(f"score model.coview a.csv b.csv {option}")
    run(f"compare a.csv b.csv --methods raw,cca --covariates {covariates}")
    assert "fitted with covariates" in run("transform model.coview b.csv", status=1).err


def test_categorical_column_is_used_and_predicted(run):
    _, Y = make_factor_views(300, noise=0.3)
    stage = np.where(Y[:, 0] > 0, "late", "early")
    write_views(
        np.random.default_rng(5).normal(size=(300, 1)), Y, stage=stage, remark=[f"x{i} y" for i in range(300)]
    )
    messages = run("fit a.csv b.csv --method cca -k 1").err
    assert "Categories" in messages and "dates or IDs: 'remark'." in messages
    assert np.mean(read_stdout_table(run, "predict model.coview b.csv")["stage"] == stage) > 0.9
    assert json.loads(run("score model.coview a.csv b.csv --json").out)["total"] > 0.7
