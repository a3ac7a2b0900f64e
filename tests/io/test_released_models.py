"""Every later version must open these files and give the same results. They are never rewritten."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import coview
from coview.estimators import METHODS
from coview.estimators.storage import load_for_inference

FILES = sorted((Path(__file__).parents[1] / "fixtures").glob("*.coview"))
INPUT_KEYS = ("rows", "covariates", "attributes")


def compute_output(model, recorded, key):
    """A key names a method or an attribute, then a view index or, for joint methods, a view count."""
    name, _, number = key.partition(" ")
    views = [recorded[name] for name in ("rows", "rows 1", "rows 2") if name in recorded]
    metadata = {"covariates": recorded["covariates"]} if "covariates" in recorded else {}
    if name.endswith("_"):
        return getattr(model, name)[int(number or 0)]
    if name == "similarity":
        return model.similarity(*views[:2], **{name: (values, values) for name, values in metadata.items()})
    if name == "predict_outcome":
        metadata["probabilities"] = model.outcome_classes_ is not None
    if name in ("transform_joint", "predict_outcome"):
        return getattr(model, name)(*views[: int(number or len(views))], **metadata)
    view = int(number or 0)
    return getattr(model, name)(recorded[f"rows {view}" if view else "rows"], view=view, **metadata)


def assert_matches_json(actual, expected):
    if isinstance(expected, dict):
        assert [str(key) for key in actual] == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_matches_json(actual_item, expected_item)
    else:
        assert actual == pytest.approx(expected)


def test_every_method_has_a_fixture():
    expected = {method.title for method in METHODS.values()}
    assert {type(coview.load(path)).__name__ for path in FILES} == expected


@pytest.mark.parametrize("resaved", [False, True], ids=["as-released", "saved-again"])
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_released_model_reproduces_recorded_outputs(path, resaved, tmp_path):
    model = coview.load(path)
    if resaved:
        model.save(tmp_path / "model.coview")
        model = coview.load(tmp_path / "model.coview")
    with np.load(path.with_suffix(".npz")) as recorded:
        for key in recorded:
            if not key.startswith(INPUT_KEYS):
                actual = compute_output(model, recorded, key)
                np.testing.assert_allclose(actual, recorded[key], rtol=1e-5, atol=1e-5, err_msg=key)
        for name, expected in json.loads(str(recorded.get("attributes", "{}"))).items():
            assert_matches_json(getattr(model, name), expected)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_inference_only_model_matches_estimator(path):
    inference_model, estimator = load_for_inference(path), coview.load(path)
    with np.load(path.with_suffix(".npz")) as recorded:
        for key in ("transform", "predict"):
            actual = compute_output(inference_model, recorded, key)
            np.testing.assert_array_equal(actual, compute_output(estimator, recorded, key))
    assert repr(clone(inference_model)) == repr(clone(estimator))
