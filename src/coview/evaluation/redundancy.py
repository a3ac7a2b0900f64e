"""Nonlinear redundancy: how well each component is predicted from the preceding ones."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.ensemble import ExtraTreesRegressor

from coview.data.splits import encode_groups, split_holdout
from coview.data.standardization import standardize_columns
from coview.runtime.limits import SMALL_SAMPLE_ROWS

MIN_ROWS = 10


def redundancy(
    features: ArrayLike, *, groups: ArrayLike | None = None, random_state: int | None = 0
) -> np.ndarray:
    """Compute the fraction of each component's variance that the preceding components predict.

    Uncorrelated components can be redundant: the square of a factor is uncorrelated with it but adds no
    information. Extremely randomised trees are fitted on two thirds of at most 3,000 rows, and the result is
    their R^2 on the other third, clipped at 0. The first component's is 0.

    Args:
        features: One view's components, strongest first, such as `model.transform(X)`.
        groups: A label per row; a group stays on one side of the split.
        random_state: Seeds the sample, the split and the trees.
    """
    values = np.asarray(features)
    if values.ndim != 2 or len(values) < MIN_ROWS or not np.isfinite(values).all():
        raise ValueError(f"Redundancy needs a table of finite features with at least {MIN_ROWS} rows.")
    rng = np.random.default_rng(random_state)
    sample = rng.permutation(len(values))[:SMALL_SAMPLE_ROWS]
    sample_groups = None if groups is None else encode_groups(np.asarray(groups)[sample])
    train, test = split_holdout(len(sample), 1 / 3, rng, sample_groups)
    values = standardize_columns(values[sample])
    r2_scores = np.zeros(values.shape[1])
    for component in range(1, values.shape[1]):
        earlier = values[:, :component]
        target = values[:, component]
        variance = target[test].var()
        if variance > 0:
            trees = ExtraTreesRegressor(30, min_samples_leaf=3, random_state=int(rng.integers(2**31)))
            prediction = trees.fit(earlier[train], target[train]).predict(earlier[test])
            r2_scores[component] = 1 - np.mean((prediction - target[test]) ** 2) / variance
    return r2_scores.clip(0, 1)
