"""Independent components on planted factors, beside cca-zoo; and both additions on noisy MNIST."""

from importlib.util import find_spec

import numpy as np
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

import coview
from benchmarks.accuracy import SEEDS, evaluate_params
from coview.datasets.planted import planted_factors

PROFILES = [(0.99, 0.9, 0.8), (0.95, 0.95, 0.6), (0.99, 0.95, 0.85, 0.7, 0.55), (0.9, 0.8, 0.7, 0.6, 0.5)]
ROWS = 10_000
TEST_ROWS = 3000


def score_weakest_factor(bench, method):
    """For each profile and seed, the lowest held-out R^2 of a factor from a linear map of the embedding."""
    results = {}
    for profile in PROFILES:
        for seed in SEEDS:
            X, Y, factors = planted_factors(profile, ROWS + TEST_ROWS, seed)
            embedding = fit_encoder(bench, method, len(profile), X[:ROWS], Y[:ROWS], seed)(X)
            errors = (
                LinearRegression().fit(embedding[:ROWS], factors[:ROWS]).predict(embedding[ROWS:])
                - factors[ROWS:]
            )
            lowest = (1 - (errors**2).mean(axis=0) / factors[ROWS:].var(axis=0)).min()
            results.setdefault(str(profile), []).append(round(float(lowest), 3))
    return results


def fit_encoder(bench, method, k, X, Y, seed):
    if isinstance(method, dict):
        return coview.DCCA(k, random_state=seed, device=bench.device, **method).fit(X, Y).transform
    import torch

    from benchmarks import cca_zoo_training
    from coview.nn import MLP

    torch.manual_seed(seed)
    views = [view.astype(np.float32) for view in (X, Y)]
    encoders = [MLP(20, k, (128, 64, 32)) for _ in views]
    model = cca_zoo_training.train_model(
        method, encoders, views, n_components=k, epochs=34, batch_size=256, peak_rate=8e-3
    )
    return lambda rows: cca_zoo_training.encode_rows(model, rows.astype(np.float32))


def evaluate_private_embedding(bench):
    from matplotlib.figure import Figure

    from coview.datasets.mnist import noisy_mnist

    splits = noisy_mnist(bench.data_dir)
    model = coview.DCCAE(10, n_private=4, random_state=0, device=bench.device)
    model.fit(*splits["train"].get_views(flat=True))
    tune, test = (splits[name].get_views(flat=True)[0] for name in ("tune", "test"))
    angles = splits["test"].angles
    angle_scores = {}
    for name, transform in (("shared", model.transform), ("private", model.transform_private)):
        regressor = KNeighborsRegressor(20).fit(transform(tune), splits["tune"].angles)
        angle_scores[f"angle_r2_{name}"] = regressor.score(transform(test), angles)
    digits = [np.flatnonzero(splits["test"].labels == digit)[0] for digit in range(10)]
    style_indices = [np.abs(angles - angle).argmin() for angle in np.radians([-40, -20, 0, 20, 40])]
    grid = [np.vstack([np.zeros(784), test[digits]])]
    for style_index in style_indices:
        private = model.transform_private(test[[style_index] * 10])
        grid.append(np.vstack([test[style_index], model.restyle(test[digits], private)]))
    figure = Figure(figsize=(6.6, 3.6))
    ax = figure.add_axes((0, 0, 1, 1))
    ax.imshow(
        np.reshape(grid, (6, 11, 28, 28)).swapaxes(1, 2).reshape(168, 308), cmap="gray_r", vmin=0, vmax=1
    )
    ax.axhline(27.5)
    ax.axvline(27.5)
    ax.set_axis_off()
    figure.savefig(bench.output_directory / "private-codes.png", dpi=100)
    return angle_scores | bench.compute_svm_errors(model.transform)


def main(bench):
    bench.run("planted, independence", score_weakest_factor, {"independence": True})
    bench.run("planted, default DCCA", score_weakest_factor, {})
    bench.run("planted, correlations alone", score_weakest_factor, {"solver": "ey"})
    bench.run("planted, contrastive solver alone", score_weakest_factor, {"solver": "contrastive"})
    if find_spec("cca_zoo") and find_spec("lightning"):
        for method in ("DCCA", "BarlowTwins", "VICReg"):
            bench.run(f"planted, peer {method}", score_weakest_factor, method)
    bench.run("digits, independence", evaluate_params, "dcca", False, {"independence": True}, 0)
    bench.run("digits, private code", evaluate_private_embedding)
