"""Random Fourier features, whose inner products approximate a kernel."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from coview.features.feature_map import FeatureMap
from coview.features.kernels import KernelFeatures
from coview.runtime.array_api import Array, get_namespace
from coview.runtime.array_ops import apply_in_place, convert_if_tensor


@dataclass
class FourierFeatures(FeatureMap, record="fourier", fields="frequencies output_dim:width"):
    """Random Fourier features (Rahimi and Recht, 2007), in cosine and sine pairs."""

    frequencies: np.ndarray
    output_dim: int
    takes_sparse = takes_tensors = True

    @classmethod
    def from_kernel(cls, kernel: KernelFeatures, rank: int, dtype: type, rng: np.random.Generator) -> Self:
        frequency_count = math.ceil(rank / 2)
        # The spectrum of the RBF kernel is Gaussian, and that of the exponential kernel is Cauchy.
        scale = np.sqrt(2.0) if kernel.kernel == "rbf" else 1 / np.abs(rng.standard_normal(frequency_count))
        directions = rng.standard_normal((kernel.landmarks.shape[1], frequency_count))
        return cls((directions * (scale * np.sqrt(kernel.gamma))).astype(dtype), rank)

    @property
    def dtype(self) -> type:
        return self.frequencies.dtype.type

    @property
    def flops_per_row(self) -> int:
        return 2 * self.frequencies.size

    def __call__(self, rows: Array) -> Array:
        xp = get_namespace(rows)
        phases = rows @ convert_if_tensor(self.frequencies, rows)
        # Cosines are shifted sines, because older versions of ONNX Runtime have no float64 cosine.
        phases = xp.concat([phases + convert_if_tensor(np.pi / 2, rows), phases], axis=1)
        features = apply_in_place(xp.sin, phases)[:, : self.output_dim]
        features *= convert_if_tensor(self.frequencies.shape[1] ** -0.5, rows)
        return features
