"""`n_nonzero="auto"`: the fewest columns with which validation rows correlate as well as with any number."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import combinations

import numpy as np

from coview.fitting.cv_subsample import CVSubsample
from coview.fitting.fit_context import FitContext, encode_supervision
from coview.fitting.selection_rule import select_candidate
from coview.fitting.view_pipeline import ViewPipeline
from coview.linalg.sparse_weights import fit_sparse_weights
from coview.runtime.parameters import UpperBound

_COUNT_GRID = (2, 3, 5, 7, 10, 15, 22, 33, 50, 75, 110)
_MAX_SCORED_COMPONENTS, _ITERATION_COUNT = 3, 6


def select_nonzero_counts(
    context: FitContext,
    sample: CVSubsample,
    fold_scalers: Sequence[list[ViewPipeline]],
    ridges: Sequence[float],
    counts: Sequence[int | None],
) -> list[int | None]:
    """The counts with each 0 replaced: first by one count for all such views, then by one for each."""
    widths = context.dataset.column_counts
    free_views = [view for view, count in enumerate(counts) if count == 0]

    def with_count(base: Sequence[int | None], views: Sequence[int], count: int) -> tuple[int, ...]:
        return tuple(
            min(count if view in views else old or widths[view], widths[view])
            for view, old in enumerate(base)
        )

    initial = with_count(counts, free_views, _COUNT_GRID[len(_COUNT_GRID) // 2])
    folds = []
    for fold, blocks in enumerate(sample.fold_blocks):
        views = list(map(sample.get_columns, fold_scalers[sample.fold_numbers[fold]], blocks))
        indices = sample.get_train_indices(fold)
        centered = [rows[indices] - rows[indices].mean(axis=0, dtype=np.float64) for rows in views]
        targets = encode_supervision(
            None if sample.outcome is None else sample.outcome[indices], context.outcome_weight
        )
        n_components = UpperBound(min(context.n_components, _MAX_SCORED_COMPONENTS))
        solve = partial(_solve, centered, ridges, n_components, targets)
        validation = [rows[sample.get_validation_indices(fold)] for rows in views]
        folds.append((partial(solve, warm_start=solve(initial)), validation))

    @cache
    def score_counts(candidate: tuple[int, ...]) -> np.ndarray:
        """For each validation row, how close its views' standardized variates lie."""
        distances = []
        for solve, validation in folds:
            variates = [rows @ weights for rows, weights in zip(validation, solve(candidate), strict=True)]
            variates = [(view - view.mean(axis=0)) / (view.std(axis=0) + 1e-12) for view in variates]
            distances.append(np.mean([(a - b) ** 2 for a, b in combinations(variates, 2)], axis=0))
        width = min(fold.shape[1] for fold in distances)
        agreement = 1 - np.vstack([fold[:, :width] for fold in distances]) / 2
        # A component counts by its correlation, so that spare ones add no noise.
        return agreement @ agreement.mean(axis=0).clip(0)

    def select_sparsest(candidates: list[tuple[int, ...]]) -> tuple[int, ...]:
        return candidates[select_candidate(list(map(score_counts, candidates)), sample.validation_groups)]

    best = initial
    if folds:
        best = select_sparsest([with_count(counts, free_views, count) for count in _COUNT_GRID[::2]])
        for view in free_views:
            index = int(np.searchsorted(_COUNT_GRID, best[view]))
            best = select_sparsest(
                [with_count(best, [view], count) for count in _COUNT_GRID[max(index - 2, 0) : index + 3]]
            )
    return [best[view] if view in free_views else count for view, count in enumerate(counts)]


def _solve(
    views: list[np.ndarray],
    ridges: Sequence[float],
    n_components: int,
    targets: np.ndarray | None,
    counts: Sequence[int],
    warm_start: Sequence[np.ndarray] | None = None,
) -> list[np.ndarray]:
    return fit_sparse_weights(views, counts, ridges, n_components, targets, _ITERATION_COUNT, warm_start)
