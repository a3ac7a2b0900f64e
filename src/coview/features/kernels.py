"""Nystrom kernel features, which turn a kernel method into a linear one."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from coview.data.blocks import compute_squared_row_norms
from coview.features.feature_map import FeatureMap
from coview.linalg.solve import Whitener
from coview.runtime.array_api import Array, get_namespace
from coview.runtime.array_ops import apply_in_place, convert_if_tensor

KERNELS = ("rbf", "exponential", "poly", "linear")
#: The distance-based kernels, and the power of gamma in the exponent of each.
GAMMA_EXPONENTS = {"rbf": 1.0, "exponential": 0.5}
#: A smaller ridge interpolates the training rows and extrapolates badly, which few folds rarely detect.
MIN_RIDGE_TIMES_ROWS = 0.01
# A landmark is redundant if the others reproduce its kernel function up to this relative residual.
_LANDMARK_TOLERANCE = 1e-11
# float32 is accurate enough only if every landmark has a larger relative residual than this.
_FLOAT32_MIN_RESIDUAL = 1e-3


@dataclass
class KernelFeatures(FeatureMap, record="kernel", fields="landmarks kernel gamma degree"):
    """The kernel value of a row with each landmark.

    With the landmarks' kernel matrix as the ridge penalty, CCA on these features is Nystrom kernel CCA. It
    is exact kernel CCA if every training row is a landmark.
    """

    landmarks: np.ndarray
    kernel: str = "linear"
    gamma: float = 1.0
    degree: int = 3
    takes_sparse = takes_tensors = True

    @property
    def dtype(self) -> type:
        return self.landmarks.dtype.type

    @property
    def output_dim(self) -> int:
        return len(self.landmarks)

    @property
    def flops_per_row(self) -> int:
        return 2 * self.landmarks.size

    @cached_property
    def _squared_norms(self) -> np.ndarray:
        return compute_squared_row_norms(self.landmarks)

    def __call__(self, rows: Array) -> Array:
        values = rows @ convert_if_tensor(self.landmarks, rows).T
        if self.kernel == "linear":
            return values
        gamma = convert_if_tensor(self.gamma, rows)
        if self.kernel == "poly":
            values *= gamma
            values += 1
            values **= self.degree
            return values
        xp = get_namespace(rows)
        values -= convert_if_tensor(self._squared_norms, rows) / 2
        values -= compute_squared_row_norms(rows)[:, None] / 2
        if self.kernel == "rbf":
            values *= 2 * gamma
            return apply_in_place(xp.exp, values)
        values *= -2 * gamma
        # The floor keeps the square root from magnifying the rounding error of a zero distance.
        values = apply_in_place(xp.maximum, values, convert_if_tensor(1e-12, rows))
        distances = apply_in_place(xp.sqrt, values)
        return apply_in_place(xp.exp, apply_in_place(xp.negative, distances))

    def to_input_weights(self, weights: np.ndarray) -> np.ndarray | None:
        return self.landmarks.T @ weights if self.kernel == "linear" else None


def factorize_landmark_kernel(matrix: np.ndarray) -> Whitener:
    """Return the pivoted Cholesky factor of the landmarks' kernel matrix, without redundant landmarks."""
    return Whitener.from_matrix(matrix, _LANDMARK_TOLERANCE)


def drop_redundant_landmarks(
    candidates: KernelFeatures, allow_float32: bool = False
) -> tuple[KernelFeatures, np.ndarray]:
    """Return the features without redundant landmarks, and the kernel matrix of the remaining ones."""
    landmarks = candidates.landmarks
    matrix = candidates(landmarks)
    factor = factorize_landmark_kernel(matrix)
    kept = factor.pivot_indices
    relative_residuals = np.diag(factor.cholesky_factor) ** 2 / np.diag(matrix)[kept]
    if factor.rank < len(landmarks):
        landmarks = landmarks[kept]
        matrix = matrix[np.ix_(kept, kept)]
    if allow_float32 and relative_residuals.min(initial=1) > _FLOAT32_MIN_RESIDUAL:
        landmarks = landmarks.astype(np.float32)
    return replace(candidates, landmarks=landmarks), matrix
