"""The time to a tuned cca-zoo's quality. Each library gets the same number of tuning trials."""

import time
from pathlib import Path

import numpy as np

import coview
from benchmarks.race_tasks import TASKS, compute_svm_errors

SEEDS = (0, 1, 2)
EPOCH_COUNTS = (1, 2, 4, 8, 16)
TRIAL_EPOCHS = 4
N_COMPONENTS = 10
# Hidden layer sizes for tables, and convolution channels for images.
NARROW = ((256, 128, 64), 8)
WIDE = ((512, 256, 128, 64), 16)
CANDIDATES = {
    "coview": [{}, {"size": NARROW}, {"batch_size": 128}, {"size": NARROW, "batch_size": 128}],
    "cca-zoo": [
        {"size": WIDE},
        {"size": WIDE, "peak_rate": 8e-3},
        {"size": NARROW, "peak_rate": 8e-3},
        {"size": WIDE, "peak_rate": 8e-3, "dropout": 0.2},
    ],
}


def fit_coview(bench, train, epochs, seed, size=None, **params):
    if size is not None:
        params |= {"hidden_layer_sizes": size[0]} if train.X.ndim == 2 else {"conv_channels": size[1]}
    model = coview.DCCA(N_COMPONENTS, max_epochs=epochs, random_state=seed, device=bench.device, **params)
    started = time.perf_counter()
    model.fit(train.X, train.Y)
    return time.perf_counter() - started, model.transform


def fit_cca_zoo(bench, train, epochs, seed, size, peak_rate=None, dropout=0):
    """Its scaling and its last CCA are not timed; coview's are."""
    import torch

    from benchmarks import cca_zoo_training
    from coview.nn import MLP, ConvEncoder

    def standardize(rows, reference):
        if reference.ndim == 3:
            return ((rows - reference.mean()) / reference.std())[:, None]
        std = reference.std(axis=0)
        # The floor keeps nearly constant border pixels from being amplified.
        return (rows - reference.mean(axis=0)) / np.maximum(std, np.median(std[std > 0]))

    def make_encoder(view):
        if view.ndim == 2:
            network = MLP(view.shape[1], N_COMPONENTS, size[0])
        else:
            network = ConvEncoder(view.shape[1:], N_COMPONENTS, size[1], hidden=(4 * size[1],))
        return torch.nn.Sequential(torch.nn.Dropout(dropout), network)

    torch.manual_seed(seed)
    views = [standardize(view, view) for view in (train.X, train.Y)]
    settings = {"batch_size": 128 if len(train.X) < 10_000 else 256, "peak_rate": peak_rate, "tuned": True}
    started = time.perf_counter()
    model = cca_zoo_training.train_model(
        "DCCAEY", list(map(make_encoder, views)), views, epochs=epochs, device=bench.device, **settings
    )
    seconds = time.perf_counter() - started
    transform = cca_zoo_training.make_canonical_transform(model.cpu(), views)
    return seconds, lambda rows: transform(standardize(rows, train.X))


def interpolate_at_target(curve, target):
    """Seconds and test error where the tuning error first meets the target, by interpolation."""
    reached = next((index for index, point in enumerate(curve) if point["tuning_error"] <= target), None)
    if reached is None:
        return {"seconds": np.inf, "error": curve[-1]["error"]}
    before, after = curve[max(reached - 1, 0)], curve[reached]
    gain = before["tuning_error"] - after["tuning_error"]
    fraction = (before["tuning_error"] - target) / gain if gain else 1
    seconds = before["seconds"] ** (1 - fraction) * after["seconds"] ** fraction
    return {"seconds": seconds, "error": before["error"] + fraction * (after["error"] - before["error"])}


def run_race(bench, task):
    splits = TASKS[task][0](bench.data_dir)
    fits = {"coview": fit_coview, "cca-zoo": fit_cca_zoo}

    def run_trial(library, settings, epochs, seed=0):
        seconds, transform = fits[library](bench, splits[0], epochs, seed, **settings)
        return {"epochs": epochs, "seconds": seconds} | compute_svm_errors(splits, transform)

    def compute_curves(library, settings, target_error=0.0):
        points = [[] for _ in SEEDS]
        for seed, curve in zip(SEEDS, points, strict=True):
            for epochs in EPOCH_COUNTS:
                curve.append(run_trial(library, settings, epochs, seed))
                if curve[-1]["tuning_error"] <= target_error:
                    break
        return points

    # These trials also import each library, which keeps the imports out of the timed fits.
    chosen = {}
    for library, candidates in CANDIDATES.items():
        tuning_errors = [
            run_trial(library, settings, TRIAL_EPOCHS)["tuning_error"] for settings in candidates
        ]
        chosen[library] = candidates[np.argmin(tuning_errors)]
    runs = {"cca-zoo, tuned": compute_curves("cca-zoo", chosen["cca-zoo"])}
    # The lowest error that cca-zoo reaches with every seed.
    target = max(min(point["tuning_error"] for point in curve) for curve in runs["cca-zoo, tuned"])
    runs["coview, defaults"] = default_curves = compute_curves("coview", {}, target)
    runs["coview, tuned"] = (
        compute_curves("coview", chosen["coview"], target) if chosen["coview"] else default_curves
    )
    result = {"target": target, "chosen": chosen, "whole default fit": run_trial("coview", {}, "auto")}
    for name, seed_curves in runs.items():
        results = [interpolate_at_target(curve, target) for curve in seed_curves]
        result[name] = {key: float(np.median([metrics[key] for metrics in results])) for key in results[0]}
    return result | {"curves": runs}


def main(bench):
    for task, (_, subdirectory) in TASKS.items():
        if bench.data_dir and (Path(bench.data_dir) / subdirectory).exists():
            bench.run(f"race on {task}", run_race, task)
        else:
            print(f"Skipped {task}: --data-dir must hold {subdirectory}/")
