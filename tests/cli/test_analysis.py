"""The commands of an analysis: outcomes, joint embeddings, weights, one table, and figures."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from statsmodels.multivariate.cancorr import CanCorr

import coview


def read_result(path):
    return pd.read_csv(path, dtype={"id": str}).set_index("id").rename(index=lambda name: name.lstrip("'"))


def test_joint_embedding_outer_joins_files(run, fitted):
    fitted.a[90:130].to_csv("a_new.csv")
    fitted.b[110:][::-1].to_csv("b_new.csv")
    run("transform m.coview b_new.csv a_new.csv --clusters 2 -o z.csv")
    actual, a, b = read_result("z.csv").loc[fitted.a.index[90:]], fitted.a[90:].copy(), fitted.b[90:].copy()
    a[40:], b[:20] = np.nan, np.nan
    np.testing.assert_allclose(actual.iloc[:, :2], coview.load("m.coview").transform_joint(a, b), atol=1e-5)
    assert set(actual["cluster"]) == {1, 2}
    run("transform m.coview a_new.csv b_new.csv --clusters 2 -o z.h5ad")
    cells = anndata.read_h5ad("z.h5ad")
    np.testing.assert_allclose(cells.obsm["X_coview"], actual.iloc[:40, :2], atol=1e-5)
    assert set(cells.obs["coview_cluster"]) == {1, 2}
    assert "as does another" in run("transform m.coview a.csv a_new.csv", 1).err


@pytest.mark.parametrize("outcome", ["labels.csv", "kind", "kind --covariates sheet.csv"])
def test_outcome_comes_from_file_or_column(run, study, outcome):
    if outcome == "kind":
        study.b[:90].join(study.classes).to_csv("b.csv")
    study.classes.to_frame().assign(age=np.arange(150) % 7).to_csv("sheet.csv")
    assert "held-out error" in run(f"fit a.csv b.csv c.csv --method cca --outcome {outcome}").out
    model = coview.load("model.coview")
    assert model.view_names_[1] == list(study.b) and model.view_model(0).covariate_terms == ["age"] * (
        "sheet" in outcome
    )
    run(
        "predict model.coview c_new.csv a_new.csv --outcome -o p.csv"
        + " --covariates sheet.csv" * ("sheet" in outcome)
    )
    actual = read_result("p.csv")
    assert np.mean(actual.iloc[:, 0] == study.classes[actual.index]) > 0.85
    np.testing.assert_allclose(actual["probability_high"] + actual["probability_low"], 1)


def test_weights_match_model_by_column_name(run, fitted):
    assert "Variance of a.csv" in run("weights m.coview a.csv b.csv -o w.csv").err
    table = pd.read_csv("w.csv").query("file == 'b.csv'")
    actual = table.pivot(index="column", columns="component", values="weight")
    np.testing.assert_allclose(actual.loc[list(fitted.b)], coview.load("m.coview").weights_[1])
    assert table["stable"].any()


def test_column_specs_give_classical_tests(run, study):
    study.a.join(study.b).assign(other=np.arange(150) % 11).to_csv("study.csv")
    out = run("fit study.csv --columns a0:a1 --columns b0,b2 --set reg=0").out
    tests = CanCorr(study.b[["b0", "b2"]], study.a.iloc[:, :2]).corr_test().stats
    assert all(f"{f:.3f}" in out for f in tests["F Value"]) and "Wilks" in out
    assert "held out" in run("score model.coview study.csv").out
    assert "joint embedding of 150" in run("transform model.coview study.csv").err
    assert "Ridges of" in run("fit study.csv --columns a0:a3 --columns b0,b2 --method cca").err
    for columns, message in [
        ("a0:a3 --columns a2", "two views"),
        ("a3:a0 --columns b0", "later one"),
        ("x --columns b0", "no column 'x'"),
        ("a0", "at least two"),
    ]:
        assert message in run(f"fit study.csv --columns {columns}", 1).err


def test_time_series_skips_classical_tests(run):
    pd.DataFrame(np.random.default_rng(0).normal(size=(200, 4)).cumsum(axis=0), columns=list("abcd")).to_csv(
        "t.csv", index=False
    )
    result = run("fit t.csv --columns a,b --columns c,d --set reg=0")
    assert "Wilks" not in result.out and "tests are left out" in result.err


@pytest.mark.parametrize(("kind", "start"), [("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_figures_are_saved(run, fitted, kind, start):
    run(f"report m.coview a.csv b.csv --labels labels.csv --figures out --format {kind}")
    for name in (
        "components",
        "correlation-circle",
        "heatmap",
        "loadings-view1-component2",
        "views-component1",
    ):
        assert Path(f"out/{name}.{kind}").read_bytes().startswith(start)
    assert kind != "svg" or ">b.csv<" in Path("out/views-component1.svg").read_text()


def test_report_omits_zero_weight_columns(run, study):
    run("fit a.csv b.csv -k 1 --set n_nonzero=2")
    run("report model.coview a.csv b.csv")
    used = study.a.columns[coview.load("model.coview").weights_[0][:, 0] != 0]
    assert [name for name in study.a if f">{name}<" in Path("report.html").read_text()] == list(used)
