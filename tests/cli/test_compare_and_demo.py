"""`coview compare` and `coview demo`."""

import json
from pathlib import Path

import pytest

import coview


def test_compare_prints_every_method(run, study):
    result = run(
        "compare a.csv b.csv --labels labels.csv -k 2 --set max_epochs=1 --set hidden_layer_sizes=8,"
    )
    header, *rows = result.out.split("\n\n")[0].splitlines()
    assert "SVM error" in header
    assert {row.split()[0] for row in rows} == {"raw", "pca", *coview.estimators.METHODS}


@pytest.mark.parametrize("labels", ["kind", "labels.csv"])
def test_label_column_is_not_a_feature(run, study, labels):
    def compare_methods(labels):
        record = json.loads(run(f"compare a.csv b.csv --labels {labels} --methods raw,cca -k 2 --json").out)
        return [{**row, "seconds": None} for row in record["rows"]]

    kind = (study.classes == "high").astype(int)
    kind.to_csv("labels.csv")
    study.a.to_csv("a.csv")
    study.b.to_csv("b.csv")
    expected = compare_methods("labels.csv")
    study.a.assign(kind=kind).to_csv("a.csv")
    study.b.assign(kind=kind).to_csv("b.csv")
    assert compare_methods(labels) == expected


def test_demo_writes_usable_example_files(run):
    assert "learned features" in run("demo --epochs 1").out
    assert Path("coview-demo/digits.png").read_bytes().startswith(b"\x89PNG")
    assert coview.load("coview-demo/digits.coview").n_components_ == 10
    result = run("fit coview-demo/blood.csv coview-demo/exam.csv")
    assert result.out.startswith("cca, 2 components")
    assert "Paired 195 rows by 'patient'" in result.err
