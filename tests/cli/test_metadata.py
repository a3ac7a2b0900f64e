"""Row metadata from files, rows without values, name collisions, and the privacy of stored notes."""

import json
from dataclasses import replace
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import coview
from coview.evaluation import selection


def write_annotated_files(study, obs, suffix):
    """Write views a and b, in different row orders, with `obs`; return the command's file arguments."""
    if suffix == "h5ad":
        anndata.AnnData(study.a, obs).write_h5ad("a.h5ad")
        anndata.AnnData(study.b[::-1]).write_h5ad("b.h5ad")
        return "a.h5ad b.h5ad", "a.h5ad"
    with h5py.File("ab.h5mu", "w") as file:
        anndata.io.write_elem(
            file, "mod", {"a": anndata.AnnData(study.a), "b": anndata.AnnData(study.b[::-1])}
        )
        anndata.io.write_elem(file, "obs", obs.sample(frac=1, random_state=0))
    return "ab.h5mu", "ab.h5mu::a"


@pytest.mark.parametrize("suffix", ["h5ad", "h5mu"])
def test_options_name_obs_columns(run, study, suffix):
    rows = np.arange(150)
    severity = np.array(["None", "Mild", "Severe"])[np.digitize(study.a["a0"], [49, 51])]
    obs = pd.DataFrame(
        {"ward": pd.Categorical(rows % 3), "age": study.c["c0"], "severity": pd.Categorical(severity)}
    ).assign(family=rows // 2, trial=rows // 10)
    files, first_view = write_annotated_files(study, obs, suffix)
    run(f"fit {files} --method cca -k 2 --set reg=0 --covariates ward,age")
    run(f"predict model.coview {first_view} -o p.npy")
    covariates = obs[["ward", "age"]]
    model = coview.LinearCCA(2, reg=0).fit(study.a, study.b, covariates=covariates)
    assert_allclose(np.load("p.npy"), model.predict(study.a, covariates=covariates), atol=1e-4)

    run(f"fit {files} --method cca -k 1 --outcome severity --group family --sequence trial")
    assert set(coview.load("model.coview").outcome_classes_) == {"None", "Mild", "Severe"}
    assert json.loads(run(f"score model.coview {files} --json").out)["seen_in_training"]
    assert "Variance of" in run(f"weights model.coview {files}").err
    assert "SVM error" in run(f"compare {files} --methods cca --labels severity").out


@pytest.mark.parametrize("outcome", ["severity", "severity.csv"])
def test_outcome_class_named_none_is_kept(run, study, outcome):
    severity = np.array(["None", "Mild", "Severe"])[np.digitize(study.a["a0"], [49, 51])]
    study.a.assign(severity=severity).to_csv("a.csv")
    pd.Series(severity, study.a.index, name="severity").to_csv("severity.csv")
    run(f"fit a.csv b.csv --method cca -k 1 --outcome {outcome}")
    assert set(coview.load("model.coview").outcome_classes_) == {"None", "Mild", "Severe"}


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize(
    ("levels", "respelled"), [(["north", "south"], ["NORTH", " South"]), (["1", "2"], ["1.0", "2.0"])]
)
def test_covariate_levels_match_and_unseen_ones_are_named(run, study, levels, respelled):
    study.a.assign(site=levels * 75).to_csv("a.csv")
    run("fit a.csv b.csv --method cca -k 1 --covariates site")
    expected = run("transform model.coview a.csv").out
    study.a.assign(site=respelled * 75).to_csv("a.csv")
    assert run("transform model.coview a.csv").out == expected
    study.a.assign(site=[levels[0], "west"] * 75).to_csv("a.csv")
    (note,) = [line for line in run("transform model.coview a.csv").err.splitlines() if "west" in line]
    assert "Warning" not in note


@pytest.mark.parametrize("has_ids", [True, False])
def test_row_without_values_gets_nan(run, study, has_ids):
    for name, view in {"a": study.a, "b": study.b}.items():
        view.to_csv(f"{name}.csv", index=has_ids)
        view.mask((np.arange(150) == 5)[:, None] & view.notna()).to_csv(
            f"{name}_new.csv", index=has_ids, na_rep="NA"
        )
    run(
        "fit a.csv b.csv --method cca -k 2 --outcome labels.csv"
        if has_ids
        else "fit a.csv b.csv --method cca -k 2"
    )
    lines = ["transform {}", "transform {} {}", "predict {}", "predict {} --interval 0.9"]
    for line in [*lines, "predict {} {} --outcome"] if has_ids else lines:
        line = line.replace(" ", " model.coview ", 1)
        run(line.format("a.csv", "b.csv") + " -o expected.csv")
        run(line.format("a_new.csv", "b_new.csv") + " -o actual.csv")
        expected, actual = (
            pd.read_csv(f"{name}.csv", skip_blank_lines=False) for name in ("expected", "actual")
        )
        expected.loc[5, expected.columns != "id"] = np.nan
        pd.testing.assert_frame_equal(actual, expected)
    run("transform model.coview a_new.csv b_new.csv --clusters 2 -o z.h5ad")
    result = anndata.read_h5ad("z.h5ad")
    assert np.flatnonzero(np.isnan(result.obsm["X_coview"]).any(axis=1)).tolist() == [5]
    assert np.flatnonzero(result.obs["coview_cluster"].isna()).tolist() == [5]
    for option in ("", "--one-to-one"):
        run(f"match model.coview a_new.csv b.csv -o matches.csv {option}")
        matches = pd.read_csv("matches.csv")
        assert len(matches) == 150
        assert matches.iloc[5].isna().tolist() == [False, True, False, True, True]


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("rank", "match model.coview a.csv b.csv"),
        ("cluster", "transform model.coview a.csv --clusters 2"),
        ("component_1", "transform model.coview a.csv"),
    ],
)
def test_id_column_may_have_a_result_column_name(run, study, name, line):
    ids = pd.Index([f"P{row}" for row in range(150)], name=name)
    study.a.set_axis(ids).to_csv("a.csv")
    study.b.set_axis(ids).to_csv("b.csv")
    run(f"fit a.csv b.csv --method cca -k 1 --id {name}")
    run(f"{line} -o result.csv")
    result = pd.read_csv("result.csv")
    assert result[f"{name}_id"].tolist() == ids.tolist()
    assert pd.api.types.is_numeric_dtype(result[name])


def test_interval_column_may_have_a_view_column_name(run, study):
    study.b.rename(columns={"b1": "b0_lower"}).to_csv("b.csv")
    run("fit a.csv b.csv --method cca -k 1")
    header = run("predict model.coview a.csv --interval 0.9").out.splitlines()[0].split(",")
    assert header[:3] == ["id", "b0", "b0_lower"]
    assert len(set(header)) == 1 + 3 * 4


def test_printed_notes_are_not_stored(run, study, monkeypatch):
    select_model = selection.select_model

    def select_model_with_notes(*args, **kwargs):
        result = select_model(*args, **kwargs)
        notes = ("Subject MRN4821 is an outlier.",)
        return replace(result, notes=notes, heldout=replace(result.heldout, notes=notes))

    monkeypatch.setattr(selection, "select_model", select_model_with_notes)
    assert "MRN4821" in run("fit a.csv b.csv --method cca").err
    assert b"MRN4821" not in Path("model.coview").read_bytes()
    assert coview.load("model.coview").notes_["heldout"]["total"] > 1
