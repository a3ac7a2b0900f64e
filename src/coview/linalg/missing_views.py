"""Moments of rows in which some views are missing."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from coview.data.blocks import to_dense
from coview.linalg.moments import Moments
from coview.runtime.array_api import Array, convert_like, get_namespace, is_tensor


class PairwiseCompleteMoments:
    """Accumulates moments about known `means`, over blocks in which a missing view's row is NaN.

    A row's weight in a view's covariance is the fraction of the other views that it has. A CCA of these
    moments minimizes the distance between each two views over the rows that have both. Mean imputation would
    instead add noise even to views that agree perfectly. The result has the namespace and device of `means`.
    """

    def __init__(self, means: Sequence[Array]) -> None:
        self._sums = Moments.zeros([len(mean) for mean in means], like=means[0])
        self._sums.mean += get_namespace(means[0]).concat(list(means))

    def add_block(self, views: Sequence[Array]) -> None:
        sums = self._sums
        xp = get_namespace(sums.mean)
        slices = sums.view_slices
        blocks = [convert_like(view, sums.mean) - sums.mean[slices[i]] for i, view in enumerate(views)]
        view_counts = sum(xp.astype(~xp.isnan(block).all(axis=1), xp.float64) for block in blocks)
        row_weights = xp.clip(view_counts - 1, 0, None) / (len(blocks) - 1)
        sums.row_count += int(xp.count_nonzero(row_weights))
        for columns, block in zip(slices, blocks, strict=True):
            block[xp.isnan(block)] = 0
            weighted = block * xp.sqrt(row_weights)[:, None]
            sums.scatter[columns, columns] += weighted.T @ weighted
        for i, j in combinations(range(len(blocks)), 2):
            sums.scatter[slices[i], slices[j]] += blocks[i].T @ blocks[j]
            sums.scatter[slices[j], slices[i]] = sums.scatter[slices[i], slices[j]].T

    def to_moments(self) -> Moments:
        return self._sums


def mask_missing_views(features: Sequence[Array], observed_masks: Sequence[Array]) -> list[Array]:
    """Return each view's features, with NaN in the rows where its mask is false."""
    blocks = [block if is_tensor(block) else to_dense(block) for block in features]
    return [
        get_namespace(block).where(convert_like(mask, block)[:, None], block, np.nan)
        for block, mask in zip(blocks, observed_masks, strict=True)
    ]
