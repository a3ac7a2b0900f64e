"""Leakage, train overlap and distribution shift checks in the commands."""

import json

import numpy as np
import pandas as pd
import pytest

import coview
from benchmarks import false_links as simulators


def write_views(views, names="ab", **leading):
    for name, view in zip(names, views, strict=False):
        frame = pd.DataFrame(view).add_prefix(name[0])
        pd.concat([pd.DataFrame(leading), frame], axis=1).to_csv(f"{name}.csv", index=False)


def make_correlated_views(seed, n=160, widths=(6, 5)):
    rng = np.random.default_rng(seed)
    return simulators.add_shared_factor(rng, simulators.make_noise(rng, n, widths), 2)


def run_score(run, options=""):
    return json.loads(run(f"score model.coview a.csv b.csv --json {options}").out)


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y"])
def test_dates_define_time_order(run, spelling):
    X, Y = simulators.make_shuffled_dated_series(np.random.default_rng(0))
    write_views([X.to_numpy(), Y.to_numpy()], date=X.index.strftime(spelling))
    messages = run("fit a.csv b.csv --method cca").err
    assert "rows by 'date' depend" in messages
    assert "cannot be separated from" in messages and "look unrelated" not in messages
    assert run_score(run)["conclusion"]["status"] == "ambiguous"
    assert "--allow series" in run("score model.coview a.csv b.csv").err
    messages = run("fit a.csv b.csv --method cca --allow series").err
    assert "cannot be separated from" not in messages and "look unrelated" not in messages


@pytest.mark.parametrize("form", ["S{}_visit{}", "{}-{}", "m{}r{}", "t{1}.P{0}"])
def test_subjects_are_inferred_from_ids(run, form):
    views = simulators.make_repeated_subjects(np.random.default_rng(1), 4, 1, with_ids=True)
    ids = [form.format(*name[1:].split("_visit")) for name in views[0].index]
    write_views([view.to_numpy() for view in views], id=ids)
    assert "shows 40 subjects" in run("fit a.csv b.csv --method cca").err


def test_duplicate_id_error_suggests_group(run):
    write_views(make_correlated_views(0), id=[f"S{row // 2}" for row in range(160)])
    assert "--group" in run("fit a.csv b.csv", status=1).err
    run("fit a.csv b.csv --method cca --group id")


def test_shared_column_is_dropped_and_duplicate_view_is_refused(run):
    (X, Y), age = make_correlated_views(0), np.random.default_rng(5).uniform(20, 80, 160)
    write_views([X], "a", age=age.round(1))
    write_views([Y], "b", months=(12 * age).round())
    assert "'age' of a.csv is 'months' of b.csv" in run("fit a.csv b.csv --method cca").err
    assert [len(names) for names in coview.load("model.coview").view_names_] == [6, 5]
    assert "data with itself" in run("fit a.csv a.csv", status=1).err


def test_confounds_are_listed_in_one_setting(run):
    rng = np.random.default_rng(0)
    write_views(make_correlated_views(0), age=rng.random(160), dose=rng.random(160))
    run("fit a.csv b.csv --method cca --set confounds=age,dose")
    assert coview.load("model.coview").confounds == ("age", "dose")
    assert "given twice" in run("fit a.csv b.csv --set confounds=age --set confounds=dose", status=1).err


def test_misaligned_view_is_reported(run):
    X, Y, Z = make_correlated_views(0, widths=(6, 5, 4))
    write_views([X, Y, Z[::-1]], "abc")
    result = run("fit a.csv b.csv c.csv --method cca -k 1")
    correlations = {line[:15]: float(line.split()[3]) for line in result.out.splitlines() if " and " in line}
    assert correlations["a.csv and b.csv"] > 0.9 > 0.3 > abs(correlations["a.csv and c.csv"])
    assert "c.csv is unrelated" in result.err and "a.csv is unrelated" not in result.err
    run("report model.coview a.csv b.csv c.csv")
    with open("report.html", encoding="utf-8") as page:  # noqa: PTH123
        assert "c.csv is unrelated" in page.read()


def test_score_excludes_training_rows(run):
    write_views(old := make_correlated_views(0))
    run("fit a.csv b.csv --method cca -k 1")
    new = simulators.make_noise(np.random.default_rng(1), 300)
    write_views([np.r_[new_view, old_view[:100]] for new_view, old_view in zip(new, old, strict=True)])
    record = run_score(run)
    assert record["seen_in_training"] and record["total"] > 0.4
    assert record["held_out"][0] == pytest.approx(coview.load("model.coview").score(*new))


@pytest.mark.parametrize("rows", [slice(None), slice(40)])
def test_score_detects_rounded_training_rows(run, rows):
    write_views(views := simulators.make_noise(np.random.default_rng(0), 60, (300, 200)))
    run("fit a.csv b.csv -k 1")
    write_views([view[rows].round(1) for view in views])
    record = run_score(run)
    assert record["seen_in_training"] and record["total"] > 0.8 > 0.5 > record["held_out"][0]
    write_views(simulators.make_noise(np.random.default_rng(1), 60, (300, 200)))
    assert run_score(run)["seen_in_training"] is False


@pytest.mark.parametrize("form", ["S{:03}", "S{:03}_visit{}"])
def test_score_detects_training_subjects(run, form):
    write_views(make_correlated_views(0), id=[form.format(row, 1) for row in range(160)])
    run("fit a.csv b.csv --method cca -k 1")
    for first, is_seen in ((0, True), (200, False)):
        write_views(make_correlated_views(1), id=[form.format(first + row, 2) for row in range(160)])
        assert run_score(run)["seen_in_training"] is is_seen
        assert run_score(run, "--new-pairs")["seen_in_training"] is False


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (np.expm1, "fitted on their logarithms"),
        (lambda X: 1000 * X, "other units"),
        (lambda X: X / 100, "other units"),
        (lambda X: X * [1, 1, 1000, 1, 1, 1], "Column 'a2'"),
    ],
)
def test_distribution_shift_is_refused(run, change, cause):
    X, Y = (view / 2 + 5 for view in make_correlated_views(0))
    write_views([X, Y])
    run("fit a.csv b.csv --method cca")
    write_views([change(X)])
    for line in ("transform model.coview a.csv", "score model.coview a.csv b.csv"):
        assert cause in run(line, status=1).err
        run(f"{line} --allow scale")
    write_views([1.2 * X + 1])
    run("predict model.coview a.csv")
