"""The mean held-out correlation under defaults, on small tables that they were not tuned on."""

import numpy as np
from sklearn.datasets import load_diabetes, load_iris

import coview
from benchmarks.accuracy import SEEDS
from benchmarks.harness import make_correlated_views

ESTIMATORS = (coview.LinearCCA, coview.KernelCCA, coview.DCCA, coview.AutoCCA)


def make_column_splitter(load, split_index):
    return lambda n, rng: np.hsplit(rng.permutation(load().data), [split_index])


def make_mixture_generator(widths):
    return lambda n, rng: make_correlated_views(n + 2000, widths, int(rng.integers(100)))


def make_product_views(n, rng):
    """Each column of view 1 is a noisy product of two columns of view 0."""
    X = rng.normal(size=(n + 2000, 8))
    return X, X[:, :3] * X[:, 3:6] + 0.5 * rng.normal(size=(len(X), 3))


#: The view generator, the training row count and the component count.
TASKS = {
    "iris": (make_column_splitter(load_iris, 2), 75, 1),
    "diabetes": (make_column_splitter(load_diabetes, 4), 220, 2),
    "linear, 50 rows": (make_mixture_generator((12, 9)), 50, 3),
    "linear, 500 rows": (make_mixture_generator((12, 9)), 500, 3),
    "linear, 5000 rows": (make_mixture_generator((12, 9)), 5000, 3),
    "linear, wide": (make_mixture_generator((5000, 800)), 100, 5),
    "products, 300 rows": (make_product_views, 300, 3),
    "products, 3000 rows": (make_product_views, 3000, 3),
}


def score_held_out(bench, task):
    make_views, n, k = TASKS[task]
    scores = {estimator_class.__name__: 0.0 for estimator_class in ESTIMATORS}
    for seed in SEEDS:
        X, Y = make_views(n, np.random.default_rng(seed))
        for estimator_class in ESTIMATORS:
            model = estimator_class(k, random_state=seed, device=bench.device).fit(X[:n], Y[:n])
            scores[estimator_class.__name__] += model.score(X[n:], Y[n:]) / (k * len(SEEDS))
    return scores


def main(bench):
    for task in TASKS:
        bench.run(f"tables, {task}", score_held_out, task)
