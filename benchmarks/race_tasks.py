"""The tasks of the races. Only the two on digits were used to tune the deep methods' defaults."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coview.datasets.mnist import noisy_mnist
from coview.datasets.noisy_digits import pair_digits
from coview.evaluation.probes import svm_error

_MAX_LABELS = 10_000
_CLASS_COUNT = 10
_WINDOW_WIDTH = 7


@dataclass(frozen=True)
class Split:
    """Two views, and a class for each row, which is negative for rows that the probe excludes."""

    X: np.ndarray
    Y: np.ndarray
    labels: np.ndarray

    def get_probe_data(self, transform):
        rows = np.flatnonzero(self.labels >= 0)[:_MAX_LABELS]
        return transform(self.X[rows]), self.labels[rows]


def compute_svm_errors(splits, transform):
    """A linear SVM's error in percent on the tuning and the test split, from view 0's features."""
    result = svm_error(*(split.get_probe_data(transform) for split in splits))
    return {"tuning_error": 100 * result.tuning_error, "error": 100 * result.error}


def load_noisy_digits(directory):
    return [Split(*pairs.get_views(flat=True), pairs.labels) for pairs in noisy_mnist(directory).values()]


def load_noisy_clothes(directory):
    """Fashion-MNIST (Xiao, Rasul and Vollgraf), paired as noisy MNIST is, as images."""
    rng = np.random.default_rng(0)
    paired = (pair_digits(*part, rng) for part in _load_images(Path(directory) / "fashion-mnist", 8000))
    return [Split(*pairs.get_views(flat=False), pairs.labels) for pairs in paired]


def load_digit_halves(directory):
    """The left and the right half of each digit, as in Andrew et al. (2013)."""
    return _load_image_halves(Path(directory) / "mnist", axis=2)


def load_clothes_halves(directory):
    """The upper and the lower half of each image of Fashion-MNIST."""
    return _load_image_halves(Path(directory) / "fashion-mnist", axis=1)


def load_speech_frames(directory):
    """Windows of sound and of articulation, split by utterance; the classes are the commonest phones."""
    stored = np.load(Path(directory) / "speech/stem_e2va_frames.npz")
    rng = np.random.default_rng(0)
    offsets, phones = stored["offsets"], stored["phone"].astype(int)
    labels = np.where(np.isin(phones, np.argsort(-np.bincount(phones))[:_CLASS_COUNT]), phones, -1)
    views = [stored[name].astype(np.float32) for name in ("mfcc", "ema")]
    splits = []
    for split_index, utterances in enumerate(np.split(rng.permutation(len(offsets) - 1), [225, 275])):
        starts = np.concatenate([np.arange(offsets[i], offsets[i + 1] - _WINDOW_WIDTH) for i in utterances])
        starts = starts if split_index else rng.choice(starts, 20_000, replace=False)
        windows = (
            view[starts[:, None] + np.arange(_WINDOW_WIDTH)].reshape(len(starts), -1) for view in views
        )
        splits.append(Split(*windows, labels[starts + _WINDOW_WIDTH // 2]))
    return splits


def _load_image_halves(directory, axis):
    return [
        Split(*(half.reshape(len(labels), -1) for half in np.split(images, 2, axis)), labels)
        for images, labels in _load_images(directory, 20_000)
    ]


def _load_images(directory, n_training):
    def read_split(part):
        pixels, labels = (
            np.frombuffer(gzip.decompress((directory / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8)
            for kind in ("images-idx3", "labels-idx1")
        )
        return pixels[16:].reshape(-1, 28, 28) / np.float32(255), labels[8:].astype(int)

    images, labels = read_split("train")
    return [
        *((images[rows], labels[rows]) for rows in (slice(n_training), slice(-10_000, None))),
        read_split("t10k"),
    ]


#: Each task's reader, and what it needs in the data directory.
TASKS = {
    "noisy digits": (load_noisy_digits, "mnist"),
    "noisy clothes": (load_noisy_clothes, "fashion-mnist"),
    "digit halves": (load_digit_halves, "mnist"),
    "clothes halves": (load_clothes_halves, "fashion-mnist"),
    "speech frames": (load_speech_frames, "speech"),
}
