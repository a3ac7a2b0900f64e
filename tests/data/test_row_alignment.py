"""Per-row metadata is aligned by index, and columns by name, at every entry point."""

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from references import make_factor_views, make_small_model
from scipy import sparse

import coview
from coview.data.dataset import MultiViewDataset
from coview.evaluation import held_out
from coview.evaluation.comparison import compare
from coview.evaluation.significance import significance
from coview.evaluation.stability import stability
from coview.preprocessing import Lags
from coview.report import write_report

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:mudata")

ROW_COUNT = 120
IDS = pd.Index([f"s{row:03}" for row in range(ROW_COUNT)])


def make_arguments():
    rng = np.random.default_rng(0)
    X, y = make_factor_views(ROW_COUNT, (4, 3))
    covariates = {"age": rng.normal(50, 9, ROW_COUNT), "site": rng.choice(["north", "south"], ROW_COUNT)}
    classes = pd.Series(np.where(X[:, 0] > 0, "high", "low"), IDS)
    return {
        "X": pd.DataFrame(X, IDS).add_prefix("x"),
        "y": pd.DataFrame(y, IDS),
        "groups": pd.Series(np.arange(ROW_COUNT) // 10, IDS),
        "sequences": pd.Series(np.arange(ROW_COUNT) // 5, IDS),
        "covariates": pd.DataFrame(covariates, IDS),
        "outcome": classes,
        "labels": classes,
    }


def select(arguments, names):
    return {name: arguments[name] for name in names.split()}


def permute_arguments(arguments, rng):
    """Permute the rows of the metadata, and the columns of every frame."""
    permuted = {}
    for name, values in arguments.items():
        if name not in ("X", "y"):
            values = values.sample(frac=1, random_state=rng)
        if values.ndim == 2:
            values = values.iloc[:, np.roll(np.arange(values.shape[1]), rng.integers(1, values.shape[1]))]
        permuted[name] = values
    return permuted


def make_model():
    return coview.LinearCCA(2, preprocess=[Lags(before=1), None], random_state=0)


@pytest.fixture(scope="module")
def model():
    return make_model().fit(**select(make_arguments(), "X y groups sequences covariates outcome"))


def fit_with_validation_rows(model, X, y, sequences, covariates):
    """The metadata of all rows is passed for both subsets."""
    metadata = {"sequences": sequences, "covariates": covariates}
    metadata |= {"sequences_val": sequences, "covariates_val": covariates}
    X_train, y_train = (make_arguments()[name][:80] for name in "Xy")
    fitted = make_model().fit(X_train, y_train, X_val=X[80:], y_val=y[80:], **metadata)
    return fitted.transform(X, sequences=sequences, covariates=covariates)


def compute_similarity(model, X, y, sequences, covariates):
    return model.similarity(X, y, sequences=(sequences, sequences), covariates=(covariates, covariates))


INFERENCE_CALLS = {
    "transform": lambda model, X, y, **metadata: model.transform(y, view=1, **metadata),
    "predict": lambda model, X, y, **metadata: model.predict(X, **metadata),
    "predict_interval": lambda model, X, y, **metadata: model.predict_interval(X, **metadata),
    "match_keys": lambda model, X, y, **metadata: model.match_keys(X, **metadata),
    "similarity": compute_similarity,
    "score": lambda model, X, y, **metadata: model.score(X, y, **metadata),
    "information": lambda model, X, y, **metadata: model.information(X, y, **metadata),
    "transform_joint": lambda model, X, y, **metadata: model.transform_joint(X, y, **metadata),
    "transform_joint with an array": lambda model, X, y, **metadata: model.transform_joint(
        X, y.sort_index(axis=1).to_numpy(), **metadata
    ),
    "predict_outcome": lambda model, X, y, **metadata: model.predict_outcome(
        X, y, probabilities=True, **metadata
    ),
    "X_val": fit_with_validation_rows,
}


@pytest.mark.parametrize("call", INFERENCE_CALLS.values(), ids=INFERENCE_CALLS)
@settings(max_examples=3, phases=[Phase.generate])
@given(seed=st.integers(0, 10_000))
def test_inference_is_invariant_to_row_and_column_order(model, call, seed):
    arguments = select(make_arguments(), "X y sequences covariates")
    permuted = permute_arguments(arguments, np.random.default_rng(seed))
    np.testing.assert_allclose(call(model, **permuted), call(model, **arguments), atol=1e-8)


def compute_fit_results(**arguments):
    fitted = make_model().fit(**arguments)
    return [*fitted.correlations_, *fitted.outcome_errors_.values()]


def compute_stability(**arguments):
    fitted = coview.LinearCCA(1, reg=0.1).fit(**arguments)
    result = stability(fitted, n_splits=4, random_state=0, **arguments)
    return result.likeness


def compute_comparison(**arguments):
    (row,) = compare(methods=["cca"], n_components=2, random_state=0, **arguments).rows[-1:]
    return [row.correlation, row.svm_error]


TRAINING_CALLS = {
    "fit": (compute_fit_results, "outcome"),
    "held_out": (lambda **arguments: held_out(make_model(), **arguments).correlations, "outcome"),
    "significance": (lambda **arguments: significance(make_model(), **arguments).p_values, "outcome"),
    "stability": (compute_stability, "outcome"),
    "compare": (compute_comparison, "labels"),
}


@pytest.mark.parametrize(("call", "target"), TRAINING_CALLS.values(), ids=TRAINING_CALLS)
@settings(max_examples=2, phases=[Phase.generate])
@given(seed=st.integers(0, 10_000))
def test_training_is_invariant_to_row_and_column_order(call, target, seed):
    arguments = select(make_arguments(), f"X y groups sequences covariates {target}")
    permuted = permute_arguments(arguments, np.random.default_rng(seed))
    np.testing.assert_allclose(call(**permuted), call(**arguments), atol=1e-6)


@pytest.mark.parametrize("method", ["kcca", "autocca", "dccae"])
def test_nonlinear_fit_is_invariant_to_metadata_order(method):
    arguments = select(make_arguments(), "X y groups covariates outcome")
    shuffled = {name: arguments[name][::-1] for name in ("groups", "covariates", "outcome")}
    expected = make_small_model(method).fit(**arguments).correlations_
    np.testing.assert_allclose(make_small_model(method).fit(**arguments | shuffled).correlations_, expected)


def test_report_is_invariant_to_row_and_column_order(model, tmp_path):
    arguments = select(make_arguments(), "X y groups sequences covariates outcome labels")
    for name, values in (("a", arguments), ("b", permute_arguments(arguments, np.random.default_rng(0)))):
        write_report(model, path=tmp_path / "report.html", random_state=0, **values)
        (tmp_path / "report.html").rename(tmp_path / f"{name}.html")
    assert (tmp_path / "a.html").read_text() == (tmp_path / "b.html").read_text()


def align_groups(index, groups):
    view = pd.DataFrame(np.eye(3), index)
    return MultiViewDataset.from_inputs(view, view, groups).groups.tolist()


@pytest.mark.parametrize(
    ("index", "groups_index", "expected"),
    [
        (["a", "b", "c"], ["c", "a", "b"], [1, 2, 0]),
        (["a", "b", "a"], ["b", "a", "z"], [1, 0, 1]),
        ([7, 8, 9], ["9", "7", "8"], [1, 2, 0]),
        (["a", "b", "c"], ["x", "y", "z"], [0, 1, 2]),
        (["2", "5", "0"], None, [0, 1, 2]),
    ],
    ids=["reordered", "repeated rows", "numbers as text", "no shared ID", "default index"],
)
def test_series_is_aligned_by_index(index, groups_index, expected):
    assert align_groups(index, pd.Series([0, 1, 2], groups_index)) == expected


def test_incomplete_or_ambiguous_index_is_rejected():
    with pytest.raises(ValueError, match="index of groups lacks rows of the views: 'c'"):
        align_groups(list("abc"), pd.Series([0, 1, 2], list("abz")))
    with pytest.raises(ValueError, match=r"index of groups .* repeats 'a'"):
        align_groups(list("abc"), pd.Series([0, 1, 2, 3], list("abca")))


def test_each_series_in_a_dict_of_covariates_is_aligned():
    arguments = make_arguments()
    table = arguments["covariates"]
    columns = {"age": table["age"][::-1], "site": table["site"].to_numpy()}
    dataset = MultiViewDataset.from_inputs(
        anndata.AnnData(arguments["X"]), arguments["y"], covariates=columns
    )
    assert dataset.covariates.tolist() == list(table.itertuples(index=False, name=None))


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("fraction", [1, 0.8])
def test_mudata_modalities_are_joined_on_obs_names(fraction, to_matrix):
    arguments = make_arguments()
    rna = arguments["X"]
    protein = arguments["y"].add_prefix("y").sample(frac=fraction, random_state=0)
    modalities = {"rna": anndata.AnnData(rna), "protein": anndata.AnnData(protein)}
    modalities["protein"].X = to_matrix(protein.to_numpy())
    data = mudata.MuData(modalities)
    joined = [view.reindex(data.obs_names) for view in (rna, protein)]
    metadata = {"covariates": arguments["covariates"][::-1]}
    expected = coview.LinearCCA(2, reg=0.1, missing="auto").fit(*joined, **metadata)
    actual = coview.LinearCCA(2, reg=0.1, missing="auto").fit(data, **metadata)
    np.testing.assert_allclose(actual.correlations_, expected.correlations_)
    np.testing.assert_allclose(
        actual.transform(data, view=1, **metadata), expected.transform(joined[1], view=1, **metadata)
    )
    np.testing.assert_allclose(
        actual.transform_joint(data, **metadata), expected.transform_joint(*joined, **metadata)
    )
