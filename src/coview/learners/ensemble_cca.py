"""From an ensemble's concatenated embeddings to components, and the choice of their number."""

from collections.abc import Sequence

import numpy as np

from coview.fitting.cca_problem import EMBEDDING_RANK_TOLERANCE
from coview.fitting.selection_rule import select_candidate
from coview.heads.pair_scorer import compute_held_out_bits, compute_max_correlations
from coview.linalg.moments import Moments
from coview.linalg.solve import Projection, compute_embedding_ridges, project_moments, solve_cca
from coview.runtime.parameters import UpperBound
from coview.runtime.threads import parallel_map

_CONTRASTIVE_BLOCK_ROWS = 500
_COMPONENT_COUNT_GRID = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128, 192)


def solve_ensemble_cca(
    moments: Moments, dimension_weights: np.ndarray, n_components: int
) -> list[Projection]:
    """An exact CCA within the directions in which the weighted embeddings covary most.

    A CCA of all dimensions would favor whichever base model has memorized most; the weights correct that.
    """
    subspaces = _compute_leading_subspaces(moments, dimension_weights, n_components)
    return _solve_within(project_moments(moments, subspaces), subspaces)


def select_component_count(
    folds: Sequence[tuple[Moments, list[np.ndarray]]],
    dimension_weights: np.ndarray,
    max_count: int,
    groups: np.ndarray | None,
) -> int:
    """The fewest components that score as well as any number.

    Each fold is given as the moments of its training embeddings, and its validation embeddings.
    """
    reduced_folds = []
    for moments, validation in folds:
        subspaces = _compute_leading_subspaces(moments, dimension_weights, UpperBound(max_count))
        reduced_folds.append((project_moments(moments, subspaces), subspaces, validation))

    def compute_variates(count: int) -> list[list[np.ndarray]]:
        blocks: list[list[np.ndarray]] = []
        for moments, subspaces, validation in reduced_folds:
            width = min(count, moments.column_counts[0])
            leading = [subspace.select_components(slice(width)) for subspace in subspaces]
            projections = _solve_within(moments.select_leading_columns(width), leading)
            block_count = -(-len(validation[0]) // _CONTRASTIVE_BLOCK_ROWS)
            views = [
                np.array_split(project(rows), block_count)
                for project, rows in zip(projections, validation, strict=True)
            ]
            blocks += map(list, zip(*views, strict=True))
        return blocks

    # A component's validation correlation must be two standard errors above zero.
    min_correlation = 2 / np.sqrt(sum(len(validation[0]) for _, validation in folds))
    max_count = max(int(np.sum(compute_max_correlations(compute_variates(max_count)) > min_correlation)), 1)
    counts = [*(count for count in _COMPONENT_COUNT_GRID if count < max_count), max_count]
    scores = parallel_map(lambda count: compute_held_out_bits(compute_variates(count)), counts)
    return UpperBound(counts[select_candidate(scores, groups)])


def _compute_leading_subspaces(
    moments: Moments, dimension_weights: np.ndarray, count: int
) -> list[Projection]:
    view_count = len(moments.column_counts)
    penalty = np.diag(np.minimum(dimension_weights.max() / dimension_weights, 1e3) ** 2)
    return solve_cca(
        moments,
        [1.0] * view_count,
        count,
        penalties=[penalty] * view_count,
        tolerance=EMBEDDING_RANK_TOLERANCE,
    )


def _solve_within(moments: Moments, subspaces: list[Projection]) -> list[Projection]:
    projections = solve_cca(moments, compute_embedding_ridges(moments), UpperBound(moments.column_counts[0]))
    return list(map(Projection.compose_with, subspaces, projections))
