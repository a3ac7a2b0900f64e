import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from references import make_factor_views, make_small_model

from coview.io.onnx import export_onnx
from coview.preprocessing import Blank, Fill, Reduce


def run_exported_graph(model, rows, path, view=0):
    dtype = export_onnx(model, path, view)
    session = onnxruntime.InferenceSession(path)
    return session.run(["features"], {"rows": np.asarray(rows, dtype)})[0], session


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("cca", {"correlation_power": 2}),
        ("kcca", {}),
        ("kcca", {"kernel": "poly"}),
        ("kcca", {"kernel": "exponential"}),
        ("kcca", {"approximation": "fourier", "rank": 101}),
        ("dccae", {}),
        ("dcca", {"batch_norm": True, "activation": "logistic"}),
        ("autocca", {}),
    ],
)
def test_onnx_runtime_equals_transform(method, params, tmp_path):
    X, Y = make_factor_views()
    model = make_small_model(method, **params).fit(X[:150], Y[:150])
    np.testing.assert_allclose(
        run_exported_graph(model, Y, tmp_path / "m.onnx", 1)[0], model.transform(Y, 1), atol=1e-4
    )


def test_convolutional_model(tmp_path):
    X, Y = (view.reshape(-1, 10, 10) for view in make_factor_views(widths=(100, 100)))
    model = make_small_model("dcca").fit(X, Y)
    np.testing.assert_allclose(
        run_exported_graph(model, X[:1], tmp_path / "m.onnx")[0], model.transform(X[:1]), atol=1e-4
    )


def test_offsets_missing_values_and_column_names(tmp_path):
    X, Y = make_factor_views()
    X = pd.DataFrame(X + 1e7).add_prefix("x")
    X.iloc[3, 2] = np.nan
    model = make_small_model("cca", missing="mean").fit(X, Y)
    features, session = run_exported_graph(model, X, tmp_path / "m.onnx")
    np.testing.assert_allclose(features, model.transform(X), atol=1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["columns"]) == list(X.columns)
    assert b".py" not in (tmp_path / "m.onnx").read_bytes()


@pytest.mark.parametrize("steps", [[Reduce(4)], [Blank(-999), Fill()]], ids=repr)
def test_steps_with_offset_and_missing_values(steps, tmp_path):
    X, Y = make_factor_views(noise=0.3)
    X += 1e7
    X[3, 2] = X[5] = np.nan
    X[8, 1] = -999 if len(steps) > 1 else np.nan
    model = make_small_model("cca", preprocess=[steps, None], missing="mean").fit(X, Y)
    np.testing.assert_allclose(
        run_exported_graph(model, X, tmp_path / "m.onnx")[0], model.transform(X), atol=1e-4
    )


class Encoder(torch.nn.Linear):
    def __init__(self, prepare_rows):
        super().__init__(6, 2)
        self.prepare_rows = prepare_rows

    def forward(self, rows):
        return super().forward(self.prepare_rows(rows))


def test_custom_encoder_accepts_any_row_count(tmp_path):
    X, Y = make_factor_views()
    model = make_small_model("dcca", encoder=[Encoder(lambda rows: rows.view(rows.shape[0], -1)), "mlp"]).fit(
        X, Y
    )
    session = run_exported_graph(model, X, tmp_path / "m.onnx")[1]
    for row_count in (1, 2, 77):
        (actual,) = session.run(None, {"rows": X[:row_count].astype(np.float32)})
        np.testing.assert_allclose(actual, model.transform(X[:row_count]), atol=1e-4)


@pytest.mark.parametrize(
    "prepare_rows",
    [
        lambda rows: rows.view(len(rows), -1),
        lambda rows: torch.stack(list(rows)),
        lambda rows: -rows if rows.sum() > 1e9 else rows,
    ],
    ids=["len", "loop", "branch"],
)
def test_untraceable_encoder_is_rejected(prepare_rows, tmp_path):
    model = make_small_model("dcca", encoder=[Encoder(prepare_rows), "mlp"]).fit(*make_factor_views())
    with pytest.raises(ValueError, match=r"use x\.shape\[0\]"):
        export_onnx(model, tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()
