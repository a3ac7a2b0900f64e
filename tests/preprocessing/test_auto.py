import numpy as np
import pandas as pd
import pytest
from preprocessing.test_steps import make_batch_effect_views, make_counts, make_lagged_views
from references import make_factor_views
from scipy import sparse

import coview
from benchmarks import false_links
from coview.evaluation import compare, held_out, select_model
from coview.preprocessing import Lags


def select_step_names(X, Y, **metadata):
    model = coview.LinearCCA(preprocess="auto").fit(X, Y, **metadata)
    return [[type(step).__name__ for step in chain] for chain in model.preprocess_]


def test_selected_steps_match_value_distribution():
    X, Y = make_factor_views(600, (60, 5))
    rng = np.random.default_rng(0)
    assert select_step_names(X, Y) == [[], []]
    assert select_step_names(np.clip(np.round(4 + X / 2), 1, 7), Y) == [[], []]
    assert select_step_names(X, np.exp(Y)) == [[], ["Log"]]
    assert select_step_names(X * rng.lognormal(0, 1.5, (600, 1)), Y) == [["UnitLength"], []]
    assert select_step_names(sparse.csr_array(make_counts(600, (1200, 5), level=-1)[0]), Y)[0] == [
        "Counts",
        "Reduce",
    ]
    assert select_step_names(1.0 * (X > 5), Y)[0] in (["TfIdf"], ["Counts"])
    assert select_step_names(pd.DataFrame(X).assign(site=rng.choice(["a", "b"], 600)), Y) == [
        ["Categories"],
        [],
    ]


def test_lags_are_selected_only_for_lagged_views():
    X, Y = make_lagged_views(1500)
    assert "Lags" in np.concatenate(select_step_names(X, Y, sequences=np.arange(1500) // 100))
    assert select_step_names(*make_factor_views(1500), sequences=np.arange(1500) // 100) == [[], []]


def test_single_series_gets_lags_only_if_declared():
    X, Y = make_lagged_views(1500)
    Y[1:] += 0.4 * Y[:-1]
    declared = select_model(X, Y, method="cca", sequences=np.zeros(1500, int))
    assert any("Lags" in note for note in declared.notes) and declared.heldout.correlations[0] > 0.7
    undeclared = select_model(X, Y, method="cca")
    assert undeclared.model.preprocess_ == [[], []]


def test_select_model_reports_steps_and_skips_them_without_ridge():
    X, Y = make_counts(level=1)
    assert "(counts): Counts" in " ".join(select_model(X, Y, method="cca").notes)
    assert select_model(X, Y, params={"reg": 0}, method="cca").model.preprocess_ == [[], []]


@pytest.mark.parametrize("sequences", [None, np.arange(600) // 30])
def test_lags_create_no_spurious_association(sequences):
    model = coview.KernelCCA(1, rank=50, gamma=0.05, reg=1e-3, preprocess=Lags(5, 5))
    views = [false_links.make_noise(np.random.default_rng(seed), 600, (1, 1)) for seed in range(8)]
    results = [held_out(model, X, Y, sequences=sequences) for X, Y in views]
    assert sum(result.total > result.chance_total for result in results) <= 2


@pytest.mark.parametrize("slope", [0, 1])
@pytest.mark.parametrize("length", [6, 15])
def test_padding_of_short_sequences_does_not_bias_scores(length, slope):
    X, noise = np.random.default_rng(0).normal(size=(2, 1500, 1))
    views = (X, slope * X + noise)
    sequences = np.arange(1500) // length
    params = {"rank": 50, "gamma": 0.05, "reg": 1e-3, "preprocess": Lags(5, 5)}
    model = coview.KernelCCA(1, random_state=0, **params).fit(
        *(view[:750] for view in views), sequences=sequences[:750]
    )
    totals = [
        held_out(model, *views, sequences=sequences).total,
        held_out(model, *(view[750:] for view in views), new_pairs=True, sequences=sequences[750:]).total,
        select_model(*views, method="kcca", n_components=1, params=params, sequences=sequences).heldout.total,
        compare(*views, methods=["kcca"], n_components=1, params=params, sequences=sequences)
        .rows[0]
        .correlation,
    ]
    assert totals == pytest.approx([slope * 0.5**0.5] * 4, abs=0.2 if slope else 0.12)


def test_covariates_remove_batch_association():
    X, _, table = make_batch_effect_views(0, "abc")
    shift = X - make_factor_views(300)[0]
    Y = np.random.default_rng(1).normal(size=(300, 6)) + shift
    assert select_model(X, Y, method="cca").heldout.total > 0.9
    assert "look unrelated" in select_model(X, Y, method="cca", covariates=table).notes[-1]
