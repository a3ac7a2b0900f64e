"""One pass over the rows that accumulates the moments of their features, in total and per fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement
from operator import add
from typing import Any

import numpy as np

from coview.data.blocks import get_observed_row_mask
from coview.data.dataset import MultiViewDataset
from coview.data.parallel import BlockIterator, map_blocks_in_threads
from coview.data.splits import EXCLUDED, Splits
from coview.linalg.missing_views import PairwiseCompleteMoments
from coview.linalg.moments import Moments, RunningMoments
from coview.runtime.limits import get_block_row_count
from coview.runtime.progress import track_progress

#: Maps a block of each view to that view's features.
Featurizer = Callable[[list[Any]], list[Any]]


@dataclass
class FoldMoments:
    """The moments of all rows, and of each fold's validation rows."""

    total: Moments
    validation_folds: list[Moments] = field(default_factory=list)
    #: Whether the validation rows are separate data, and not a part of `total`.
    external_validation: bool = False
    #: The rows of `total` that no fold trains on.
    excluded: Moments | None = None

    def get_training_moments(self, fold: int) -> Moments:
        if self.external_validation:
            return self.total
        usable = self.total if self.excluded is None else self.total - self.excluded
        return usable - self.validation_folds[fold]

    def __add__(self, other: "FoldMoments") -> "FoldMoments":
        if self.external_validation:
            return replace(self, total=self.total + other.total)
        folds = list(map(add, self.validation_folds, other.validation_folds))
        return replace(self, total=self.total + other.total, validation_folds=folds)

    def rescale_columns(self, center: np.ndarray, factor: np.ndarray) -> "FoldMoments":
        return FoldMoments(
            self.total.rescale_columns(center, factor),
            [moments.rescale_columns(center, factor) for moments in self.validation_folds],
            self.external_validation,
            self.excluded and self.excluded.rescale_columns(center, factor),
        )


def compute_fold_moments(
    dataset: MultiViewDataset,
    featurize: Featurizer,
    widths: Sequence[int],
    splits: Splits | None = None,
    *,
    dtype: type = np.float64,
    device: str = "cpu",
    means: Sequence[np.ndarray] | None = None,
) -> FoldMoments:
    """Stream all ranks' rows through `featurize`. Given the features' `means`, rows may lack views."""
    fold_ids = [0]
    if splits:
        fold_ids = list(range(EXCLUDED if len(splits.excluded_indices) else 0, len(splits) + 1))
    row_offset = dataset.row_offset

    def accumulate_blocks(blocks: BlockIterator) -> list[Moments]:
        accumulators = [
            RunningMoments(widths, dtype, device) if means is None else PairwiseCompleteMoments(means)
            for _ in fold_ids
        ]
        for span, views in blocks:
            row_folds = splits.get_fold_ids(row_offset + np.arange(span.start, span.stop)) if splits else None
            for fold, accumulator in zip(fold_ids, accumulators, strict=True):
                selected = views if row_folds is None else [block[row_folds == fold] for block in views]
                if selected[0].shape[0]:
                    accumulator.add_block(featurize(selected))
            advance(span.stop - span.start)
        return [accumulator.to_moments() for accumulator in accumulators]

    # Every block ends with a pass over a features x features matrix, which many rows must amortize.
    column_count = sum(dataset.column_counts)
    block_size = max(min(4096, 2**25 // column_count), get_block_row_count(max(sum(widths), column_count)))
    bytes_per_thread = 16 * (len(fold_ids) + 1) * sum(widths) ** 2
    with dataset.processes.propagate_errors(), track_progress("Summing the rows", len(dataset)) as advance:
        by_thread = map_blocks_in_threads(dataset, block_size, accumulate_blocks, bytes_per_thread)
    *held_out, training_only = (
        sum(others, first).all_reduce(dataset.processes) for first, *others in zip(*by_thread, strict=True)
    )
    total = sum(held_out, training_only)
    if fold_ids[0] == EXCLUDED:
        return FoldMoments(total, held_out[1:], excluded=held_out[0])
    return FoldMoments(total, held_out)


def compute_pairwise_moments(
    dataset: MultiViewDataset,
    featurize: Featurizer,
    widths: Sequence[int],
    block_size: int,
    *,
    exact_correlations: bool = False,
) -> Moments:
    """The moments of narrow features, where each pair of views uses the rows that have both.

    With `exact_correlations`, cross-covariances are scaled to give the correlations of those rows.
    """
    view_pairs = list(combinations_with_replacement(range(len(widths)), 2))
    accumulators = {(i, j): RunningMoments([widths[i], widths[j]]) for i, j in view_pairs}
    with dataset.processes.propagate_errors():
        for _, blocks in dataset.iter_blocks(block_size, sparse=True):
            masks = [get_observed_row_mask(block) for block in blocks]
            features = featurize(blocks)
            for i, j in view_pairs:
                mask = masks[i] & masks[j]
                accumulators[i, j].add_block([features[i][mask], features[j][mask]])
    joint = Moments.zeros(widths)
    joint.row_count = dataset.total_row_count
    spans = joint.view_slices
    # The diagonal blocks come first, because the others are scaled by them.
    for i, j in sorted(view_pairs, key=lambda pair: pair[0] != pair[1]):
        moments = accumulators[i, j].to_moments().all_reduce(dataset.processes)
        if moments.row_count < 2:
            continue
        block = moments.compute_covariance(0, 1) * (joint.row_count - 1)
        if i == j:
            joint.mean[spans[i]] = moments.mean[: widths[i]]
        elif exact_correlations and moments.row_count < joint.row_count:
            squares = np.concatenate([joint.scatter.diagonal()[spans[view]] for view in (i, j)])
            ratios = np.sqrt(squares / moments.scatter.diagonal().clip(1e-300))
            block = moments.scatter[: widths[i], widths[i] :] * np.outer(*np.split(ratios, [widths[i]]))
        joint.scatter[spans[i], spans[j]] = block
        joint.scatter[spans[j], spans[i]] = block.T
    return joint
