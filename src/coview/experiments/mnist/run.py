"""The protocol: fit without labels, select on the tuning split, and score the test split once."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from coview.datasets.mnist import noisy_mnist
from coview.datasets.noisy_digits import DigitPairs
from coview.estimators import make_model
from coview.evaluation.probes import LabeledData, clustering, svm_error
from coview.experiments.mnist import presets
from coview.experiments.mnist.presets import Preset, get_candidate_params
from coview.experiments.result_store import METHOD_TITLES, ResultStore, hash_settings, select_row_names
from coview.report.plots import plot_tsne
from coview.runtime.atomic import write_atomically
from coview.runtime.threads import get_blas_thread_count

Splits = Mapping[str, DigitPairs]
ROW_NAMES = ("raw", *METHOD_TITLES)
_TSNE_MAX_POINTS = 1500


def run_mnist(
    output: str | Path,
    data_dir: str | Path | None = None,
    *,
    preset: Preset = "quick",
    images: bool = False,
    seed: int = 0,
    only: Sequence[str] | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> ResultStore:
    """Run the experiment, or resume an earlier run in `output`, and plot the t-SNE embeddings.

    Args:
        output: The directory for the JSON results and the plot.
        data_dir: As in `noisy_mnist`.
        preset: "quick", "paper" or "best".
        images: Give the methods 28 x 28 images instead of the paper's 784 columns.
        seed: The models' `random_state`; it does not affect the pairs.
        only: The rows to run: "raw" or names of methods.
        progress: Called with a line of text as each row starts.
    """
    names = select_row_names(only, ROW_NAMES)
    splits = noisy_mnist(data_dir, seed=presets.PAIRS_SEED)
    stem = Path(output) / f"mnist-{preset}-{'images' if images else 'flat'}-seed{seed}"
    run = {"preset": preset, "images": images, "seed": seed, "pairs": presets.PAIRS_SEED}
    grids = hash_settings([get_candidate_params(name, preset, images) for name in METHOD_TITLES])
    store = ResultStore(stem.with_suffix(".json"), run | {"grids": grids})
    stem.mkdir(exist_ok=True)

    def compute_row(name: str) -> dict[str, Any]:
        progress(f"{get_row_title(name)}...")
        if name == "raw":
            return _evaluate_raw_pixels(splits, preset)
        row, features = evaluate_method(
            name, get_candidate_params(name, preset, images), splits, images, seed
        )
        with write_atomically(stem / f"{name}.npy") as path:
            np.save(path, features)
        return row

    for name in names:
        store.get_or_compute_row(name, compute_row)
    progress("t-SNE...")
    _save_tsne_figure(store, stem, splits["test"])
    return store


def get_row_title(name: str) -> str:
    return METHOD_TITLES.get(name, name)


def evaluate_method(
    method: str, candidates: Sequence[dict[str, Any]], splits: Splits, images: bool, seed: int
) -> tuple[dict[str, Any], np.ndarray]:
    """Return the scores and the test embeddings of the candidate with the lowest tuning error."""
    views = {name: split.get_views(flat=not images) for name, split in splits.items()}
    trials: list[dict[str, Any]] = []
    models = []
    for params in candidates:
        model = make_model(method, **{"n_components": presets.N_COMPONENTS, "random_state": seed} | params)
        started = time.perf_counter()
        model.fit(*views["train"])
        seconds = time.perf_counter() - started
        train, tune = ((model.transform(views[name][0]), splits[name].labels) for name in ("train", "tune"))
        tuning_error = svm_error(train, tune, tune).error
        trials.append({"params": params, "seconds": seconds, "tuning_error": tuning_error})
        models.append((model, train, tune))
    best = int(np.argmin([trial["tuning_error"] for trial in trials]))
    model, train, tune = models[best]
    features = model.transform(views["test"][0])
    scores = _compute_probe_scores(train, tune, (features, splits["test"].labels))
    row = trials[best] | scores | {"trials": trials}
    if len(model.encoded_views_) > 1:
        row["test_correlations"] = model.correlations(*views["test"]).tolist()
    return row, features


def _evaluate_raw_pixels(splits: Splits, preset: Preset) -> dict[str, Any]:
    data = {name: (split.get_views(flat=True)[0], split.labels) for name, split in splits.items()}
    pixels, labels = data["train"]
    labelled = slice(presets.QUICK_RAW_LABEL_COUNT if preset == "quick" else None)
    # On pixels the paper's plain hinge has a lower tuning error than the squared one, and is quicker.
    return _compute_probe_scores((pixels[labelled], labels[labelled]), data["tune"], data["test"], hinge=True)


def _compute_probe_scores(
    train: LabeledData, tune: LabeledData, test: LabeledData, hinge: bool = False
) -> dict[str, Any]:
    svm = svm_error(train, tune, test, hinge=hinge, n_jobs=get_blas_thread_count())
    clusters = clustering(*test, tune=tune)
    return {
        "error": svm.error,
        "tuning_error": svm.tuning_error,
        "C": svm.C,
        "n_labels": np.size(train[1]),
        "clustering_accuracy": clusters.accuracy,
        "nmi": clusters.nmi,
        "n_neighbors": clusters.n_neighbors,
    }


def _save_tsne_figure(store: ResultStore, stem: Path, test: DigitPairs) -> None:
    names = [name for name in ROW_NAMES if name in store.rows]
    n_columns = 3 if len(names) > 8 else min(len(names), 4)
    n_rows = math.ceil(len(names) / n_columns)
    figure = Figure(figsize=(3 * n_columns + 0.8, 3.1 * n_rows), layout="constrained")
    for position, name in enumerate(names, 1):
        features = test.rotated if name == "raw" else np.load(stem / f"{name}.npy")
        ax = figure.add_subplot(n_rows, n_columns, position)
        plot_tsne(features, test.labels, ax=ax, max_points=_TSNE_MAX_POINTS, legend=position == n_columns)
        ax.set_title(f"{get_row_title(name)}: {store.rows[name]['error']:.1%} error")
    with write_atomically(stem.with_suffix(".png")) as path:
        figure.savefig(path, dpi=100)
