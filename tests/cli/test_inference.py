"""transform, predict, score, match, report, export and info."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from references import make_factor_views
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

import coview


def parse_table(text):
    return pd.read_csv(io.StringIO(text.replace("'=", "=")), dtype={"id": str, "match_id": str}, index_col=0)


@pytest.mark.parametrize(("name", "view"), [("a", 0), ("b", 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_transform_recognises_the_view_in_any_spelling(run, fitted, name, view, transposed):
    frame = getattr(fitted, name)[90:]
    respelled = frame.iloc[:, ::-1].rename(columns=lambda column: f" {column.upper()}").assign(extra=1.5)
    (respelled.T if transposed else respelled).to_csv("new.csv", sep=";", decimal=",")
    result = run("transform m.coview new.csv")
    assert result.out.splitlines()[-1].startswith("'=1+1,")
    assert "does not use 'extra'" in result.err
    assert list(parse_table(result.out).index) == list(frame.index)
    assert_allclose(parse_table(result.out), coview.load("m.coview").transform(frame, view=view))


def test_transform_imputes_for_model_saved_from_python(run, study):
    model = coview.LinearCCA().fit(study.a[:90], study.b[:90])
    model.save("m.coview")
    incomplete = study.a[90:91].assign(a1=np.nan)
    incomplete.to_csv("one.csv")
    result = run("transform m.coview one.csv")
    assert "1 missing value" in result.err
    assert_allclose(parse_table(result.out), model.transform(incomplete.fillna(study.a[:90].mean())))


def test_arrays_of_equal_width_need_the_view(run, study):
    np.save("x", x := study.a.to_numpy()[:, :4])
    np.save("y", y := study.b.to_numpy())
    run("fit x.npy y.npy --method cca -k 2")
    assert "say which with --view" in run("transform model.coview y.npy", 1).err
    run("transform model.coview y.npy --view 1 -o z.npy")
    model = coview.load("model.coview")
    assert_allclose(np.load("z.npy"), model.transform(y, view=1))
    assert json.loads(run("score model.coview x.npy y.npy --json").out)["total"] == pytest.approx(
        model.score(x, y)
    )
    assert "recall at 1" in run("match model.coview x.npy y.npy --by-position").err


def test_predict_gives_the_other_view_in_its_units(run, fitted):
    estimate = parse_table(run("predict m.coview a_new.csv").out)
    truth = fitted.b.loc[estimate.index]
    assert list(estimate.columns) == list(truth.columns)
    assert ((estimate - truth) ** 2).mean().sum() < 0.3 * truth.var().sum()


def test_predict_adds_intervals(run, fitted):
    actual = parse_table(run("predict m.coview a_new.csv --interval 0.8").out).loc[fitted.a.index[90:]]
    bounds = coview.load("m.coview").predict_interval(fitted.a[90:], 0.8)
    for name, expected in zip(("_lower", "_upper"), bounds, strict=True):
        assert_allclose(actual[fitted.b.columns + name], expected)
    assert "between 0 and 1" in run("predict m.coview a_new.csv --interval 80", 1).err


def test_score_on_new_pairs_in_either_order(run, fitted):
    model = coview.load("m.coview")
    left, right = model.transform(fitted.a[90:]), model.transform(fitted.b[90:], view=1)
    expected = np.corrcoef(left.T, right.T).diagonal(2)
    for files in ("a_new.csv b_new.csv", "b_new.csv a_new.csv"):
        record = json.loads(run(f"score m.coview {files} --json").out)
        assert_allclose(record["correlations"], expected)
        assert (record["n_pairs"], record["seen_in_training"]) == (60, False)
        assert record["total"] == pytest.approx(expected.sum())
        assert_allclose(record["chance"], 1.645 / np.sqrt(59), atol=0.05)


@pytest.mark.parametrize("from_python", [False, True])
def test_training_files_are_not_reported_as_held_out(run, from_python):
    x, y = np.random.default_rng(1).normal(size=(2, 60, 22))
    np.savez("all", x=x, y=y, x_part=x[:30:-1].astype(np.float32), y_part=y[:30:-1])
    if from_python:
        coview.LinearCCA(1, reg=0).fit(x, y).save("model.coview")
    else:
        run("fit all.npz::x all.npz::y --method cca -k 1 --set reg=0")
    for part in ("",) if from_python else ("", "_part"):
        files = f"model.coview all.npz::x{part} all.npz::y{part}"
        record = json.loads(run(f"score {files} --json").out)
        assert record["seen_in_training"]
        # The part has too few rows to refit textbook CCA on, and the stored figure is not about it.
        assert record["total"] > 0.9 and (record["held_out"] is None if part else record["held_out"][0] < 0.4)
    assert float(run("report model.coview all.npz::x all.npz::y").out.splitlines()[1].split()[1]) < 0.4


def test_overlap_is_unknown_without_fingerprint(run):
    x, y = np.random.default_rng(1).normal(size=(2, 90, 22))
    coview.LinearCCA(1, reg=0).fit(x[:60], y[:60]).save("model.coview")
    np.savez("all", x_part=x[:30], y_part=y[:30], x_new=x[60:], y_new=y[60:])
    part = "score model.coview all.npz::x_part all.npz::y_part"
    record = json.loads(run(f"{part} --json").out)
    assert record["total"] > 0.9 and record["held_out"] is record["seen_in_training"] is None
    assert "held out" not in run(part).out
    record = json.loads(run("score model.coview all.npz::x_new all.npz::y_new --new-pairs --json").out)
    assert record["held_out"] == record["correlations"] and record["seen_in_training"] is False


def test_new_pairs_may_resemble_the_training_set(run):
    x = np.random.default_rng(0).normal(size=(120, 2))
    y = x + np.random.default_rng(1).normal(0, 0.01, x.shape)
    coview.LinearCCA(1).fit(x[:60], y[:60]).save("model.coview")
    np.savez("new", x=x[60:], y=y[60:])
    assert "held out" in run("score model.coview new.npz::x new.npz::y --new-pairs").out


@pytest.mark.parametrize(
    ("widths", "hashed", "seen"),
    [((1, 20), [False, True], True), ((4, 4), [False, False, True], True), ((1, 1), [False] * 3, None)],
)
def test_low_entropy_rows_are_not_hashed(run, widths, hashed, seen):
    x, y = (np.random.default_rng(width + view).normal(size=(60, width)) for view, width in enumerate(widths))
    np.savez("all", x=x, y=y, x_part=x[:20], y_part=y[:20])
    run("fit all.npz::x all.npz::y --method cca -k 1")
    assert [bool(entry) for entry in coview.load("model.coview").notes_["fingerprint"]] == hashed
    record = json.loads(run("score model.coview all.npz::x_part all.npz::y_part --json").out)
    assert record["seen_in_training"] is seen


def test_match_lists_the_nearest_rows_and_their_recall(run, fitted):
    result = run("match m.coview a_new.csv b_new.csv -k 5 -o matches.csv")
    matches = parse_table(Path("matches.csv").read_text())
    odds, ids = coview.load("m.coview").similarity(fitted.a[90:], fitted.b[90:]), fitted.a.index[90:]
    best = matches[matches["rank"] == 1].loc[ids]
    assert list(best["match_id"]) == list(ids[odds.argmax(axis=1)])
    assert_allclose(best["similarity"], odds.max(axis=1))
    assert_allclose(best["probability"], softmax(odds, axis=1).max(axis=1), atol=1e-3)
    paired = parse_table(run("match m.coview a_new.csv b_new.csv --one-to-one").out)
    assert list(paired.loc[ids, "match_id"]) == list(ids[linear_sum_assignment(odds, maximize=True)[1]])
    assert f"recall at 5: {(matches.index == matches.match_id).sum() / 60:.1%} (chance 8.3%)" in result.out
    assert "fitted on" not in result.err
    assert "fitted on" in run("match m.coview a.csv b.csv").err


def test_report_on_new_pairs_scores_the_model_itself(run, fitted):
    result = run("report m.coview a_new.csv b_new.csv --labels labels.csv")
    shown = [float(line.split()[1]) for line in result.out.splitlines()[1:]]
    assert_allclose(shown, coview.load("m.coview").correlations(fitted.a[90:], fitted.b[90:]), atol=6e-4)
    assert "a_new.csv" in Path("report.html").read_text(encoding="utf-8")


def test_export_matches_transform(run, fitted):
    pytest.importorskip("onnx")
    runtime = pytest.importorskip("onnxruntime")
    run("export m.coview --view 1")
    session = runtime.InferenceSession("m.onnx")
    (entry,) = session.get_inputs()
    rows = fitted.b.to_numpy(np.float32 if entry.type == "tensor(float)" else np.float64)
    expected = coview.load("m.coview").transform(fitted.b, view=1)
    assert_allclose(session.run(None, {entry.name: rows})[0], expected, atol=1e-4)


def test_info_prints_model_header(run, fitted):
    text = run("info m.coview").out
    assert "LinearCCA with 2 components, fitted on 90 pairs" in text
    assert "view 1 (b.csv): 4 values: 'b0', 'b1', 'b2', 'b3'" in text
    assert "held out" in text
    assert json.loads(run("info m.coview --json").out)["params"]["reg"] == 0


def test_new_numeric_id_column_pairs_rows(run, study):
    model = coview.LinearCCA().fit(study.a[:90], study.b[:90])
    model.save("m.coview")
    study.a[90:].assign(SEQN=np.arange(60) * 3).to_csv("x.csv", index=False)
    study.b[90:].assign(SEQN=np.arange(60) * 3)[::-1].to_csv("y.csv", index=False)
    record = json.loads(run("score m.coview x.csv y.csv --json").out)
    assert record["total"] == pytest.approx(model.score(study.a[90:], study.b[90:]))


def test_inference_imports_no_training_library(tmp_path):
    X, Y = make_factor_views(300)
    coview.AutoCCA(random_state=0).fit(X[:200], Y[:200] ** 2).save(tmp_path / "m.coview")
    np.save(tmp_path / "x.npy", X[200:])
    np.save(tmp_path / "y.npy", Y[200:] ** 2)
    program = """
import sys
from coview.cli import main
for line in ("transform x.npy", "predict x.npy", "match x.npy y.npy", "score x.npy y.npy --by-position"):
    command, *rest = line.split()
    assert main([command, "m.coview", *rest]) == 0
assert not sys.modules.keys() & {"sklearn", "torch", "scipy.linalg", "scipy.optimize"}
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, stdout=subprocess.DEVNULL)
