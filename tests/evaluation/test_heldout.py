import numpy as np
import pandas as pd
import pytest
from evaluation.planted_views import TINY_NETWORK, make_linear_views, make_repeated_subjects, make_wide_views

import coview
from coview.evaluation.heldout import held_out
from coview.runtime.limits import TrainingInterrupted


def test_new_pairs_match_model_correlations_and_normal_null():
    X, Y = make_linear_views(800)
    model = coview.LinearCCA(3).fit(X[:400], Y[:400])
    result = held_out(model, X[400:], Y[400:], new_pairs=True)
    np.testing.assert_allclose(result.correlations, model.correlations(X[400:], Y[400:]), atol=1e-6)
    np.testing.assert_allclose(result.chance, 1.645 / np.sqrt(400), rtol=0.2)


def test_cross_validation_recovers_planted_correlations_despite_offsets():
    X, Y = make_linear_views(700)
    result = held_out(coview.LinearCCA(3), X + 1e6, -Y)
    np.testing.assert_allclose(result.correlations, [0.9, 0.7, 0], atol=0.1)
    assert sorted(result.row_indices) == list(range(700))


def test_overfitted_noise_is_not_significant():
    X, Y = make_wide_views(60)[0], make_wide_views(60, seed=1)[1]
    model = coview.LinearCCA(2, reg=0.1).fit(X, Y)
    result = held_out(model, X, Y)
    assert model.correlations_.min() > 0.9
    assert result.total < result.chance_total


def test_groups_prevent_subject_leakage():
    X, Y, groups = make_repeated_subjects([6] * 20, width=30)
    assert held_out(coview.LinearCCA(1), X, Y, allow="all").total > 0.9
    result = held_out(coview.LinearCCA(1), X, Y, groups=groups)
    assert result.total < result.chance_total
    assert all(
        len(set(result.layout.fold_ids[groups[result.row_indices] == group])) == 1 for group in range(20)
    )


def test_three_views_match_model_correlations():
    X, Y, Z = make_linear_views(300, widths=(5, 4, 6))
    model = coview.LinearCCA(2).fit(X[:200], coview.Views(Y[:200], Z[:200]))
    test_views = X[200:], coview.Views(Y[200:], Z[200:])
    np.testing.assert_allclose(
        held_out(model, *test_views, new_pairs=True).correlations, model.correlations(*test_views), atol=1e-6
    )


def test_splitae_is_scored_by_predictions_with_named_columns():
    X, Y = make_linear_views(600, correlations=[0.95])
    Y = pd.DataFrame(Y, columns=list("abcde"))
    model = coview.SplitAE(5, random_state=0, **TINY_NETWORK | {"max_epochs": 60}).fit(X[:400], Y[:400])
    result = held_out(model, X[400:], Y[400:][list("edcba")], new_pairs=True)
    assert result.from_predictions
    assert result.correlations[0] > 0.8


def test_errors_refer_to_original_rows_and_columns():
    X, Y = make_linear_views(100)
    frame = pd.DataFrame(Y)
    with pytest.raises(ValueError, match="align"):
        held_out(coview.LinearCCA(), pd.DataFrame(X), frame[::-1])
    with pytest.raises(ValueError, match="at least 15"):
        held_out(coview.LinearCCA(), X[:9], Y[:9])
    Y[97, 3] = np.nan
    with pytest.raises(ValueError, match="row 97, column 3"):
        held_out(coview.LinearCCA(), X, Y)


def test_fold_signs_match_fitted_model():
    X, Y = make_wide_views(100, 40)
    model = coview.LinearCCA(2, reg=10).fit(X, Y)
    result = held_out(model, X, Y)
    assert np.mean(result.scores[0] * model.transform(X)[result.row_indices], axis=0).min() > 0.8


def test_interrupted_fold_model_is_not_exposed(monkeypatch):
    def raise_interrupt(model, *views, **options):
        raise TrainingInterrupted(model)

    monkeypatch.setattr(coview.LinearCCA, "_fit_folds", raise_interrupt)
    with pytest.raises(KeyboardInterrupt) as error:
        held_out(coview.LinearCCA(), *make_linear_views(50))
    assert not isinstance(error.value, TrainingInterrupted)
