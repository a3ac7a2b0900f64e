"""Row counts, means and scatter matrices: the mergeable sufficient statistics of a CCA."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, combinations, pairwise

import numpy as np

from coview.data.blocks import CenteredSparseMatrix, is_sparse, should_stay_sparse, to_dense
from coview.runtime.array_api import (
    Array,
    cast_array,
    convert_like,
    get_namespace,
    is_tensor,
    to_device,
    to_numpy,
)
from coview.runtime.distributed import ProcessGroup
from coview.runtime.limits import get_block_row_count
from coview.serialization.records import Serializable

# In standard deviations. A mean of this size costs the covariance five bits of precision.
_MAX_UNSHIFTED_MEAN = 5
_SHIFT_SAMPLE_ROWS = 256


@dataclass
class Moments(Serializable, record="moments", fields="column_counts:widths row_count:count mean scatter"):
    """The moments of the concatenated columns of several views, as float64 arrays or tensors."""

    column_counts: list[int]
    row_count: int
    mean: Array
    scatter: Array

    @classmethod
    def zeros(cls, widths: Sequence[int], like: Array = None) -> "Moments":
        """Return the moments of no rows, in the namespace and on the device of `like`."""
        xp = get_namespace(like)
        options = {"dtype": xp.float64, "device": like.device if is_tensor(like) else None}
        size = sum(widths)
        return cls(list(widths), 0, xp.zeros(size, **options), xp.zeros((size, size), **options))

    @classmethod
    def from_views(cls, views: Sequence[Array]) -> "Moments":
        running = RunningMoments([view.shape[1] for view in views])
        running.add_block(views)
        return running.to_moments()

    @classmethod
    def from_rows(cls, views: Sequence[Array], rows: np.ndarray) -> "Moments":
        """Return the moments of the rows with the given indices, copying one block at a time."""
        widths = [view.shape[1] for view in views]
        running = RunningMoments(widths)
        block_size = get_block_row_count(sum(widths))
        for start in range(0, len(rows), block_size):
            running.add_block([view[rows[start : start + block_size]] for view in views])
        return running.to_moments()

    @property
    def view_slices(self) -> list[slice]:
        """The columns of each view."""
        return get_slices(self.column_counts)

    def to_device(self, device: str) -> "Moments":
        """Upload the moments, so that `solve_cca` and `RidgeSearch` run on `device`."""
        return replace(self, mean=to_device(self.mean, device), scatter=to_device(self.scatter, device))

    def to_numpy(self) -> "Moments":
        return replace(self, mean=to_numpy(self.mean), scatter=to_numpy(self.scatter))

    def compute_covariance(self, first: int, second: int) -> Array:
        """Return the covariance of the columns of view `first` with those of view `second`."""
        slices = self.view_slices
        return self.scatter[slices[first], slices[second]] / (self.row_count - 1)

    def select_leading_columns(self, count: int) -> "Moments":
        """Return the moments of the first `count` columns of each view."""
        columns = np.concatenate([view.start + np.arange(count) for view in self.view_slices])
        scatter = self.scatter[columns[:, None], columns]
        return Moments([count] * len(self.column_counts), self.row_count, self.mean[columns], scatter)

    def __add__(self, other: "Moments") -> "Moments":
        return self._merge_moments(other, 1)

    def __sub__(self, other: "Moments") -> "Moments":
        """Return the moments of the rows that remain after removing those of `other`."""
        return self._merge_moments(other, -1)

    def all_reduce(self, processes: ProcessGroup) -> "Moments":
        """Return the moments of all ranks' rows."""
        if processes.world_size == 1:
            return self
        gathered = processes.all_gather((self.row_count, to_numpy(self.mean)))
        row_counts, means = map(np.array, zip(*gathered, strict=True))
        mean = row_counts @ means / max(row_counts.sum(), 1)
        deviations = means - mean
        scatter = (
            processes.all_reduce_array(to_numpy(self.scatter)) + (deviations.T * row_counts) @ deviations
        )
        mean, scatter = (convert_like(values, self.mean) for values in (mean, scatter))
        return Moments(self.column_counts, int(row_counts.sum()), mean, scatter)

    def rescale_columns(self, center: Array, factor: Array) -> "Moments":
        """Return the moments of `(rows - center) * factor`."""
        factor = convert_like(factor, self.mean)
        scatter = self.scatter * factor
        scatter *= factor[:, None]
        return replace(self, mean=(self.mean - convert_like(center, self.mean)) * factor, scatter=scatter)

    def _merge_moments(self, other: "Moments", sign: int) -> "Moments":
        if other.row_count == 0 or self.row_count == 0:
            return self if self.row_count else other
        row_count = self.row_count + sign * other.row_count
        fraction = sign * other.row_count / row_count
        difference = other.mean - self.mean
        scatter = difference[:, None] * (difference * (self.row_count * fraction))
        scatter += self.scatter
        if sign > 0:
            scatter += other.scatter
        else:
            scatter -= other.scatter
        return Moments(self.column_counts, row_count, self.mean + difference * fraction, scatter)


class RunningMoments:
    """Accumulates moments over blocks of rows.

    A view with a large mean is shifted by the mean of its first rows, to avoid cancellation. Any other view
    is used without a copy.

    Args:
        widths: The column count of each view.
        dtype: The dtype of the matrix products. The sums are always float64.
        device: With "cpu", the result has the namespace and device of the blocks. Otherwise each dense
            block is uploaded once, the sums stay on that device, and the result is downloaded to NumPy.
    """

    def __init__(self, widths: Sequence[int], dtype: type = np.float64, device: str = "cpu") -> None:
        self._sums = Moments.zeros(widths)
        self._dtype = dtype
        self._device = device
        self._shifts = [np.zeros(width) for width in widths]

    def add_block(self, views: Sequence[Array]) -> None:
        """Add the same rows of each view: arrays, tensors, sparse matrices or `CenteredSparseMatrix`."""
        blocks = [self._shift_block(block, view) for view, block in enumerate(views)]
        row_count = blocks[0].shape[0]
        if row_count == 0:
            return
        tensor = next(filter(is_tensor, blocks), None)
        if tensor is not None and not is_tensor(self._sums.mean):
            self._move_sums(tensor)
        sums = self._sums
        slices = sums.view_slices
        sums.row_count += row_count
        ones = np.ones((row_count, 1), self._dtype)
        for i, block in enumerate(blocks):
            _add_product(sums.mean[None, slices[i]], ones, block)
            for j in range(i, len(blocks)):
                _add_product(sums.scatter[slices[i], slices[j]], block, blocks[j])

    def to_moments(self) -> Moments:
        """Return the moments. They reuse the memory of the sums, so no block can be added afterwards."""
        sums = self._sums
        del self._sums
        for first, second in combinations(sums.view_slices, 2):
            sums.scatter[second, first] = sums.scatter[first, second].T
        mean = sums.mean / max(sums.row_count, 1)
        # Centering in blocks avoids a temporary array of the scatter matrix's size.
        for start in range(0, len(mean), 64):
            sums.scatter[start : start + 64] -= sums.mean[start : start + 64, None] * mean
        sums.mean = mean + convert_like(np.concatenate(self._shifts), mean)
        return sums if self._device == "cpu" else sums.to_numpy()

    def _move_sums(self, tensor: Array) -> None:
        host_sums = self._sums
        self._sums = Moments.zeros(host_sums.column_counts, like=tensor)
        # Earlier blocks may have been sparse, and so summed on the host.
        if host_sums.row_count:
            self._sums.row_count = host_sums.row_count
            self._sums.mean += convert_like(host_sums.mean, self._sums.mean)
            self._sums.scatter += convert_like(host_sums.scatter, self._sums.mean)

    def _shift_block(self, block: Array, view: int) -> Array:
        is_first = self._sums.row_count == 0
        matrix, offset = (
            (block.matrix, block.offset) if isinstance(block, CenteredSparseMatrix) else (block, 0)
        )
        if should_stay_sparse(matrix) and (is_first or np.all(self._shifts[view] == -offset)):
            self._shifts[view] = np.zeros(matrix.shape[1]) - offset
            return matrix.astype(self._dtype, copy=False)
        if not is_tensor(block):
            block = to_dense(block)
        if is_first and len(block):
            self._shifts[view] = self._choose_shift(to_numpy(block[:_SHIFT_SAMPLE_ROWS]))
        block = to_device(block, self._device)
        if self._shifts[view].any():
            block = block - get_namespace(block).asarray(self._shifts[view], device=block.device)
        return cast_array(block, self._dtype)

    def _choose_shift(self, sample: np.ndarray) -> np.ndarray:
        mean = sample.mean(axis=0, dtype=np.float64)
        if np.any(np.abs(mean) > _MAX_UNSHIFTED_MEAN * sample.std(axis=0, dtype=np.float64)):
            return mean.astype(np.result_type(sample.dtype, self._dtype))
        return np.zeros_like(mean)


def _add_product(total: Array, left: Array, right: Array) -> None:
    """Add `left.T @ right` to `total` in place. If `left is right`, NumPy computes only one triangle."""
    if is_sparse(left) or is_sparse(right):
        product = to_dense(to_numpy(left).T @ to_numpy(right))
    elif is_tensor(left) or is_tensor(right):
        tensor = left if is_tensor(left) else right
        product = convert_like(left, tensor).T @ convert_like(right, tensor)
    else:
        product = left.T @ right
    total += convert_like(product, total) if is_tensor(total) else product


def get_slices(sizes: Sequence[int]) -> list[slice]:
    """Return consecutive slices of the given sizes."""
    return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


def compute_column_correlations(first: Array, second: Array) -> Array:
    """Return Pearson's r of each column of `first` with the same column of `second`; 0 for a constant."""
    xp = get_namespace(first)
    first, second = (view - view.mean(axis=0, dtype=xp.float64) for view in (first, second))
    return compute_pearson((first * second).sum(axis=0), (first**2).sum(axis=0), (second**2).sum(axis=0))


def compute_pearson(products: Array, first_squares: Array, second_squares: Array) -> Array:
    """Return correlations from centered sums of products and of squares; 0 where a sum of squares is 0."""
    xp = get_namespace(products)
    norms = xp.sqrt(xp.clip(first_squares, 0, None) * xp.clip(second_squares, 0, None))
    return xp.clip(xp.where(norms > 0, products / xp.where(norms > 0, norms, 1), 0), -1, 1)


def compute_component_correlations(moments: Moments) -> Array:
    """Return each column's correlation with the same column of the other views, averaged over view pairs."""
    squares = moments.scatter.diagonal()
    correlations = [
        compute_pearson(moments.scatter[first, second].diagonal(), squares[first], squares[second])
        for first, second in combinations(moments.view_slices, 2)
    ]
    return get_namespace(squares).stack(correlations).mean(axis=0)
