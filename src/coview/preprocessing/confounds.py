"""Regressing some of a view's columns, such as age or batch, out of the others."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from coview.data.blocks import get_observed_row_mask
from coview.data.dataset import MultiViewDataset
from coview.data.sources import Schema
from coview.preprocessing.scaling import Scaler
from coview.preprocessing.step import Step
from coview.runtime.array_api import Array, convert_like


@dataclass
class ConfoundRegression(Step, record="confounds", fields="columns coefficients:slopes"):
    """Maps scaled rows to their least-squares residuals on the confound columns, which become zero."""

    columns: np.ndarray
    coefficients: np.ndarray
    takes_tensors = True

    @classmethod
    def from_dataset(cls, dataset: MultiViewDataset, view: int, scaler: Scaler, confounds: Any) -> Self:
        columns = resolve_column_indices(confounds, dataset.schemas[view], view)
        products = np.zeros((len(columns), dataset.column_counts[view]))
        missing_count = 0
        for _, (block,) in dataset.select_views(view).iter_blocks():
            missing_count += np.sum(np.isnan(block[:, columns]).any(axis=1) & get_observed_row_mask(block))
            scaled = scaler(block)
            products += scaled[:, columns].T @ scaled
        if missing_count:
            warnings.warn(
                f"{missing_count:,} rows of view {view} have a missing value or a rare level in confounds, "
                "and stay confounded. Pass these columns as covariates instead.",
                stacklevel=2,
            )
        products = dataset.processes.all_reduce_array(products)
        coefficients = solve_normal_equations(products[:, columns], products)
        coefficients[:, columns] = np.eye(len(columns))
        return cls(columns, coefficients)

    def apply(self, rows: Array) -> Array:
        return rows - rows[:, convert_like(self.columns, rows)] @ convert_like(self.coefficients, rows)

    def invert(self, rows: Array) -> Array:
        """Residuals equal the rows with every confound at its mean."""
        return rows

    def to_input_weights(self, weights: np.ndarray) -> np.ndarray:
        """The weights on the scaled columns that are equivalent to `weights` on the residuals."""
        weights = weights.astype(np.float64)
        weights[self.columns] -= self.coefficients @ weights
        return weights


def solve_normal_equations(gram: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Least-squares coefficients, from the regressors' products with each other and with the targets."""
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))[:, None]
    # A pseudo-inverse, since the indicators of all levels of a category are collinear.
    return np.linalg.pinv(gram / norms / norms.T, 1e-10, hermitian=True) @ (products / norms) / norms


def resolve_column_indices(columns: Any, schema: Schema, view: int) -> np.ndarray:
    """Sorted indices from indices and names. A name also selects all indicator columns "name=level"."""
    indices_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(schema.columns or ()):
        for key in {name, name.partition("=")[0]}:
            indices_by_name.setdefault(key, []).append(index)
    indices: set[int] = set()
    for column in [columns] if np.isscalar(columns) else columns:
        if isinstance(column, int | np.integer) and -schema.column_count <= column < schema.column_count:
            indices.add(int(column) % schema.column_count)
        elif isinstance(column, str) and column.strip() in indices_by_name:
            indices.update(indices_by_name[column.strip()])
        else:
            raise ValueError(
                f"View {view} has no column {column!r}. Each confound must be a column of every view, "
                "so that each view can be adjusted without the others."
            )
    return np.array(sorted(indices), dtype=np.intp)
