"""Grouping rows by the views that they have."""

from collections.abc import Iterator, Sequence

import numpy as np

from coview.runtime.array_api import Array, get_namespace, to_numpy


def iter_view_patterns(views: Sequence[Array]) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield each non-empty set of observed views, and its row indices. NaN marks a missing view."""
    xp = get_namespace(*views)
    observed = np.column_stack([to_numpy(~xp.isnan(view[:, 0])) for view in views])
    patterns, pattern_ids = np.unique(observed, axis=0, return_inverse=True)
    for pattern_id, pattern in enumerate(patterns):
        if pattern.any():
            yield np.flatnonzero(pattern).tolist(), np.flatnonzero(pattern_ids == pattern_id)
