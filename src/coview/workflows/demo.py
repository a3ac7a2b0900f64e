"""Feature learning on the bundled digits, and example tables."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.figure import Figure

from coview.datasets.demo import make_demo_digits, make_example_tables
from coview.datasets.noisy_digits import DigitPairs
from coview.estimators import make_model
from coview.estimators.storage import load
from coview.evaluation.probes import clustering, svm_error
from coview.io.writing import write_frames
from coview.report.plots import plot_tsne
from coview.runtime.atomic import write_atomically

_LABELED_ROW_COUNT = 1000


def run_digits_demo(
    directory: Path, max_epochs: int | None, report: Callable[[str], object]
) -> dict[str, tuple[int, float, float]]:
    """Save a model and a figure. Returns each feature set's width, SVM error and clustering accuracy."""
    train, test = make_demo_digits()
    report(f"Training DCCA on {len(train.labels):,} pairs: a rotated and a noisy digit of one class")
    model = make_model("dcca", n_components=10, random_state=0)
    model.set_params(max_epochs=max_epochs or model.max_epochs)
    model.fit(*train.get_views(flat=True)).save(directory / "digits.coview")
    model = load(directory / "digits.coview")

    report(f"Embedding the rotated view of {len(test.labels)} test digits")
    pixels = [split.get_views(flat=True)[0] for split in (train, test)]
    features = {"raw pixels": pixels, "learned features": [model.transform(split) for split in pixels]}
    subsets = (slice(_LABELED_ROW_COUNT), slice(-_LABELED_ROW_COUNT // 2, None))
    metrics = {}
    for name, (train_rows, test_rows) in features.items():
        labeled, validation = ((train_rows[subset], train.labels[subset]) for subset in subsets)
        error = svm_error(labeled, validation, (test_rows, test.labels)).error
        metrics[name] = (test_rows.shape[1], error, clustering(test_rows, test.labels).accuracy)
    _save_figure(directory / "digits.png", test, {name: splits[1] for name, splits in features.items()})
    return metrics


def write_example_tables(directory: Path) -> None:
    blood, exam, diagnoses = make_example_tables()
    for name, table in {"blood": blood, "exam": exam}.items():
        numbers = pl.DataFrame(table.values, schema=table.columns, orient="row").fill_nan(None)
        write_frames(directory / f"{name}.csv", [numbers.insert_column(0, pl.Series("patient", table.ids))])
    labels = pl.DataFrame({"patient": list(diagnoses), "diagnosis": list(diagnoses.values())})
    write_frames(directory / "labels.csv", [labels])


def _save_figure(path: Path, digits: DigitPairs, features: dict[str, np.ndarray]) -> None:
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    top, bottom = figure.subplots(2, 2, height_ratios=[1, 6])
    example_indices = np.unique(digits.labels, return_index=True)[1]
    views = {"view 0: rotated": digits.rotated, "view 1: noisy, used in training only": digits.noisy}
    for ax, (title, images) in zip(top, views.items(), strict=True):
        ax.imshow(np.hstack([np.pad(image, 1) for image in images[example_indices]]), cmap="gray_r")
        ax.set_title(title)
        ax.set_axis_off()
    for ax, (name, points) in zip(bottom, features.items(), strict=True):
        plot_tsne(points, digits.labels, ax=ax, legend=ax is bottom[-1])
        ax.set_title(f"t-SNE of view 0's {name}")
    with write_atomically(path) as temp_path:
        figure.savefig(temp_path, dpi=130)
