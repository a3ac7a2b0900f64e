"""A method that is defined outside the package can be fitted, saved, exported and compared."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest
from references import compute_qr_correlations, make_factor_views, standardize

import coview
from coview.estimators import METHODS, Method
from coview.estimators.canonical import CanonicalEstimator
from coview.evaluation import compare
from coview.features.feature_map import FeatureMap
from coview.fitting.cca_problem import CCAProblem
from coview.io import export_onnx
from coview.learners.closed_form import ClosedFormLearner, with_features
from coview.runtime.parameters import validate_ridges


@dataclass
class PowerFeatures(FeatureMap, record="powers", fields="output_dim exponent"):
    output_dim: int
    exponent: int
    dtype = np.float64
    flops_per_row = 1
    takes_tensors = True

    def __call__(self, rows):
        return rows**self.exponent


@dataclass(kw_only=True)
class PowerLearner(ClosedFormLearner):
    exponent: int

    def build_problem(self, context, pipelines):
        feature_maps = [PowerFeatures(pipeline.preprocessed_width, self.exponent) for pipeline in pipelines]
        return CCAProblem(with_features(pipelines, feature_maps))


@dataclass(eq=False, repr=False, kw_only=True)
class PowerCCA(CanonicalEstimator):
    exponent: int = 2

    def _make_learner(self, context):
        ridges = validate_ridges(self.reg, len(context.dataset.sources))
        return PowerLearner(**self._get_learner_settings(), ridges=ridges, exponent=self.exponent)


@pytest.fixture
def registered_method(monkeypatch):
    monkeypatch.setitem(METHODS, "power", Method(f"{__name__}:PowerCCA", canonical=True))


def test_custom_method_is_saved_and_exported(registered_method, tmp_path):
    X, Y = make_factor_views(400)
    PowerCCA(2, reg=0, exponent=3).fit(X, Y).save(tmp_path / "model.coview")
    model = coview.load(tmp_path / "model.coview")
    assert type(model) is PowerCCA and model.exponent == 3
    expected = compute_qr_correlations(standardize(X) ** 3, standardize(Y) ** 3)[:2]
    np.testing.assert_allclose(model.correlations(X, Y), expected)
    rows = X.astype(export_onnx(model, tmp_path / "model.onnx"))
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"rows": rows})
    np.testing.assert_allclose(actual, model.transform(X), atol=1e-4)


def test_compare_accepts_custom_method(registered_method):
    X, Y = make_factor_views(400)
    signs = np.random.default_rng(0).choice([-1, 1], Y.shape)
    linear, power = compare(X, Y * signs, methods=["cca", "power"], n_components=1).rows
    assert power.correlation > 0.6 > 0.3 > linear.correlation


def test_save_rejects_unregistered_method(tmp_path):
    with pytest.raises(ValueError, match=r"PowerCCA is not in coview\.estimators\.METHODS"):
        PowerCCA().fit(*make_factor_views()).save(tmp_path / "model.coview")


def test_subclass_with_extra_parameter_loads_as_base_method(tmp_path):
    @dataclass(eq=False, repr=False, kw_only=True)
    class LabeledCCA(coview.LinearCCA):
        label: str = "custom"

    X, Y = make_factor_views()
    model = LabeledCCA(3).fit(X, Y)
    model.save(tmp_path / "model.coview")
    np.testing.assert_array_equal(coview.load(tmp_path / "model.coview").transform(X), model.transform(X))
