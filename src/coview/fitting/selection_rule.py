"""The one selection metric and the one selection rule.

The metric is each validation row's InfoNCE estimate of mutual information, in bits. The rule keeps the
simpler candidate unless another is better by a number of standard errors of the paired difference.
"""

from collections.abc import Sequence

import numpy as np

from coview.heads.infonce import compute_z_score
from coview.heads.pair_scorer import compute_held_out_bits
from coview.linalg.moments import Moments
from coview.linalg.ridge import RidgeSearch
from coview.runtime.parameters import UpperBound

#: For a setting within a model: the one-standard-error rule.
SETTING_Z_SCORE = 1.0
#: For giving up a simpler kind of model, such as linear CCA.
MODEL_Z_SCORE = 2.0
_MAX_SCORED_COMPONENTS, _ROWS_PER_SCORED_COMPONENT = 24, 20

#: A fold's training and validation features, each with one array per view.
FoldFeatures = tuple[Sequence[np.ndarray], Sequence[np.ndarray]]


def is_significant_gain(
    gains: np.ndarray, groups: np.ndarray | None = None, min_z_score: float = SETTING_Z_SCORE
) -> bool:
    """Whether per-row gains are above zero. Rows of a group count as one, if there are several groups."""
    if groups is not None and len(np.unique(groups)) < 3:
        groups = None
    return compute_z_score(gains, groups) > min_z_score


def select_candidate(
    scores: Sequence[np.ndarray], groups: np.ndarray | None = None, min_z_score: float = SETTING_Z_SCORE
) -> int:
    """The index of the first candidate that the best one does not beat. List the simplest first."""
    best = max(scores, key=np.mean)
    is_beaten = (is_significant_gain(best - candidate, groups, min_z_score) for candidate in scores)
    return next(index for index, beaten in enumerate(is_beaten) if not beaten)


def count_scored_components(n_components: int, row_count: int) -> int:
    """How many components a search scores. If their number is left open, trailing ones only add noise."""
    if not isinstance(n_components, UpperBound):
        return n_components
    return min(n_components, _MAX_SCORED_COMPONENTS, row_count // _ROWS_PER_SCORED_COMPONENT + 2)


def compute_validation_variates(
    folds: Sequence[FoldFeatures],
    n_components: int,
    ridges: Sequence[float | None],
    min_ridge: float = 0.0,
    per_view: bool = False,
) -> list[list[np.ndarray]]:
    """Each fold's centered validation variates under a quick ridge CCA, which suffices to rank features."""
    splits = [(Moments.from_views(train), Moments.from_views(validation)) for train, validation in folds]
    search = RidgeSearch(ridges, splits, n_components, min_ridge=min_ridge)
    projections = search.compute_best_projections(per_view=per_view)
    variates = []
    for fold_projections, (_, validation) in zip(projections, folds, strict=True):
        views = [project(rows) for project, rows in zip(fold_projections, validation, strict=True)]
        # Features that only memorize training rows give all new rows nearly one value, in every view.
        variates.append([rows - rows.mean(axis=0) for rows in views])
    return variates


def score_features(
    folds: Sequence[FoldFeatures],
    n_components: int,
    ridges: Sequence[float | None],
    min_ridge: float = 0.0,
    per_view: bool = False,
) -> np.ndarray:
    """The selection metric of every validation row, fold by fold, for candidate features."""
    return compute_held_out_bits(
        compute_validation_variates(folds, n_components, ridges, min_ridge, per_view)
    )
