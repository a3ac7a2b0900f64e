"""A step defined outside the package works with every method, the model file and ONNX export."""

from dataclasses import dataclass, replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from devices import parametrize_devices
from references import ALL_METHODS, make_factor_views, make_small_model
from scipy import sparse

import coview
from coview.data.sources import Schema
from coview.evaluation import compare
from coview.io import export_onnx
from coview.preprocessing import Step
from coview.runtime.array_api import convert_like, get_namespace


@dataclass
class CenteredLog(Step, record="centered_log", fields="mean"):
    """Logarithms minus their training mean, and one more column for their sum of squares."""

    mean: np.ndarray | None = None
    takes_tensors = True

    def fit(self, dataset, view):
        return replace(self, mean=np.log(dataset.select_views(view).gather_views()[0]).mean(axis=0))

    def output(self, schema):
        return Schema((schema.column_count + 1,))

    def apply(self, rows):
        xp = get_namespace(rows)
        logs = xp.log(rows) - convert_like(self.mean, rows)
        return xp.concat([logs, xp.sum(logs**2, axis=1, keepdims=True)], axis=1)

    def invert(self, rows):
        return get_namespace(rows).exp(rows[:, :-1] + convert_like(self.mean, rows))


@dataclass
class NumpyCubeRoot(Step, record="numpy_cube_root"):
    def apply(self, rows):
        assert isinstance(rows, np.ndarray)
        return np.cbrt(rows)

    def invert(self, rows):
        assert isinstance(rows, np.ndarray)
        return rows**3


def compute_centered_log(rows, mean):
    logs = np.log(rows) - mean
    return np.column_stack([logs, (logs**2).sum(axis=1)])


def test_step_equals_manual_preprocessing():
    # With a fixed ridge, the components do not depend on the folds, in which the step is refitted.
    views = [np.exp(view) for view in make_factor_views()]
    preprocessed = [compute_centered_log(view, np.log(view).mean(axis=0)) for view in views]
    actual = coview.LinearCCA(2, reg=0.1, preprocess=CenteredLog()).fit_transform(*views)
    np.testing.assert_allclose(actual, coview.LinearCCA(2, reg=0.1).fit_transform(*preprocessed), atol=1e-8)


@pytest.mark.parametrize("method", ALL_METHODS)
def test_every_method_saves_applies_and_inverts_step(method, tmp_path, monkeypatch):
    X, Y = map(np.exp, make_factor_views())
    frame = pd.DataFrame(X).add_prefix("x")
    fitted = make_small_model(method, preprocess=CenteredLog()).fit(frame[:150], Y[:150])
    fitted.save(tmp_path / "m.coview")
    model = coview.load(tmp_path / "m.coview")
    (x_step,), (y_step,) = fitted.preprocess_
    reordered = frame.iloc[150:, ::-1]
    expected = fitted.view_model(0).without_input_steps.transform(compute_centered_log(X[150:], x_step.mean))
    np.testing.assert_allclose(model.transform(reordered), expected, atol=1e-8)
    predictions = model.predict(reordered)
    monkeypatch.setattr(CenteredLog, "invert", lambda self, rows: rows[:, :-1])
    np.testing.assert_allclose(predictions, np.exp(fitted.predict(frame[150:]) + y_step.mean), rtol=1e-6)
    assert model.preprocess == CenteredLog()
    assert model.view_shapes_ == [(6,), (5,)]


@pytest.mark.parametrize("method", ["cca", "dcca"])
def test_step_and_confounds_are_exported(method, tmp_path):
    X, Y = map(np.exp, make_factor_views())
    model = make_small_model(method, preprocess=[CenteredLog(), None], confounds=[0]).fit(X, Y)
    rows = X.astype(export_onnx(model, tmp_path / "m.onnx"))
    (actual,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"rows": rows})
    np.testing.assert_allclose(actual, model.transform(X), atol=1e-4)


@parametrize_devices
def test_numpy_step_supports_everything_but_onnx(device, tmp_path, monkeypatch):
    X, Y = make_factor_views()
    coview.LinearCCA(2, reg=0.1, preprocess=NumpyCubeRoot()).fit(X, Y).save(tmp_path / "m.coview")
    model = coview.load(tmp_path / "m.coview").set_params(device=device)
    expected = coview.LinearCCA(2, reg=0.1).fit_transform(np.cbrt(X), np.cbrt(Y))
    np.testing.assert_allclose(model.transform(X), expected, atol=1e-8)
    np.testing.assert_allclose(model.view_model(0).transform(X, device), expected, atol=1e-8)
    predictions = model.predict(X)
    monkeypatch.setattr(NumpyCubeRoot, "invert", lambda self, rows: rows)
    np.testing.assert_allclose(predictions, model.set_params(device="cpu").predict(X) ** 3, atol=1e-4)
    with pytest.raises(ValueError, match=r"NumpyCubeRoot cannot be exported to ONNX.*takes_tensors"):
        export_onnx(model, tmp_path / "m.onnx")


@parametrize_devices
def test_make_reader_can_read_other_rows(device):
    class Difference(Step):
        def make_reader(self, dataset, view, *, training=False):
            rows = dataset.sources[view].read_dense()
            differences = np.diff(rows, axis=0, prepend=rows[:1])
            return lambda indices: differences[indices]

    X, Y = make_factor_views()
    X[0] = 0
    model = coview.LinearCCA(2, reg=0.1, preprocess=[Difference(), None]).fit(X.cumsum(axis=0), Y)
    actual = model.set_params(device=device).transform(X.cumsum(axis=0))
    np.testing.assert_allclose(actual, coview.LinearCCA(2, reg=0.1).fit_transform(X, Y), atol=1e-8)


def test_removed_hook_is_not_silently_ignored():
    class Outdated(NumpyCubeRoot):
        def over(self, dataset, view, *, training=False):
            return dataset.sources[view]

    with pytest.raises(TypeError, match="override make_reader"):
        coview.LinearCCA(preprocess=Outdated()).fit(*make_factor_views())


def test_compare_accepts_step():
    views = [np.exp(view) for view in make_factor_views(500)]
    tables = [compare(*views, methods=["cca"], params={"preprocess": step}) for step in (None, CenteredLog())]
    assert tables[1].rows[0].correlation > tables[0].rows[0].correlation + 0.5


def test_sparse_step_receives_sparse_blocks(tmp_path):
    class Doubled(Step):
        takes_sparse = True

        def apply(self, rows):
            assert sparse.issparse(rows)
            return 2 * rows

    X, Y = make_factor_views()
    model = coview.LinearCCA(preprocess=[Doubled(), None]).fit(sparse.csr_array(X), Y)
    np.testing.assert_allclose(model.transform(sparse.csr_array(X)), coview.LinearCCA().fit_transform(X, Y))
    with pytest.raises(ValueError, match="Doubled has no inverse"):
        model.predict(Y, view=1)
    with pytest.raises(ValueError, match="Doubled cannot be saved"):
        model.save(tmp_path / "m.coview")


@pytest.mark.parametrize("method", ["kcca", "dcca"])
def test_confounds_are_removed_for_nonlinear_methods(method):
    rng = np.random.default_rng(0)
    age = rng.normal(size=(900, 1))
    X, Y = (np.hstack([age, 3 * age + rng.normal(size=(900, 4))]) for _ in range(2))
    confounded, adjusted = (
        make_small_model(method, n_components=1, confounds=confounds)
        .fit(X[:500], Y[:500])
        .score(X[500:], Y[500:])
        for confounds in (None, [0])
    )
    assert confounded > 0.6
    assert abs(adjusted) < 0.15
