"""Each built-in step matches its formula, and supports saving, ONNX export and `predict`."""

import anndata
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import ALL_METHODS, make_factor_views, make_small_model
from scipy import sparse

import coview
from coview.data.categorical import hash_category
from coview.data.dataset import MultiViewDataset
from coview.io import export_onnx
from coview.preprocessing import CLR, Categories, Counts, Fill, Lags, Log, Reduce, TfIdf, UnitLength
from coview.preprocessing.log import find_skewed_columns
from coview.preprocessing.step import apply_step


def make_counts(n=300, widths=(80, 8), seed=0, level=0.0):
    depth = np.random.default_rng(seed).lognormal(0, 0.4, (n, 1))
    rates = [depth * np.exp(level + view / 4) for view in make_factor_views(n, widths, noise=0.5, seed=seed)]
    return [np.random.default_rng(seed + 1).poisson(rate).astype(float) for rate in rates]


def fit_transform_step(step, X):
    dataset = MultiViewDataset.from_inputs(X, X[:, :1])
    return apply_step(step.fit(dataset, 0), dataset, 0).read_dense()


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_steps_match_formulas(convert):
    X = make_counts()[0]
    totals = X.sum(axis=1, keepdims=True)
    scaled = X / totals * np.median(totals)
    logs = np.log(X + 1)
    idf = np.log(1 + len(X) / (1 + (X > 0).sum(axis=0)))
    for step, expected in [
        (Counts(), np.log1p(scaled)),
        (Counts(depth=False), logs),
        (Log(), logs),
        (TfIdf(), np.log1p(scaled * idf)),
        (CLR(), logs - logs.mean(axis=1, keepdims=True)),
        (UnitLength(), X / np.sqrt((X**2).sum(axis=1, keepdims=True))),
    ]:
        np.testing.assert_allclose(
            fit_transform_step(step, convert(X)), expected, atol=1e-12, err_msg=repr(step)
        )


CHAINS = [
    [Counts(), Reduce(20)],
    [TfIdf()],
    [CLR()],
    [Log()],
    [UnitLength()],
    [Log(), Lags(5, 2, step=2)],
]


@pytest.mark.parametrize("chain", CHAINS, ids=repr)
def test_chain_is_saved_exported_and_inverted(chain, tmp_path):
    X, Y = make_counts(level=2)
    coview.LinearCCA(3, preprocess=[chain, chain]).fit(X[:200], Y[:200]).save(tmp_path / "m.coview")
    model = coview.load(tmp_path / "m.coview")
    rows = X[200:].astype(export_onnx(model, tmp_path / "m.onnx"))
    (actual,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"rows": rows})
    np.testing.assert_allclose(actual, model.transform(X[200:]), atol=1e-3)
    prediction = model.predict(X[200:])
    assert np.corrcoef(prediction.ravel(), Y[200:].ravel())[0, 1] > 0.3
    assert 0.5 < np.median(prediction) / np.median(Y) < 2
    assert prediction.min() >= 0 or isinstance(chain[0], UnitLength)


@pytest.mark.parametrize(("change", "cause"), [(np.log1p, "fractions"), (lambda X: X - 1, "negative")])
def test_count_model_rejects_other_values(change, cause):
    X, Y = make_counts()
    with pytest.raises(ValueError, match=cause):
        coview.LinearCCA(preprocess=Counts()).fit(X, Y).transform(change(X))


def make_weakly_correlated_views(n, seed=0):
    """The shared factor loads weakly on every column of view 0, which also has strong private factors."""
    rng = np.random.default_rng(seed)
    mixing = np.random.default_rng(99)
    shared = rng.normal(size=(n, 1))
    private = rng.normal(size=(n, 30)) @ mixing.normal(size=(30, 800))
    X = 0.08 * shared * mixing.normal(size=800) + private / 3 + rng.normal(size=(n, 800))
    return X, shared + 0.3 * rng.normal(size=(n, 4))


def test_reduce_keeps_weak_shared_signal_without_leakage():
    X, Y = make_weakly_correlated_views(1500)
    test_views = make_weakly_correlated_views(1000, 1)
    axes = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)[2][:20].T
    assert coview.LinearCCA(1).fit(X @ axes, Y).score(test_views[0] @ axes, test_views[1]) < 0.3
    model = coview.LinearCCA(1, preprocess=[Reduce(50), None]).fit(X, Y)
    assert model.score(*test_views) > 0.7 and model.correlations_[0] == pytest.approx(
        model.score(*test_views), abs=0.06
    )
    assert coview.LinearCCA(1, preprocess=[Reduce(50), None]).fit(X, Y[::-1]).correlations_[0] < 0.3


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("offset", [1e7, -1e11])
def test_reduce_is_invariant_to_offset(offset, convert):
    X, Y = make_factor_views(300, (50, 5))
    X[3, 4] = np.nan
    model = coview.LinearCCA(2, preprocess=[Reduce(10), None], missing="mean")
    expected = model.fit(X, Y).transform(X)
    shifted = X + offset * (np.arange(50) % 2 == 0)
    np.testing.assert_allclose(
        model.fit(convert(shifted), Y).transform(convert(shifted)), expected, atol=2e-3
    )


def test_fill_is_invariant_to_offset():
    X = make_factor_views(300, (12, 5), noise=0.3)[0]
    X[np.random.default_rng(0).random(X.shape) < 0.1] = np.nan
    expected = fit_transform_step(Fill(), X)
    assert not np.isnan(expected).any()
    np.testing.assert_allclose(fit_transform_step(Fill(), X + 1e13) - 1e13, expected, atol=0.02)


def test_skewness_of_float32_columns_is_invariant_to_offset():
    X = np.random.default_rng(0).exponential(size=(5000, 8)).astype(np.float32)
    assert find_skewed_columns(X + np.float32(1e5)).all()


@given(st.lists(st.integers(1, 6), min_size=1, max_size=5), st.integers(0, 4), st.integers(0, 4))
def test_lags_do_not_cross_sequence_boundaries(lengths, before, after):
    X = np.arange(2.0 * sum(lengths)).reshape(-1, 2)
    dataset = MultiViewDataset.from_inputs(X, X, sequences=np.repeat(np.arange(len(lengths)) % 2, lengths))
    padded = [
        np.pad(part, ((before, after), (0, 0)), "edge") for part in np.split(X, np.cumsum(lengths)[:-1])
    ]
    expected = [
        part[index : index + before + after + 1].ravel()
        for part in padded
        for index in range(len(part) - before - after)
    ]
    source = apply_step(Lags(before, after), dataset, 0)
    np.testing.assert_array_equal(source.read_dense(), expected)
    np.testing.assert_array_equal(source.read_dense(np.arange(len(X))[::-1]), expected[::-1])


def make_lagged_views(n, seed=0):
    """View 1 lags view 0 by four rows."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n + 4, 3))
    return X[4:], X[:-4, :1] + 0.5 * rng.normal(size=(n, 2))


def test_weights_peak_at_true_lag():
    model = coview.LinearCCA(1, preprocess=[Lags(6, 1), None]).fit(
        *make_lagged_views(1000), sequences=np.arange(1000) // 50
    )
    lags, weights = model.weights_by_lag()
    assert lags[np.abs(weights[:, 0, 0]).argmax()] == -4 and model.score(*make_lagged_views(500, 1)) > 0.9


@pytest.mark.parametrize("method", ALL_METHODS)
def test_every_method_takes_lags_and_covariates(method, tmp_path):
    X, Y = make_lagged_views(200)
    metadata = {"sequences": np.arange(200) // 20, "covariates": np.arange(200.0) % 7}
    model = make_small_model(method, preprocess=Lags(4, 0)).fit(X, Y, **metadata)
    model.save(tmp_path / "m.coview")
    second_sequence = {name: values[20:40] for name, values in metadata.items()}
    actual = coview.load(tmp_path / "m.coview").predict(X[20:40], **second_sequence)
    np.testing.assert_allclose(actual, model.predict(X, **metadata)[20:40], atol=1e-5)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_categories_match_one_hot_encoding(frame, tmp_path):
    X, Y = make_factor_views(120)
    site = np.array(["north", "east", "west"])[np.digitize(Y[:, 0], [-1, 1])]
    dose = np.arange(120) % 3 * 5.0
    table = {
        "site": site.tolist(),
        "x": X[:, 0],
        "dose": dose,
        "remark": [f"note {row}" for row in range(120)],
    }
    one_hot = np.column_stack(
        [X[:, 0], *(site == s for s in ("east", "north", "west")), *(dose == d for d in (0, 5, 10))]
    )
    model = coview.LinearCCA(1, reg=0.1, preprocess=[Categories(["dose"]), None]).fit(frame(table), Y)
    expected = coview.LinearCCA(1, reg=0.1).fit_transform(one_hot, Y)
    respelled = frame(dict(reversed((table | {"site": [f" {s.upper()}" for s in site]}).items())))
    np.testing.assert_allclose(model.transform(respelled), expected, atol=1e-8)
    predicted_sites = np.array(model.preprocess_[0][0].levels[0])[model.predict(Y, view=1)[:, 0].astype(int)]
    assert np.mean(predicted_sites == site) > 0.6
    export_onnx(model, tmp_path / "m.onnx")
    rows = np.column_stack([list(map(hash_category, site)), X[:, 0], dose, dose])
    (actual,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"rows": rows})
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def make_batch_effect_views(seed, batches):
    X, Y = make_factor_views(300, seed=seed)
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.normal(50, 9, 300), "batch": rng.choice(list(batches), 300)})
    shift = (
        table["batch"].map({"a": 0, "b": 20, "c": -30, "d": 55}).to_numpy()[:, None]
        + table[["age"]].to_numpy()
    )
    return X + shift, Y - shift, table


def test_covariates_are_regressed_out_and_restored(tmp_path):
    X, Y, table = make_batch_effect_views(0, "abc")
    design = np.column_stack([table["age"], pd.get_dummies(table["batch"])])
    residuals = [view - design @ np.linalg.lstsq(design, view)[0] for view in (X, Y)]
    model = coview.LinearCCA(2, reg=0).fit(X, Y, covariates=table)
    reference = coview.LinearCCA(2, reg=0).fit(*residuals)
    np.testing.assert_allclose(
        model.transform(X, covariates=table), reference.transform(residuals[0]), atol=1e-8
    )
    np.testing.assert_allclose(
        model.predict(X, covariates=table), reference.predict(residuals[0]) + Y - residuals[1], atol=1e-7
    )
    dtype = export_onnx(model, tmp_path / "m.onnx")
    inputs = {"rows": X.astype(dtype), "covariates": design.astype(dtype)}
    (actual,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, inputs)
    np.testing.assert_allclose(actual, reference.transform(residuals[0]), atol=1e-3)
    with pytest.raises(ValueError, match="fitted with covariates"):
        model.transform(X)


def test_unseen_batch_is_centered_on_its_mean():
    X, Y, table = make_batch_effect_views(0, "abc")
    model = coview.LinearCCA(2).fit(X, Y, covariates=table)
    X, _, table = make_batch_effect_views(0, "ad")
    features = model.transform(X, covariates=table)
    assert np.abs(features[table["batch"] == "d"].mean(axis=0)).max() < 1e-8 and features.std() < 1.3


def test_anndata_columns_are_matched_by_name():
    X, Y = make_counts()
    cells = anndata.AnnData(
        sparse.csr_matrix(X), var=pd.DataFrame(index=[f"g{index}" for index in range(80)])
    )
    model = coview.LinearCCA(2, preprocess=Counts()).fit(cells, anndata.AnnData(Y))
    expected = coview.LinearCCA(2, preprocess=Counts()).fit_transform(X, Y)
    np.testing.assert_allclose(model.transform(cells[:, ::-1].copy()), expected, atol=1e-8)
    with pytest.warns(UserWarning, match="lacks 3 of the model's 80"):
        assert np.corrcoef(model.transform(cells[:, 3:])[:, 0], expected[:, 0])[0, 1] > 0.98
    with pytest.raises(ValueError, match="missing 'g0'"):
        model.transform(cells[:, 30:])
    with pytest.raises(ValueError, match="indexes of views"):
        model.fit(cells, anndata.AnnData(Y)[::-1])
