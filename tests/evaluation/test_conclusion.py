import json

import numpy as np
import pytest

import coview
from benchmarks import false_links as simulators
from coview.evaluation import held_out, select_model
from coview.evaluation.significance import significance
from coview.report import write_report

EVALUATIONS = {
    "held_out": lambda X, Y, **options: held_out(coview.LinearCCA(1), X, Y, **options),
    "significance": lambda X, Y, **options: significance(coview.LinearCCA(1), X, Y, **options),
    "select_model": lambda X, Y, **options: select_model(X, Y, method="cca", **options),
}


@pytest.fixture
def rng():
    return np.random.default_rng(1)


def get_notes(result):
    return " ".join(getattr(result, "notes", None) or result.heldout.notes)


@pytest.mark.parametrize("evaluate", EVALUATIONS.values(), ids=EVALUATIONS)
def test_three_conclusions(rng, evaluate):
    assert evaluate(*simulators.make_associated(rng, 1)).conclusion.status == "associated"
    unrelated = evaluate(*simulators.make_noise(rng))
    assert unrelated.conclusion.status == "unrelated"
    assert "look unrelated" in get_notes(unrelated)

    trends = simulators.make_trends(rng)
    ambiguous = evaluate(*trends)
    conclusion, notes = ambiguous.conclusion, get_notes(ambiguous)
    assert (conclusion.status, conclusion.allow) == ("ambiguous", "series")
    assert conclusion.independent_correlation > 0.7 > 0.3 > conclusion.correlation
    for text in ("cannot be separated from", "--allow series", f"{conclusion.independent_correlation:.2f}"):
        assert text in notes
    assert f"{conclusion.correlation:.2f}" in notes
    assert "look unrelated" not in notes
    assert '"status": "ambiguous"' in json.dumps(ambiguous.to_dict())
    assert evaluate(*trends, allow=conclusion.allow).conclusion.status == "associated"


def test_inferred_subjects_are_ambiguous_and_declared_groups_are_not(rng):
    X, Y = simulators.make_repeated_subjects(rng, 8, 0.5, widths=(12, 12), with_ids=True)
    assert select_model(X, Y, method="cca").conclusion.allow == "replicates"
    groups = X.index.str.split("_").str[0].to_numpy()
    assert select_model(X, Y, method="cca", groups=groups).conclusion.status == "unrelated"


def test_series_that_are_not_significant_either_way_are_unrelated(rng):
    result = held_out(coview.LinearCCA(1), *simulators.make_autoregressive(rng, 0.3, 400))
    assert result.is_time_series
    assert result.conclusion.status == "unrelated"


def test_shared_season_of_a_declared_sequence_is_ambiguous(rng):
    X, Y = simulators.make_seasons(rng, 12)
    sequences = np.zeros(len(X))
    assert held_out(coview.LinearCCA(1), X, Y, sequences=sequences).conclusion.status == "ambiguous"
    result = held_out(coview.LinearCCA(1), X, Y, sequences=sequences, allow=["series"])
    assert result.conclusion.status == "associated"


def test_report_states_an_ambiguous_conclusion_once(rng, tmp_path):
    X, Y = simulators.make_trends(rng)
    write_report(coview.LinearCCA(1).fit(X, Y), X, Y, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("cannot be separated from") == 1
    assert "look unrelated" not in page
