import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from references import ALL_METHODS, make_factor_views, make_small_model

import coview
from coview.serialization import container


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize("images", [False, True])
def test_save_load_round_trip(method, images, tmp_path):
    X, Y = make_factor_views(widths=(36, 5))
    X = X.reshape(-1, 6, 6) if images else X
    Y = pd.DataFrame(Y).add_prefix("é")
    model = make_small_model(method).fit(X, Y)
    model.save(tmp_path / "m.coview", notes={"who": "x"})
    loaded = coview.load(tmp_path / "m.coview")
    assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
    assert (loaded.view_names_, loaded.notes_) == (model.view_names_, {"who": "x"})
    assert getattr(loaded, "history_", None) == getattr(model, "history_", None)
    np.testing.assert_allclose(loaded.transform(X), model.transform(X), atol=1e-5)
    np.testing.assert_allclose(loaded.predict(X), model.predict(X), atol=1e-5)


def test_custom_encoder_must_be_passed_to_load(tmp_path):
    X, Y = make_factor_views()
    model = make_small_model("dcca", encoder=(torch.nn.Linear(6, 2), "mlp")).fit(X, Y)
    path = tmp_path / "m.coview"
    model.save(path)
    with pytest.raises(ValueError, match=r"coview.load\(path, encoder="):
        coview.load(path)
    with pytest.raises(ValueError, match="do not fit"):
        coview.load(path, encoder=(torch.nn.Linear(6, 3), "mlp"))
    loaded = coview.load(path, encoder=(torch.nn.Linear(6, 2), "mlp"))
    np.testing.assert_array_equal(loaded.transform(X), model.transform(X))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "good.coview"
    make_small_model("dcca").fit(*make_factor_views()).save(path)
    return path


def assert_load_fails(path, message=None):
    with pytest.raises(ValueError, match=message) as error:
        coview.load(path)
    assert path.name in str(error.value) and "\n" not in str(error.value)


@settings(max_examples=150)
@given(st.floats(0, 1, exclude_max=True), st.integers(-1, 7))
def test_bit_flip_or_truncation_is_rejected(model_path, fraction, bit):
    content = bytearray(model_path.read_bytes())
    index = int(fraction * len(content))
    if bit < 0:
        del content[index:]
    else:
        content[index] ^= 1 << bit
    damaged = model_path.with_name("damaged.coview")
    damaged.write_bytes(content)
    assert_load_fails(damaged)


def test_other_files_and_newer_formats_are_rejected(model_path, tmp_path):
    path = tmp_path / "bad.coview"
    path.write_text("id,a\n1,2\n")
    assert_load_fails(path, "not a coview model")
    path.write_bytes(model_path.read_bytes().replace(b'"format_version":"5"', b'"format_version":"9"'))
    assert_load_fails(path, "format 9")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"DCCA"', '"antigravity.fly"'),
        ('"scaler"', '"antigravity"'),
        ('"ShortcutMLP"', '"antigravity"'),
        ('"hidden": [16]', '"hidden": [1000000000]'),
        ('{"tuple": [6]}', '{"tuple": [1000000000000]}'),
    ],
)
def test_invalid_header_causes_no_import_or_allocation(model_path, tmp_path, old, new):
    *header, arrays = container.read_model_file(model_path)
    assert old in json.dumps(header)
    path = tmp_path / "bad.coview"
    container.write_model_file(path, *json.loads(json.dumps(header).replace(old, new)), arrays)
    assert_load_fails(path)
    assert "antigravity" not in sys.modules
