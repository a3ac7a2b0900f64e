"""Loadings (correlations of columns with components), for any model."""

import numpy as np
from numpy.typing import ArrayLike

from coview.data.standardization import standardize_columns


def column_strengths(columns: ArrayLike, features: ArrayLike, *, curved: bool = False) -> np.ndarray:
    """Compute the correlation of each column with each component, shaped (columns, components).

    Args:
        columns: One view's rows. Images are flattened, and missing values are imputed by the mean.
        features: That view's components for the same rows.
        curved: For nonlinear models: the multiple correlation with the column and its square. It is
            unsigned, and detects U-shaped relationships.
    """
    components = standardize_columns(np.asarray(features))
    values = np.asarray(columns, dtype=np.float64)
    values = standardize_columns(values.reshape(len(values), -1))
    linear = values.T @ components / len(values)
    if not curved:
        return linear
    quadratic = values**2
    quadratic -= values * np.mean(quadratic * values, axis=0)
    # The square of a binary column is linear in it, so its residual is only rounding error.
    quadratic = np.where(quadratic.std(axis=0) > 1e-6, standardize_columns(quadratic), 0)
    return np.hypot(linear, quadratic.T @ components / len(values))
