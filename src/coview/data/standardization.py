"""Column statistics of in-memory tables that may hold missing values."""

import numpy as np


def standardize_columns(values: np.ndarray, reference: np.ndarray | None = None) -> np.ndarray:
    """Z-scores by the mean and standard deviation of `reference`, which defaults to `values`.

    Missing values and constant columns become 0.
    """
    table = values if reference is None else reference
    observed = np.isfinite(table)
    centered = np.zeros(table.shape)
    np.copyto(centered, table, where=observed)
    mean = centered.sum(axis=0) / observed.sum(axis=0).clip(1)
    centered -= mean
    centered *= observed
    std = np.sqrt(np.einsum("ij,ij->j", centered, centered) / len(table))
    varies = np.fmax.reduce(table) - np.fmin.reduce(table) > 1e-14 * np.abs(mean)
    if reference is not None:
        centered = np.nan_to_num(values - mean)
    centered /= np.where(varies, std, np.inf)
    return centered


def compute_column_quantiles(table: np.ndarray, levels: list[float] | np.ndarray) -> np.ndarray:
    """(levels, columns): the nearest order statistics of the observed values; faster than `nanquantile`."""
    ordered = np.sort(table, axis=0)
    last_index = ((~np.isnan(ordered)).sum(axis=0) - 1).clip(0)
    return np.take_along_axis(ordered, np.outer(levels, last_index).round().astype(np.intp), axis=0)
