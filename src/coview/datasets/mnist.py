"""MNIST (LeCun, Cortes and Burges) and the paper's noisy two-view version of it."""

import gzip
from pathlib import Path

import numpy as np
import pooch

from coview.datasets.noisy_digits import DigitPairs, pair_digits

MIRROR_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
CHECKSUMS = {
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
}
_TUNING_PAIR_COUNT = 10_000


def noisy_mnist(data_dir: str | Path | None = None, *, seed: int = 0) -> dict[str, DigitPairs]:
    """The "train" (50,000), "tune" and "test" (10,000 each) pairs; each split is paired within itself.

    Args:
        data_dir: A directory with MNIST's four `.gz` files, or its parent if it is called `mnist`.
            Without it they are downloaded once to the user's cache.
        seed: Fixes the rotations, the pairing and the noise.
    """
    images, labels = _read_split("train", data_dir)
    parts = {
        "train": (images[:-_TUNING_PAIR_COUNT], labels[:-_TUNING_PAIR_COUNT]),
        "tune": (images[-_TUNING_PAIR_COUNT:], labels[-_TUNING_PAIR_COUNT:]),
        "test": _read_split("t10k", data_dir),
    }
    rng = np.random.default_rng(seed)
    return {name: pair_digits(*part, rng) for name, part in parts.items()}


def _read_split(split: str, data_dir: str | Path | None) -> tuple[np.ndarray, np.ndarray]:
    def read_idx(kind: str, header_size: int) -> np.ndarray:
        name = f"{split}-{kind}-ubyte.gz"
        path = _download_file(name) if data_dir is None else _find_local_file(name, Path(data_dir))
        # The checksums fix the files' contents, so their IDX headers need no parsing.
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_size)

    images = read_idx("images-idx3", 16).reshape(-1, 28, 28)
    return images / np.float32(255), read_idx("labels-idx1", 8).astype(np.intp)


def _download_file(name: str) -> Path:
    try:
        return Path(pooch.retrieve(MIRROR_URL + name, CHECKSUMS[name], name, pooch.os_cache("coview")))
    except OSError as error:
        raise OSError(
            f"Could not download {MIRROR_URL}{name} ({type(error).__name__}). "
            "Put MNIST's four .gz files in a directory and pass it as --data-dir."
        ) from error


def _find_local_file(name: str, directory: Path) -> Path:
    path = directory / "mnist" / name if (directory / "mnist").is_dir() else directory / name
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; the directory must hold {', '.join(CHECKSUMS)}.")
    if pooch.file_hash(str(path)) != CHECKSUMS[name]:
        raise ValueError(f"{path} is not MNIST's original file: its SHA-256 checksum differs.")
    return path
