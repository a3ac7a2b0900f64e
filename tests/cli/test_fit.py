"""`coview fit`, from files to a saved model."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import coview
from coview.estimators import METHODS
from coview.io import reading
from coview.runtime.limits import TrainingInterrupted


def compute_reference_correlations(x, y):
    bases = [np.linalg.qr(view - view.mean(axis=0))[0] for view in (np.asarray(x), np.asarray(y))]
    return np.linalg.svd(bases[0].T @ bases[1], compute_uv=False)


def test_shuffled_files_give_reference_correlations(fitted):
    expected = compute_reference_correlations(fitted.a[:90], fitted.b[:90])[:2]
    assert_allclose(coview.load("m.coview").correlations_, expected, atol=1e-8)


def test_defaults_select_two_components(run, study):
    result = run("fit a.csv b.csv")
    assert result.out.splitlines()[0] == "cca, 2 components"
    assert result.out.splitlines()[1].split() == ["component", "training", "held", "out", "chance"]
    assert "Paired 90 rows by 'id'" in result.err
    assert "Tried cca" in result.err
    assert coview.load("model.coview").n_components_ == 2


def test_independent_files_are_reported_as_unrelated(run):
    messages = []
    for x, y in np.random.default_rng(1).normal(size=(5, 2, 60, 25)):
        np.savez("noise", x=x, y=y)
        messages.append("the views look unrelated" in run("fit noise.npz::x noise.npz::y").err)
    # The test is at the 5% level, so it is wrong now and then.
    assert sum(messages) >= 4


def test_missing_values_are_mean_imputed(run, study):
    incomplete = study.a[:90].mask(np.eye(90, 5, dtype=bool))
    incomplete.assign(unused=np.nan).to_csv("a.csv")
    result = run("fit a.csv b.csv --method cca -k 2 --set reg=0")
    assert "a.csv: 5 missing values" in result.err
    assert "excluded as empty: 'unused'" in result.err
    expected = compute_reference_correlations(incomplete.fillna(incomplete.mean()), study.b[:90])[:2]
    assert_allclose(coview.load("model.coview").correlations_, expected, atol=1e-8)


def test_groups_prevent_subject_leakage(run):
    rng = np.random.default_rng(0)
    for name in "ab":
        values = rng.normal(size=(16, 30)).repeat(5, axis=0) + rng.normal(0, 0.05, (80, 30))
        pd.DataFrame(values).add_prefix(name).assign(donor=np.arange(80) // 5).to_csv(
            f"{name}.csv", index=False
        )
    totals = []
    for option in ("--allow all --drop", "--group"):
        run(f"fit a.csv b.csv --method cca -k 1 {option} donor")
        totals.append(coview.load("model.coview").notes_["heldout"]["total"])
    assert totals[0] > 0.9
    assert totals[1] < 0.6
    assert "donor" not in coview.load("model.coview").view_names_[0]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_fits_and_transforms(run, study, method):
    tiny = "" if not METHODS[method].deep else "--set max_epochs=2 --set hidden_layer_sizes=8,8"
    run(f"fit a.csv b.csv --method {method} -k 2 {tiny}")
    assert METHODS[method].title in run("info model.coview").out
    assert len(run("transform model.coview a_new.csv").out.splitlines()) == 61


def test_commands_accept_three_views(run, study):
    run("fit a.csv b.csv c.csv --method cca -k 2")
    assert coview.load("model.coview").view_shapes_ == [(5,), (4,), (3,)]
    assert "view 2" in run("transform model.coview c_new.csv").err
    assert "--target to 0 or 1" in run("predict model.coview c_new.csv", 1).err
    assert run("predict model.coview c_new.csv --target 1").out.startswith("id,b0,")
    assert "total" in run("score model.coview c_new.csv a_new.csv b_new.csv").out


def test_streamed_files_give_same_model(run, fitted, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_VALUES", 0)
    monkeypatch.setattr("coview.runtime.limits.BLOCK_VALUES", 1)
    for name in ("a", "b"):
        pd.read_csv(f"{name}.csv", dtype={"id": str}).to_parquet(f"{name}.parquet", row_group_size=20)
    run("fit a.parquet b.parquet --method cca -k 2 --set reg=0")
    run("transform model.coview a.parquet -o lazy.parquet")
    features = pd.read_parquet("lazy.parquet").set_index("id")
    assert_allclose(features, coview.load("m.coview").transform(fitted.a.loc[features.index]), atol=1e-8)


def test_interrupt_saves_model_under_new_name(run, fitted, monkeypatch):
    finished = Path("m.coview").read_bytes()

    def raise_interrupt(*views, **options):
        raise TrainingInterrupted(coview.LinearCCA(1).fit(*views))

    monkeypatch.setattr("coview.evaluation.selection.select_model", raise_interrupt)
    assert "is in m.interrupted.coview" in run("fit a.csv b.csv -o m.coview", 130).err
    assert coview.load("m.interrupted.coview").n_components_ == 1
    assert Path("m.coview").read_bytes() == finished


def test_distributed_fit_matches_single_process(fitted):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m coview"
    line = f"{launch} fit a.csv b.csv --method cca -k 2 --set reg=0"
    result = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("held out"), result.stderr.count("Paired 90 rows")) == (1, 1)
    distributed, single_process = coview.load("model.coview"), coview.load("m.coview")
    assert distributed.n_samples_ == 90
    assert_allclose(distributed.transform(fitted.a), single_process.transform(fitted.a), atol=1e-8)
