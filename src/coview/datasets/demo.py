"""Small data for trying coview without a download: noisy digits, and two simulated tables."""

from dataclasses import dataclass

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from coview.datasets.noisy_digits import DigitPairs, pair_digits

# Per column: the mean, the standard deviation, and the loadings on two latent factors.
_BLOOD_COLUMNS = {
    "glucose": (5.6, 0.8, 0.85, 0.0),
    "insulin": (70, 18, 0.8, 0.1),
    "triglycerides": (1.6, 0.4, 0.7, 0.1),
    "hdl": (1.4, 0.3, -0.6, -0.2),
    "crp": (3.5, 0.9, 0.1, 0.8),
    "white_cells": (7.0, 1.5, 0.0, 0.75),
    "sodium": (140, 2.2, 0.0, 0.0),
}
_EXAM_COLUMNS = {
    "bmi": (27, 4, 0.85, 0.0),
    "waist": (94, 12, 0.85, 0.1),
    "systolic": (128, 14, 0.55, 0.2),
    "temperature": (36.9, 0.4, 0.0, 0.8),
    "pulse": (74, 10, 0.2, 0.7),
    "height": (171, 9, 0.0, 0.0),
}


@dataclass(frozen=True)
class ExampleTable:
    """The rows of one example file."""

    ids: list[str]
    columns: list[str]
    values: np.ndarray


def make_demo_digits(repeats: int = 8, seed: int = 0) -> tuple[DigitPairs, DigitPairs]:
    """Training and test pairs of scikit-learn's 8 x 8 digits; the two sets share no image.

    Each training image appears `repeats` times, at different angles and paired with different images.
    """
    digits = load_digits()
    images = digits.images / 16
    labels = digits.target
    train, test = train_test_split(np.arange(len(labels)), test_size=0.3, stratify=labels, random_state=seed)
    rng = np.random.default_rng(seed)
    train = rng.permutation(np.tile(train, repeats))
    return pair_digits(images[train], labels[train], rng), pair_digits(images[test], labels[test], rng)


def make_example_tables(
    seed: int = 0, patient_count: int = 200
) -> tuple[ExampleTable, ExampleTable, dict[str, str]]:
    """Simulate blood tests and examinations that share two factors, and each patient's diagnosis.

    Like real exports, the tables have different row orders, and each has missing rows and missing values.
    """
    rng = np.random.default_rng(seed)
    ids = np.array([f"{number:05}" for number in range(1, patient_count + 1)])
    classes = rng.integers(3, size=patient_count)
    class_means = np.array([[-0.6, -0.6], [1.2, -0.6], [-0.6, 1.2]])
    factors = class_means[classes] + rng.normal(0, 0.5, (patient_count, 2))

    def make_table(columns: dict[str, tuple[float, float, float, float]], missing_count: int) -> ExampleTable:
        mean, std, *loadings = np.array(list(columns.values())).T
        noise_std = np.sqrt(1 - np.square(loadings).sum(axis=0))
        noise = rng.standard_normal((patient_count, len(columns))) * noise_std
        rows = rng.permutation(patient_count)[missing_count:]
        values = (mean + std * (factors @ loadings + noise)).round(2)[rows]
        values.flat[rng.choice(values.size, missing_count, replace=False)] = np.nan
        return ExampleTable(ids[rows].tolist(), list(columns), values)

    class_names = np.array(["healthy", "metabolic", "infection"])[classes]
    diagnoses = dict(zip(ids.tolist(), class_names.tolist(), strict=True))
    return make_table(_BLOOD_COLUMNS, 3), make_table(_EXAM_COLUMNS, 2), diagnoses
