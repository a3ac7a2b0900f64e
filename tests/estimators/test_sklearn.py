import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from references import ALL_METHODS, DEEP_METHODS, TWO_ENCODER_METHODS, make_factor_views, make_small_model
from sklearn import config_context
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import coview
from coview.estimators import make_model


# DistAE differs from CorrAE in its loss alone.
@parametrize_with_checks(
    [
        make_model(method, **({"max_epochs": 2} if method in DEEP_METHODS else {}))
        for method in ALL_METHODS
        if method != "distae"
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


# Only small networks are converted to float64 after training.
FLOAT32_MODEL = coview.DCCA(max_epochs=2, hidden_layer_sizes=(400, 300), precision="float32")


EXPECTED_FAILURES = {"check_methods_subset_invariance": "its tolerance of 1e-7 is below float32 precision"}


@parametrize_with_checks([FLOAT32_MODEL], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_scikit_learn_checks_with_float32_networks(estimator, check):
    check(estimator)


def test_float32_features_are_independent_of_batch():
    X, Y = make_factor_views()
    model = clone(FLOAT32_MODEL).fit(X, Y)
    assert model.view_model().features.dtype == np.float32
    np.testing.assert_allclose(
        np.vstack([model.transform(row[None]) for row in X]), model.transform(X), atol=1e-4
    )


@pytest.mark.parametrize(
    ("method", "n_views"), [*((method, 2) for method in TWO_ENCODER_METHODS), ("cca", 3), ("dccae", 3)]
)
def test_grid_search_over_pipeline(method, n_views):
    X, *others = make_factor_views(90, (6, 5, 4)[:n_views])
    pipeline = make_pipeline(StandardScaler(), make_small_model(method))
    name = f"{pipeline.steps[-1][0]}__n_components"
    search = GridSearchCV(pipeline, {name: [1, 2]}, cv=2, error_score="raise")
    search.fit(X, others[0] if n_views == 2 else coview.Views(*others))
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    assert search.transform(X).shape == (90, search.best_params_[name])


@pytest.mark.parametrize("method", ALL_METHODS)
def test_column_names_survive_pickling(method):
    X, Y = (pd.DataFrame(view).add_prefix(name) for view, name in zip(make_factor_views(), "xy", strict=True))
    model = pickle.loads(pickle.dumps(make_small_model(method).set_output(transform="pandas").fit(X, Y)))
    assert model.view_names_ == [list(X.columns), list(Y.columns)]
    assert list(model.feature_names_in_) == list(X.columns)
    assert list(model.transform(X[5:8]).index) == [5, 6, 7]


@pytest.mark.parametrize("convert", [pl.DataFrame, torch.tensor, np.ndarray.tolist])
def test_other_containers_match_arrays(convert):
    X, Y = make_factor_views()
    actual = coview.LinearCCA().fit(convert(X), convert(Y)).transform(convert(X))
    np.testing.assert_allclose(actual, coview.LinearCCA().fit_transform(X, Y))


def test_text_column_error_names_column():
    X, Y = make_factor_views()
    with pytest.raises(ValueError, match="Column 'id' of view 0"):
        coview.LinearCCA().fit(pd.DataFrame(X).assign(id="007"), Y)


def test_grid_search_with_metadata_routing():
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), coview.LinearCCA())
        search = GridSearchCV(pipeline, {"linearcca__n_components": [1, 3]}).fit(*make_factor_views())
    assert search.best_params_ == {"linearcca__n_components": 3} and search.best_score_ > 2
