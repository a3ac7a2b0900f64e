"""The paper's two views of a digit: one rotated, and another of the same class under noise."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

_ROTATION_BATCH_SIZE = 5000


@dataclass(frozen=True)
class DigitPairs:
    """Two views shaped (n, height, width) with pixels in [0, 1], and the digit that each pair shows."""

    rotated: np.ndarray
    noisy: np.ndarray
    labels: np.ndarray
    angles: np.ndarray

    def get_views(self, *, flat: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the two views, as images or with one column per pixel."""
        shape = (len(self.labels), -1) if flat else self.rotated.shape
        return self.rotated.reshape(shape), self.noisy.reshape(shape)


def pair_digits(images: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> DigitPairs:
    """Pair each image, rotated by up to 45 degrees, with a noisy image of the same digit."""
    images = images.astype(np.float32)
    angles = rng.uniform(-np.pi / 4, np.pi / 4, len(images))
    paired_indices = np.empty(len(images), dtype=np.intp)
    for digit in np.unique(labels):
        rows = np.flatnonzero(labels == digit)
        paired_indices[rows] = rng.permutation(rows)
    noisy = np.minimum(images[paired_indices] + rng.random(images.shape, dtype=np.float32), 1)
    rotated = np.empty_like(images)
    for start in range(0, len(images), _ROTATION_BATCH_SIZE):
        batch = slice(start, start + _ROTATION_BATCH_SIZE)
        rotated[batch] = _rotate_images(images[batch], angles[batch])
    return DigitPairs(rotated, noisy, labels, angles)


def _rotate_images(images: np.ndarray, angles: np.ndarray) -> np.ndarray:
    cos, sin, zero = np.cos(angles), np.sin(angles), np.zeros_like(angles)
    affine_matrices = np.stack([cos, -sin, zero, sin, cos, zero], axis=1).reshape(-1, 2, 3).astype(np.float32)
    batch = torch.from_numpy(images)[:, None]
    grid = functional.affine_grid(torch.from_numpy(affine_matrices), list(batch.shape), align_corners=False)
    return functional.grid_sample(batch, grid, mode="bicubic", align_corners=False)[:, 0].clamp(0, 1).numpy()
