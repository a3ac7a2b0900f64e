"""Ridge regression in the inputs' eigenbasis, where one decomposition serves every penalty and target."""

from collections.abc import Sequence

import numpy as np

from coview.runtime.array_api import Array, convert_like, get_namespace, to_numpy

# In decreasing order, as multiples of the inputs' variance-weighted mean eigenvalue.
_RIDGE_GRID = np.logspace(1, -8, 19)


class InputDecomposition:
    """The eigendecomposition of one fold's training inputs, through the smaller of their Gram matrices."""

    def __init__(self, inputs: Array, train_indices: np.ndarray, validation_indices: np.ndarray) -> None:
        xp = get_namespace(inputs)
        self.inputs = inputs
        self.train_indices = train_indices
        centered = inputs[train_indices]
        self.mean = xp.mean(centered, axis=0, dtype=xp.float64)
        centered -= convert_like(self.mean, centered)
        self.is_dual = centered.shape[1] > centered.shape[0]
        gram = centered @ centered.T if self.is_dual else centered.T @ centered
        eigenvalues, eigenvectors = xp.linalg.eigh(xp.astype(gram, xp.float64))
        tolerance = max(10 * xp.finfo(inputs.dtype).eps, 1e-12)
        keep = eigenvalues > max(float(eigenvalues[-1]), 1e-30) * tolerance
        self.eigenvalues = eigenvalues[keep]
        self.eigenvectors = eigenvectors[:, keep]
        validation = self.center_rows(validation_indices)
        if self.is_dual:
            self.eigenvectors /= xp.sqrt(self.eigenvalues)
            validation = xp.astype(validation, xp.float64) @ xp.astype(centered, xp.float64).T
        #: The validation rows' coordinates along the principal axes.
        self.validation_scores = xp.astype(
            validation @ convert_like(self.eigenvectors, validation), xp.float64
        )
        self.validation_gram = self.validation_scores.T @ self.validation_scores

    def center_rows(self, indices: np.ndarray) -> Array:
        rows = self.inputs[indices]
        rows -= convert_like(self.mean, rows)
        return rows

    def compute_inverse_eigenvalues(self, ridges: np.ndarray) -> Array:
        """Return 1 / (eigenvalue + penalty), with shape (eigenvalues, ridges)."""
        scale = float(self.eigenvalues @ self.eigenvalues) / (float(self.eigenvalues.sum()) or 1)
        return 1 / (self.eigenvalues[:, None] + convert_like(ridges * scale, self.eigenvalues))


class RidgePath:
    """The ridge regressions of centred training targets on decomposed inputs."""

    def __init__(self, decomposition: InputDecomposition, train_targets: Array) -> None:
        self._decomposition = decomposition
        eigenvectors = decomposition.eigenvectors
        if decomposition.is_dual:
            products = (eigenvectors * decomposition.eigenvalues).T @ convert_like(
                train_targets, eigenvectors
            )
        else:
            centered = decomposition.center_rows(decomposition.train_indices)
            products = centered.T @ convert_like(train_targets, centered)
            products = eigenvectors.T @ convert_like(products, eigenvectors)
        self._cross_products = products

    def compute_coefficients(self, ridge: float) -> np.ndarray:
        decomposition = self._decomposition
        coefficients = decomposition.eigenvectors @ self._solve_in_eigenbasis(ridge)
        if decomposition.is_dual:
            centered = decomposition.center_rows(decomposition.train_indices)
            coefficients = convert_like(centered, coefficients).T @ coefficients
        return to_numpy(coefficients)

    def predict_validation_rows(self, ridge: float) -> Array:
        return self._decomposition.validation_scores @ self._solve_in_eigenbasis(ridge)

    def compute_validation_sums(self, targets: Array) -> np.ndarray:
        """Per ridge of the grid: the sums of prediction * target and of prediction**2, without predicting."""
        decomposition = self._decomposition
        products = self._cross_products
        inverses = decomposition.compute_inverse_eigenvalues(_RIDGE_GRID)
        validation_products = decomposition.validation_scores.T @ convert_like(targets, products)
        linear_form = (validation_products * products).sum(axis=1)
        quadratic_form = decomposition.validation_gram * (products @ products.T)
        squares = (quadratic_form @ inverses * inverses).sum(axis=0)
        return np.stack([to_numpy(linear_form @ inverses), to_numpy(squares)])

    def _solve_in_eigenbasis(self, ridge: float) -> Array:
        return self._cross_products * self._decomposition.compute_inverse_eigenvalues(np.array([ridge]))


def select_ridge(paths: Sequence[RidgePath], validation_targets: Sequence[Array]) -> float:
    """Return the largest ridge at which the predictions' cosine with the centred targets stops rising.

    The cosine ignores the predictions' scale, which is fitted afterwards.
    """
    products, squares = np.sum(
        list(map(RidgePath.compute_validation_sums, paths, validation_targets)), axis=0
    )
    gains = products / (np.sqrt(squares.clip(0)) + 1e-30)
    best = 0
    for index, gain in enumerate(gains):
        if gain > gains[best] + 1e-5 * abs(gain):
            best = index
        elif index > max(3, best + 1):
            break
    return float(_RIDGE_GRID[best])
