"""The reliability of each view's components, and the joint embedding of the views that a row has."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from coview.heads.pair_scorer import compute_product_sums
from coview.linalg.moments import compute_pearson
from coview.runtime.array_api import Array, convert_like, get_namespace

#: Of the Student's t distribution that models heavy-tailed embeddings and class scores.
DEGREES_OF_FREEDOM = 10
_ITERATION_COUNT = 30
_RELIABILITY_BOUNDS = (0.03, 0.999)


def compute_view_correlations(folds: Sequence[Sequence[np.ndarray]], component_count: int) -> np.ndarray:
    """From each fold's validation components per view: correlations, shaped (views, views, components)."""
    views = [
        np.vstack([np.pad(part, ((0, 0), (0, component_count - part.shape[1]))) for part in parts])
        for parts in zip(*folds, strict=True)
    ]
    correlations = np.zeros((len(views), len(views), component_count))
    for i, j in combinations(range(len(views)), 2):
        # Uncentred, because the components' signs differ between folds.
        correlations[i, j] = correlations[j, i] = compute_pearson(*compute_product_sums(views[i], views[j]))
    return correlations


def estimate_reliabilities(correlations: np.ndarray) -> np.ndarray:
    """Return each component's loading in a one-factor model, shaped (views, components).

    With two views the loadings are not identifiable, and are taken to be equal.
    """
    off_diagonal = 1 - np.eye(len(correlations))
    correlations = correlations.clip(0) * off_diagonal[:, :, None]
    loadings = np.sqrt(correlations.sum(axis=1) / (len(correlations) - 1)).clip(*_RELIABILITY_BOUNDS)
    for _ in range(_ITERATION_COUNT):
        update = np.einsum("uvk,vk->uk", correlations, loadings) / (off_diagonal @ loadings**2)
        loadings = ((loadings + update) / 2).clip(*_RELIABILITY_BOUNDS)
    return loadings


def compute_posterior_means(components: Mapping[int, Array], reliabilities: np.ndarray) -> Array:
    """Return the factors' posterior means from standardised components by view. NaN marks a missing view."""
    xp = get_namespace(*components.values())
    stacked = xp.astype(xp.stack(list(components.values())), xp.float64)
    loadings = convert_like(reliabilities[list(components)], stacked)[:, None]
    weights = loadings / (1 - loadings**2)
    observed = ~xp.isnan(stacked[:, :, :1])
    means = xp.nansum(stacked * weights, axis=0) / (
        1 + xp.where(observed, loadings * weights, 0.0).sum(axis=0)
    )
    return xp.where(observed.any(axis=0), means, xp.nan)


def compute_joint_embedding(factors: Array, reliabilities: np.ndarray, nonlinear: bool) -> Array:
    """Scale the factors by their signal-to-noise ratio.

    Row norms of `nonlinear` models are heavy-tailed, and are shrunk as under Student's t: little for a few
    components, and almost to a constant for many.
    """
    signal = np.mean(reliabilities**2, axis=0)
    embedding = factors * convert_like(np.sqrt(signal / (1 - signal)), factors)
    if not nonlinear:
        return embedding
    variances = signal**2 / (1 - signal)
    effective_dimension = float(variances.sum() ** 2 / np.sum(variances**2))
    squared_norms = effective_dimension * (embedding**2).sum(axis=1, keepdims=True) / float(variances.sum())
    return (
        embedding * ((DEGREES_OF_FREEDOM + effective_dimension) / (DEGREES_OF_FREEDOM + squared_norms)) ** 0.5
    )
