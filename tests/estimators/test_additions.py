"""Each extension of the base methods works with streaming, serialization, ONNX and the report."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from references import make_factor_views, make_small_model

import coview
from coview.cli import main
from coview.io.onnx import export_onnx
from coview.report import write_report

EXTENSIONS = {
    "independence": ("dcca", {"independence": True}, 2),
    "private": ("dccae", {"n_private": 2}, 2),
    "three views": ("kcca", {"rank": 20, "gamma": 0.1, "reg": 0.01}, 3),
    "three deep views": ("dccae", {}, 3),
    "sparse": ("cca", {"n_nonzero": 2}, 2),
    "confounds": ("cca", {"confounds": [0]}, 2),
}


@pytest.mark.parametrize(("method", "params", "n_views"), EXTENSIONS.values(), ids=EXTENSIONS)
def test_extension_supports_streaming_saving_onnx_and_report(method, params, n_views, tmp_path):
    X, *others = make_factor_views(120, (6, 5, 4)[:n_views])
    y = coview.Views(*others)
    expected = make_small_model(method, **params).fit(X, y).transform(X)
    np.save(tmp_path / "x.npy", X)
    make_small_model(method, **params).fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y).save(
        tmp_path / "m.coview"
    )
    model = coview.load(tmp_path / "m.coview")
    np.testing.assert_allclose(model.transform(X), expected, atol=1e-8)
    dtype = export_onnx(model, tmp_path / "m.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"rows": X.astype(dtype)})
    np.testing.assert_allclose(exported, expected, atol=1e-4)
    assert len(write_report(model, X, y, tmp_path / "report.html").p_values) == 2


def test_partial_fit_rejects_confounds():
    with pytest.raises(ValueError, match="several passes"):
        coview.LinearCCA(confounds=[0]).partial_fit(*make_factor_views())


@pytest.mark.parametrize("method", ["cca", "dcca --set max_epochs=40"])
def test_fit_command_uses_rows_with_a_missing_view(method, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    views = make_factor_views(200, (6, 5, 4), noise=0.3)
    for view, name, rows in zip(views, "xyz", (slice(None), slice(0, 130), slice(70, 190)), strict=True):
        frame = pd.DataFrame(view).add_prefix(name).rename(index="s{}".format)[rows]
        frame.sample(frac=1, random_state=0).to_csv(f"{name}.csv", index_label="id")
    command = f"fit x.csv y.csv z.csv -k 2 --method {method}"
    assert main(command.split()) == 0
    assert "130 of them are in only some of the files" in capsys.readouterr().err
    model = coview.load("model.coview")
    assert model.n_samples_ == 190
    assert model.correlations(views[0], coview.Views(*views[1:])).min() > 0.8
