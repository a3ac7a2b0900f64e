import numpy as np
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, KFold

import coview
from benchmarks.false_links import make_associated
from coview.evaluation import information_scorer


def test_metadata_routing_passes_covariates_to_the_scorer():
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(200, 1))
    X, Y = (view + 3 * covariates for view in make_associated(rng, 1, 200))
    with sklearn.config_context(enable_metadata_routing=True):
        model = coview.LinearCCA(1, random_state=0).set_fit_request(covariates=True)
        search = GridSearchCV(
            model, {"reg": [0.1]}, scoring=information_scorer, cv=KFold(2), error_score="raise"
        )
        search.fit(X, Y, covariates=covariates)
    fold_model = coview.LinearCCA(1, reg=0.1, random_state=0).fit(
        X[100:], Y[100:], covariates=covariates[100:]
    )
    expected = fold_model.information(X[:100], Y[:100], covariates=covariates[:100])
    assert search.cv_results_["split0_test_score"][0] == pytest.approx(expected)
