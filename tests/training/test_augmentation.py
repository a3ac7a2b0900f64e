"""The default noise and dropout depend on the length of the run and the strength of the association."""

import numpy as np
import pytest
from references import make_factor_views

import coview

SMALL_NETWORK = {"hidden_layer_sizes": (4,), "random_state": 0}


def test_quarter_length_run_halves_default_noise_only():
    X, Y = make_factor_views(100)
    model = coview.DCCA(1, early_stopping=False, **SMALL_NETWORK)
    defaults = model.fit(X, Y).settings_
    model.set_params(max_epochs=defaults["max_epochs"] // 4, input_noise=("auto", 0.3)).fit(X, Y)
    assert model.settings_["input_noise"] == pytest.approx([defaults["input_noise"][0] / 2, 0.3], rel=0.01)


def make_correlated_views(correlation, row_count=2000, width=20):
    X, Y = np.random.default_rng(0).normal(size=(2, row_count, width))
    Y[:, 0] = correlation * X[:, 0] + np.sqrt(1 - correlation**2) * Y[:, 0]
    return X, Y


@pytest.mark.parametrize("n_components", [1, 5])
def test_strong_association_limits_noise_for_any_component_count(n_components):
    noise = (
        coview.DCCA(n_components, **SMALL_NETWORK).fit(*make_correlated_views(0.92)).settings_["input_noise"]
    )
    assert noise == pytest.approx([(1 - 0.92**2) / 0.92] * 2, rel=0.2)


def test_weak_association_keeps_default_noise():
    views = make_correlated_views(0.5, 300)
    initialized, uninitialized = (
        coview.DCCA(1, solver=solver, **SMALL_NETWORK).fit(*views).settings_ for solver in ("blend", "ey")
    )
    assert initialized["input_noise"] == pytest.approx(uninitialized["input_noise"])


def test_in_sample_correlation_does_not_reduce_noise():
    views = make_correlated_views(0, 60, 50)
    params = SMALL_NETWORK | {"early_stopping": False}
    initialized, uninitialized = (
        coview.DCCA(1, solver=solver, **params).fit(*views).settings_ for solver in ("blend", "ey")
    )
    assert initialized["input_noise"] == pytest.approx(uninitialized["input_noise"])
