"""Two nonlinear views with known shared factors."""

from collections.abc import Sequence

import numpy as np

_PRIVATE_FACTOR_COUNT = 3
_COLUMN_COUNT = 20


def planted_factors(
    correlations: Sequence[float], n: int, seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return two views with `n` rows, and view 0's shared factors.

    Each view mixes its Gaussian factors, which have the given correlations with the other's, and three
    private ones into 20 columns by a random tanh layer.
    """
    rng = np.random.default_rng(seed)
    strengths = np.asarray(correlations)
    first = rng.standard_normal((n, len(strengths)))
    second = strengths * first + np.sqrt(1 - strengths**2) * rng.standard_normal(first.shape)
    views = []
    for shared in (first, second):
        factors = np.hstack([shared, rng.standard_normal((n, _PRIVATE_FACTOR_COUNT))])
        mixing = rng.standard_normal((factors.shape[1], _COLUMN_COUNT)) / np.sqrt(factors.shape[1])
        views.append(np.tanh(factors @ mixing))
    return views[0], views[1], first
