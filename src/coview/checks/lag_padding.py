"""Removing the spurious association between the rows that `Lags` repeats at the edges of sequences."""

from typing import Any

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.estimators import get_method
from coview.preprocessing import Lags


def remove_padding_effects(
    scores: list[np.ndarray], model: Any, dataset: MultiViewDataset
) -> list[np.ndarray]:
    """The scores minus their mean at each offset from the edge of a sequence.

    A nonlinear model can infer that offset from the padding, and it is the same in every view.
    """
    windows = [
        [step.lags for step in (*source.steps, *steps) if isinstance(step, Lags)]
        for source, steps in zip(dataset.sources, model.preprocess_, strict=True)
    ]
    if get_method(model).linear or dataset.time_indices is not None or sum(map(bool, windows)) < 2:
        return scores
    before, after = (max(sum(abs(lags[end]) for lags in window) for window in windows) for end in (0, -1))
    boundaries = dataset.sequence_boundaries
    rows = np.arange(len(dataset))
    next_boundary = np.searchsorted(boundaries, rows, side="right")
    # All rows that are far from the two edges share one offset.
    offsets = np.minimum(rows - boundaries[next_boundary - 1], before) * (after + 1)
    offsets += np.minimum(boundaries[next_boundary] - 1 - rows, after)
    _, offset_ids = np.unique(offsets, return_inverse=True)

    def subtract_offset_means(view: np.ndarray) -> np.ndarray:
        sums, counts = np.zeros((2, offset_ids.max() + 1, view.shape[1]))
        np.add.at(sums, offset_ids, np.nan_to_num(view))
        np.add.at(counts, offset_ids, ~np.isnan(view))
        return view - (sums / counts.clip(1))[offset_ids]

    return list(map(subtract_offset_means, scores))
