"""Using fewer landmarks on very many rows, where validation rows show that more would add nothing."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np

from coview.features.kernels import MIN_RIDGE_TIMES_ROWS, KernelFeatures, factorize_landmark_kernel
from coview.fitting.fit_context import FitContext
from coview.fitting.selection_rule import compute_validation_variates
from coview.fitting.view_pipeline import ViewPipeline
from coview.linalg.moments import compute_column_correlations
from coview.runtime.limits import LARGE_SAMPLE_ROWS

#: From this many rows, the search costs a small part of what it may save.
MIN_SEARCH_ROWS = 150_000
_LANDMARK_COUNT_GRID = (250, 500, 1000)
_MIN_RELATIVE_GAIN = 0.003
# A weaker association may show only on all rows, so a subsample cannot tell what it needs.
_MIN_ASSOCIATION_STRENGTH = 0.1


def select_landmark_count(
    context: FitContext, pipelines: Sequence[ViewPipeline], kernels: Sequence[KernelFeatures]
) -> int | None:
    """The first of some small counts that doubling does not improve on, if there is one."""
    dataset = context.dataset
    is_plain = dataset.outcome is None and not context.has_missing_views and context.fold_count
    if not is_plain or dataset.total_row_count < MIN_SEARCH_ROWS:
        return None
    indices, validation = context.subsample_fold(0, LARGE_SAMPLE_ROWS)
    train_views, validation_views = (
        list(map(ViewPipeline.preprocess_rows, pipelines, rows.gather_views()))
        for rows in (dataset.select_rows(np.sort(indices)), validation)
    )
    order = np.random.default_rng(0).permutation(len(indices))

    def measure_strength(count: int) -> float:
        train_features, validation_features = [], []
        for kernel, train, held_out in zip(kernels, train_views, validation_views, strict=True):
            kernel = replace(kernel, landmarks=train[order[:count]])
            whitener = factorize_landmark_kernel(kernel(kernel.landmarks))
            train_features.append(whitener.whiten_columns(kernel(train).T).T)
            validation_features.append(whitener.whiten_columns(kernel(held_out).T).T)
        (variates,) = compute_validation_variates(
            [(train_features, validation_features)],
            context.n_components,
            [None] * len(kernels),
            MIN_RIDGE_TIMES_ROWS / len(indices),
        )
        squares = [compute_column_correlations(*pair).clip(0) ** 2 for pair in combinations(variates, 2)]
        return float(np.mean(squares, axis=0).sum())

    counts = [count for count in _LANDMARK_COUNT_GRID if count >= 10 * context.n_components]
    selected = None
    for (count, strength), (_, doubled) in pairwise((count, measure_strength(count)) for count in counts):
        if doubled < (1 + _MIN_RELATIVE_GAIN) * strength:
            selected = count if strength > _MIN_ASSOCIATION_STRENGTH else None
            break
    return dataset.processes.all_gather(selected)[0]
