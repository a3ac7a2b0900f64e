"""Linear and RBF features of a view's scaled columns, on which the heads run ridge regressions."""

from dataclasses import dataclass

import numpy as np

from coview.features.centroids import compute_centroids
from coview.features.kernels import KernelFeatures, drop_redundant_landmarks, factorize_landmark_kernel
from coview.fitting.view_pipeline import ViewPipeline
from coview.linalg.solve import Projection
from coview.runtime.limits import MIN_GROUP_SIZE, get_block_row_count

_MAX_LANDMARKS = 600


@dataclass
class RegressionBasis:
    """Features of a subsample's rows. Kernel features are whitened, so that a plain ridge is the kernel's."""

    values: np.ndarray
    column_count: int
    kernel: KernelFeatures | None = None
    whitening: Projection | None = None

    def model(self, projection: Projection) -> ViewPipeline:
        """The map from scaled columns to this projection of the features."""
        if self.whitening is not None:
            projection = self.whitening.compose_with(projection)
        return ViewPipeline((self.column_count,), None, [], self.kernel, projection)


def build_linear_bases(columns: np.ndarray, train_indices: np.ndarray) -> list[RegressionBasis]:
    return [RegressionBasis(columns, columns.shape[1])]


def build_nonlinear_bases(columns: np.ndarray, train_indices: np.ndarray) -> list[RegressionBasis]:
    """The columns, and Nystrom features whose landmarks are means of training rows."""
    rng = np.random.default_rng(0)
    landmark_count = count_landmarks(len(train_indices))
    rows = columns[rng.permutation(train_indices)[: MIN_GROUP_SIZE * landmark_count]]
    gamma = 1 / (float(rows.var(axis=0).sum()) or 1.0)
    landmarks = compute_centroids(rows, landmark_count, rng).astype(np.float64)
    kernel, matrix = drop_redundant_landmarks(KernelFeatures(landmarks, "rbf", gamma), True)
    whitener = factorize_landmark_kernel(matrix)
    weights = whitener.compute_weights(np.eye(whitener.rank))
    whitening = Projection(weights, matrix.mean(axis=0) @ weights)
    working = Projection(whitening.weights.astype(kernel.dtype), whitening.offset.astype(kernel.dtype))
    blocks = np.array_split(columns, -(-len(columns) // get_block_row_count(len(matrix))))
    values = np.vstack([working(kernel(block.astype(kernel.dtype))) for block in blocks], dtype=np.float32)
    basis = RegressionBasis(values, columns.shape[1], kernel, whitening)
    return [*build_linear_bases(columns, train_indices), basis]


def count_landmarks(row_count: int) -> int:
    """The Nystrom rank where speed matters: kernel ridge regression needs about the root of the rows."""
    return int(np.clip(min(7 * np.sqrt(row_count), row_count), 8, _MAX_LANDMARKS))
