"""Downstream analyses: subtypes, clusters, incomplete samples and stable features."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score

import coview
from benchmarks import real_baselines, real_tasks
from coview.evaluation import select_model
from coview.evaluation.probes import compute_clustering_accuracy
from coview.evaluation.stability import stability

SEEDS = range(5)


def classify_subtypes(bench):
    """The test tumours have no protein."""
    stored = np.load(Path(bench.data_dir) / "tables" / "breast_tcga.npz")
    X, *others = (stored[f"{name}_train"] for name in ("mrna", "mirna", "protein"))
    model = select_model(X, coview.Views(*others), outcome=stored["subtype_train"]).model
    is_correct = model.predict_outcome(stored["mrna_test"], stored["mirna_test"]) == stored["subtype_test"]
    return {
        "right": int(is_correct.sum()),
        "of": len(is_correct),
        "expected_error": model.outcome_errors_[0, 1],
    }


def cluster_scenes(bench, seed, incomplete_fraction):
    """A fraction `incomplete_fraction` of the images has only one of the two views."""
    X, Y, labels, _ = real_tasks.load_task(bench.data_dir, real_tasks.TASKS["scene15"])
    rows = np.random.default_rng(seed).permutation(len(X))[: round(incomplete_fraction * len(X))]
    X[rows[::2]], Y[rows[1::2]] = np.nan, np.nan
    joint = select_model(X, Y, random_state=seed).model.transform_joint(X, Y)
    clusters = KMeans(len(set(labels)), n_init=10, random_state=seed).fit_predict(joint)
    return {
        "accuracy": 100 * compute_clustering_accuracy(labels, clusters),
        "nmi": 100 * normalized_mutual_info_score(labels, clusters),
    }


def make_incomplete_views(seed, n=300, widths=(200, 100, 50), noise=4.0):
    """Three views of four factors. Each view is absent for a different fifth of the rows."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(n, 4))
    weights = [rng.normal(size=(4, width)) * [[1], [0.8], [0.6], [0.4]] for width in widths]
    views = [factors @ matrix + noise * rng.normal(size=(n, matrix.shape[1])) for matrix in weights]
    for view, rows in zip(views, np.array_split(rng.permutation(n), 5), strict=False):
        view[rows] = np.nan
    return views, factors


def compute_factor_r2(embedding, factors):
    """The factors' mean R^2 from a linear map of an embedding."""
    design = np.column_stack([embedding, np.ones(len(embedding))])
    errors = factors - design @ np.linalg.lstsq(design, factors)[0]
    return float(np.mean(1 - errors.var(axis=0) / factors.var(axis=0)))


def evaluate_incomplete_views(bench, noise):
    runs = []
    for seed in SEEDS:
        views, factors = make_incomplete_views(seed, noise=noise)
        is_complete = ~np.isnan(np.hstack(views)).any(axis=1)
        scores = {}
        for name, rows in (("all samples", slice(None)), ("complete samples", is_complete)):
            X, *others = (view[rows] for view in views)
            model = select_model(X, coview.Views(*others), n_components=4).model
            scores[name] = compute_factor_r2(model.transform_joint(*views), factors)
        if find_spec("mofapy2"):
            _, embedding = real_baselines.fit_mofa([view.copy() for view in views], 4, seed)
            scores["MOFA+"] = compute_factor_r2(embedding, factors)
        runs.append(scores)
    return {name: float(np.mean([run[name] for run in runs])) for name in runs[0]}


def make_planted_support(seed, strength, n=200, widths=(2000, 50)):
    """The first ten columns of each view follow one factor."""
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(n, 1))
    views = [rng.normal(size=(n, width)) for width in widths]
    for view in views:
        view[:, :10] += strength * factor * rng.choice([-1, 1], 10)
    return views


def evaluate_support(bench, strength, n_nonzero):
    counts = []
    for seed in SEEDS:
        X, Y = make_planted_support(seed, strength)
        model = coview.LinearCCA(1, n_nonzero=n_nonzero).fit(X, Y)
        stable = stability(model, X, Y).stable[0][:, 0]
        counts.append([int(stable[:10].sum()), int(stable[10:].sum())])
    return dict(zip(("true", "false"), np.transpose(counts).tolist(), strict=True))


def main(bench):
    if bench.data_dir is None:
        raise SystemExit("The analysis suite needs --data-dir; docs/real-data.md lists its files.")
    bench.run("subtypes", classify_subtypes)
    for seed in SEEDS:
        for incomplete_fraction in (0, 0.5):
            bench.run(
                f"scenes, {incomplete_fraction:.0%} incomplete, seed {seed}",
                cluster_scenes,
                seed,
                incomplete_fraction,
            )
    for noise in (2.0, 4.0):
        bench.run(f"incomplete blocks, noise {noise:g}", evaluate_incomplete_views, noise)
    for strength in (1.0, 0.7, 0.0):
        for n_nonzero in ("auto", None):
            bench.run(
                f"support, strength {strength:g}, n_nonzero {n_nonzero}",
                evaluate_support,
                strength,
                n_nonzero,
            )
