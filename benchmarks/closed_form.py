"""Linear and kernel CCA beside cca-zoo, on noisy MNIST. Quality is the held-out total correlation."""

from importlib.util import find_spec
from unittest import mock

import numpy as np

import coview
from benchmarks.ceilings import compute_ceiling_fraction
from benchmarks.harness import measure_fastest
from coview.linalg.moments import compute_column_correlations

# The two libraries solve the same problem: unscaled pixels, one bandwidth, and equivalent ridges.
RIDGE = 0.1
KERNEL_RIDGE = 3e-5
GAMMA = 0.012
RANK = 2000
REPEATS = 3


def to_shrinkage(ridge):
    """cca-zoo's (1 - c) C + c I is proportional to C + ridge I."""
    return ridge / (1 + ridge)


def score_held_out(bench, transform_views):
    X, Y, _ = bench.load_mnist("test")
    return {"held_out_total": float(compute_column_correlations(*transform_views([X, Y])).sum())}


def fit_coview(bench, class_name, precision, rows, operations, repeats, **params):
    X, Y = (view[:rows] for view in bench.load_mnist("train", dtype=precision)[:2])
    model = getattr(coview, class_name)(10, scale=False, random_state=0, device=bench.device, **params)
    _, measurement = measure_fastest(lambda: model.fit(X, Y), repeats)
    result = measurement | score_held_out(
        bench, lambda views: [model.transform(views[0]), model.transform(views[1], 1)]
    )
    if class_name == "KernelCCA" and rows > RANK:
        result |= bench.compute_svm_errors(model.transform)
    if operations:
        result |= compute_ceiling_fraction(bench, precision, operations, measurement["seconds"])
    return result


def fit_cca_zoo_linear(bench, precision):
    from cca_zoo.linear import RidgeCCA

    views = list(bench.load_mnist("train", dtype=precision)[:2])
    model, measurement = measure_fastest(
        lambda: RidgeCCA(10, shrinkage=to_shrinkage(RIDGE)).fit(views), REPEATS
    )
    return measurement | score_held_out(bench, model.transform)


def fit_cca_zoo_nystroem(bench):
    from cca_zoo.linear import RidgeCCA
    from sklearn.kernel_approximation import Nystroem

    views = bench.load_mnist("train")[:2]
    feature_maps = [Nystroem(gamma=GAMMA, n_components=RANK, random_state=seed) for seed in (0, 1)]
    model = RidgeCCA(10, shrinkage=to_shrinkage(KERNEL_RIDGE))
    _, measurement = measure_fastest(
        lambda: model.fit(
            [feature_map.fit_transform(view) for feature_map, view in zip(feature_maps, views, strict=True)]
        )
    )

    def transform_views(inputs):
        return model.transform(
            [feature_map.transform(view) for feature_map, view in zip(feature_maps, inputs, strict=True)]
        )

    return (
        measurement
        | score_held_out(bench, transform_views)
        | bench.compute_svm_errors(lambda rows: transform_views([rows, rows])[0])
    )


def fit_default_kernel(bench):
    """Include the bandwidth search and the ridge search."""
    X, Y, _ = bench.load_mnist("train")
    model = coview.KernelCCA(10, random_state=0, device=bench.device)
    return measure_fastest(lambda: model.fit(X, Y))[1] | bench.compute_svm_errors(model.transform)


def fit_cca_zoo_exact(bench, importances):
    from cca_zoo.nonparametric import KCCA

    views = [view[:2000] for view in bench.load_mnist("train", dtype=np.float64)[:2]]
    model = KCCA(10, kernel="rbf", gamma=GAMMA, shrinkage=to_shrinkage(25 * KERNEL_RIDGE))
    skip = mock.patch.object(KCCA, "_feature_importances", lambda self, views: [np.ones(784)] * 2)
    if not importances:
        skip.start()
    _, measurement = measure_fastest(lambda: model.fit(views))
    return measurement | score_held_out(bench, model.transform)


def measure_ridge_search(bench, rows):
    """The automatic choice among 20 ridges, against a fit with a given ridge on each of 5 folds."""
    X, Y = (view[:rows] for view in bench.load_mnist("train", dtype=np.float64)[:2])
    _, measurement = measure_fastest(lambda: coview.LinearCCA(10).fit(X, Y), 2)
    _, fold = measure_fastest(lambda: coview.LinearCCA(10, reg=RIDGE).fit(X[rows // 5 :], Y[rows // 5 :]), 3)
    return measurement | {
        "one_fold_seconds": fold["seconds"],
        "of_five_fits": measurement["seconds"] / (5 * fold["seconds"]),
    }


def main(bench):
    has_cca_zoo = find_spec("cca_zoo") is not None
    n = 50_000
    for precision in ("float64", "float32"):
        bench.run(
            f"linear {precision}", fit_coview, "LinearCCA", precision, n, n * 1568**2, REPEATS, reg=RIDGE
        )
        if has_cca_zoo:
            bench.run(f"linear {precision}, peer", fit_cca_zoo_linear, precision)
    operations = n * ((2 * RANK) ** 2 + 4 * 784 * RANK)
    bench.run(
        "nystroem",
        fit_coview,
        "KernelCCA",
        "float32",
        n,
        operations,
        1,
        reg=KERNEL_RIDGE,
        gamma=GAMMA,
        rank=RANK,
    )
    bench.run("nystroem, defaults", fit_default_kernel)
    exact = {"reg": 25 * KERNEL_RIDGE, "gamma": GAMMA, "approximation": "exact"}
    bench.run("exact kernel", fit_coview, "KernelCCA", "float64", 2000, 0, 1, **exact)
    if has_cca_zoo:
        bench.run("nystroem, peer", fit_cca_zoo_nystroem)
        bench.run("exact kernel, peer without importances", fit_cca_zoo_exact, False)
        bench.run("exact kernel, peer", fit_cca_zoo_exact, True)
    for rows in (n, 2000):
        bench.run(f"ridge search, {rows} rows", measure_ridge_search, rows)
