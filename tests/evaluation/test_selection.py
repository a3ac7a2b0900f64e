import json

import numpy as np
import pytest
from evaluation.planted_views import (
    TINY_NETWORK,
    make_linear_views,
    make_quadratic_views,
    make_repeated_subjects,
)

import coview
from coview.evaluation import selection
from coview.evaluation.selection import select_model


def test_linear_data_selects_linear_cca_with_planted_count():
    # A kernel finds powers of the strong factor, whose correlations exceed the weak factor's.
    X, Y = make_linear_views(400, (0.97, 0.5))
    result = select_model(X, Y)
    assert (result.method, result.model.n_components_, result.model.n_samples_) == ("cca", 2, 400)
    record = json.loads(json.dumps(result.to_dict()))
    assert [trial["method"] for trial in record["trials"]] == ["cca", "autocca"]
    np.testing.assert_allclose(record["heldout"]["correlations"], [0.97, 0.5], atol=0.1)


def test_nonlinear_data_selects_ensemble():
    result = select_model(*make_quadratic_views(300))
    assert result.trials[0].verdict == "beaten by autocca" and "kernel" in result.trials[1].verdict
    assert isinstance(result.model, coview.AutoCCA)


def test_unrelated_groups_give_one_component_and_note():
    X, Y, groups = make_repeated_subjects([4] * 30)
    result = select_model(X, Y, groups=groups)
    assert (result.method, result.model.n_components_) == ("cca", 1)
    assert "No component is significant" in result.notes[0]


@pytest.mark.parametrize(
    ("params", "method"),
    [
        ({"gamma": 0.1}, "kcca"),
        (TINY_NETWORK, "dcca"),
        (TINY_NETWORK | {"reconstruction_weight": 0.1}, "dccae"),
    ],
)
def test_parameters_restrict_candidate_methods(params, method):
    result = select_model(*make_linear_views(60), n_components=2, params=params)
    assert [trial.method for trial in result.trials] == [method]
    assert params.items() <= result.model.get_params().items()


@pytest.mark.parametrize("method", ["splitae", "corrae"])
def test_autoencoders_get_component_count_and_held_out_scores(method):
    result = select_model(*make_linear_views(100), method=method, params=TINY_NETWORK)
    assert result.heldout.correlations.shape == (result.model.n_components_,)


def test_low_rank_view_limits_component_count():
    X, Y = make_linear_views(90, widths=(5, 2))
    assert select_model(X, np.hstack([Y, Y, Y])).model.n_components_ == 2


def test_large_data_is_scored_on_subsample_and_fitted_on_all_rows(monkeypatch):
    monkeypatch.setattr(selection, "MAX_REFIT_PAIRS", 200)
    result = select_model(*make_linear_views(900), method="cca")
    assert (result.heldout.n_training_pairs, result.model.n_samples_) == (160, 900)
    assert "160 of the 900" in result.notes[-1]


def test_tiny_dataset_gives_model_without_scores():
    result = select_model(*make_linear_views(8))
    assert result.heldout is None
    assert result.model.n_samples_ == 8


def test_invalid_arguments_are_rejected():
    X, Y = make_linear_views(60)
    with pytest.raises(ValueError, match="No method takes gama"):
        select_model(X, Y, params={"gama": 1})
    with pytest.raises(ValueError, match="n_components <= 5"):
        select_model(X, Y, n_components=6)
    X[58, 1] = np.nan
    with pytest.raises(ValueError, match="row 58, column 1"):
        select_model(X, Y, params={"missing": "error"})


def test_component_search_extends_when_all_are_significant():
    views = make_linear_views(400, [0.9] * 14, (18, 18))
    assert select_model(*views, method="cca").model.n_components_ == 14


def test_holdout_needs_two_groups_of_sufficient_size():
    X, Y = make_linear_views(80)
    assert select_model(X, Y, groups=np.arange(80) % 2).heldout.n_folds == 2
    assert "No group can be held out" in select_model(X, Y, groups=np.arange(80) < 2).notes[0]
