"""Shuffled batches, from memory or from disk. Every batch is a function of the seed and the step."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from coview.data.blocks import CenteredSparseMatrix, get_observed_row_mask, stack_blocks, to_dense
from coview.data.dataset import MultiViewDataset
from coview.data.sources import RowSource
from coview.runtime.limits import get_block_row_count
from coview.runtime.threads import prefetch_items
from coview.training.input_basis import InputBasis

#: Larger data is streamed through two shuffle buffers of this size.
SHUFFLE_BUFFER_BYTES = 2**27
#: The limits on the scaled rows that are cached for the whole fit, for data in memory and on disk.
MAX_RESIDENT_BYTES = 2**32
MAX_DISK_CACHE_BYTES = 2 * SHUFFLE_BUFFER_BYTES
# A buffer is filled from this many random positions, so that a sorted file gives mixed batches.
_SEGMENTS_PER_BUFFER = 256


@dataclass
class MicroBatch:
    """The rows `row_indices` of `views`, which pass through the networks together."""

    #: Each view's scaled rows: a tensor on the device, or a `CenteredSparseMatrix` on the CPU.
    views: list[Any]
    #: For each view, whether each row has it; `None` if all rows have all views.
    presence_masks: list[Tensor] | None
    row_indices: Tensor

    def with_rows(self, row_indices: Tensor) -> "MicroBatch":
        return MicroBatch(self.views, self.presence_masks, row_indices)

    def get_view(self, view: int) -> Any:
        rows = self.views[view]
        if isinstance(rows, CenteredSparseMatrix):
            return rows[self.row_indices.cpu().numpy()]
        return rows.index_select(0, self.row_indices)


@dataclass
class Batch:
    """This rank's part of a batch, which starts at `row_offset` of the `global_size` rows of all ranks."""

    micro_batch_loaders: list[Callable[[], MicroBatch]]
    row_offset: int
    global_size: int


@dataclass
class DeviceLoader:
    """Reads rows, scales them and moves them to the device."""

    input_bases: Sequence[InputBasis]
    dtype: torch.dtype
    device: torch.device
    has_missing_views: bool

    def load_rows(self, dataset: MultiViewDataset, indices: np.ndarray | None = None) -> MicroBatch:
        row_count = len(dataset if indices is None else indices)
        dtype = np.float64 if self.dtype == torch.float64 else np.float32
        views: list[Any] = [
            []
            if basis.is_sparse
            else torch.empty((row_count, basis.n_features), dtype=self.dtype, device=self.device)
            for basis in self.input_bases
        ]
        is_present = np.ones((len(views), row_count if self.has_missing_views else 0), dtype=bool)
        block_size = max(get_block_row_count(sum(dataset.column_counts)) // 4, 1)
        for start in range(0, max(row_count, 1), block_size):
            rows = slice(start, start + block_size)
            for view, (source, basis) in enumerate(zip(dataset.sources, self.input_bases, strict=True)):
                block = source.read_block(rows if indices is None else indices[rows])
                if basis.is_sparse:
                    views[view].append(basis.pipeline.scaler.scale_sparse(csr_array(block), dtype))
                else:
                    views[view][rows] = torch.from_numpy(basis(to_dense(block), dtype))
                if self.has_missing_views:
                    is_present[view, rows] = get_observed_row_mask(block)
        for view, blocks in enumerate(views):
            if isinstance(blocks, list):
                matrix = stack_blocks([block.matrix for block in blocks])
                views[view] = CenteredSparseMatrix(matrix, blocks[0].offset)
        masks = list(torch.from_numpy(is_present).to(self.device)) if self.has_missing_views else None
        return MicroBatch(views, masks, torch.arange(row_count, device=self.device))

    def load_replicated_sample(self, dataset: MultiViewDataset, max_rows: int) -> MicroBatch:
        """Load the same sample of all ranks' rows on every rank."""
        views = dataset.subsample_rows(max_rows).gather_views(sparse=True)
        return self.load_rows(MultiViewDataset([RowSource(rows) for rows in views]))


class BatchLoader:
    """Each rank contributes to a batch in proportion to its rows. Leftover rows differ between epochs."""

    def __init__(
        self, dataset: MultiViewDataset, loader: DeviceLoader, batch_size: int, chunk_size: int, seed: int
    ) -> None:
        self.processes = dataset.processes
        self._dataset = dataset
        self._loader = loader
        self._chunk_size = chunk_size
        self._seed = seed
        self._set_batch_size(batch_size)
        row_size = sum(basis.sparse_row_size or basis.n_features for basis in loader.input_bases)
        row_bytes = row_size * loader.dtype.itemsize
        if loader.device.type == "cuda":
            max_bytes = torch.cuda.get_device_properties(loader.device).total_memory // 3
        elif all(source.is_in_memory for source in dataset.sources):
            max_bytes = MAX_RESIDENT_BYTES
        else:
            max_bytes = MAX_DISK_CACHE_BYTES
        self._cache = loader.load_rows(dataset) if len(dataset) * row_bytes <= max_bytes else None
        self._buffer_row_count = max(SHUFFLE_BUFFER_BYTES // row_bytes, 1)

    def with_batch_size(self, batch_size: int) -> "BatchLoader":
        """Return an independently shuffled loader that shares this one's cache."""
        loader = copy(self)
        loader._seed += 1
        loader._set_batch_size(batch_size)
        return loader

    def _set_batch_size(self, batch_size: int) -> None:
        total_rows = self._dataset.total_row_count
        self.steps_per_epoch = total_rows // batch_size
        epoch_rows = self.steps_per_epoch * batch_size
        self._rows_per_rank = [
            -(-count * epoch_rows // total_rows) for count in self._dataset.row_counts_by_rank
        ]

    def iter_batches(self, start_step: int, stop_step: int) -> Generator[Batch, None, None]:
        """Yield the batches of `range(start_step, stop_step)`, with steps counted over all epochs."""
        is_streaming = self._cache is None
        epoch_steps = buffer_steps = self.steps_per_epoch
        if is_streaming:
            rows_per_step = math.ceil(self._rows_per_rank[self.processes.rank] / epoch_steps)
            buffer_steps = max(self._buffer_row_count // max(rows_per_step, 1), 1)
        buffer_keys = (
            (epoch, range(start, min(start + buffer_steps, epoch_steps)))
            for epoch in range(start_step // epoch_steps, math.ceil(stop_step / epoch_steps))
            for start in range(0, epoch_steps, buffer_steps)
            if start_step - buffer_steps < epoch * epoch_steps + start < stop_step
        )
        for buffer in (prefetch_items if is_streaming else map)(self._load_buffer, buffer_keys):
            yield from (batch for step, batch in buffer if start_step <= step < stop_step)
            del buffer

    def _load_buffer(self, key: tuple[int, range]) -> Iterator[tuple[int, Batch]]:
        epoch, steps = key
        rank = self.processes.rank
        rng = np.random.default_rng([self._seed, epoch, steps.start, rank])
        if self._cache is not None:
            buffer = self._cache
            order = rng.permutation(len(self._dataset))
        else:
            indices = self._sample_buffer_rows(epoch, steps)
            order = rng.permutation(len(indices))
            if len(indices) > self._buffer_row_count:
                # One batch exceeds the buffer, so each micro-batch is read when it is needed.
                return self._iter_buffer_batches(
                    epoch,
                    steps,
                    lambda rows: self._loader.load_rows(self._dataset, np.sort(indices[order[rows]])),
                )
            buffer = self._loader.load_rows(self._dataset, indices)
        device_order = torch.from_numpy(order).to(self._loader.device)
        return self._iter_buffer_batches(epoch, steps, lambda rows: buffer.with_rows(device_order[rows]))

    def _iter_buffer_batches(
        self, epoch: int, steps: range, load: Callable[[slice], MicroBatch]
    ) -> Iterator[tuple[int, Batch]]:
        rank = self.processes.rank
        start = 0
        for step in steps:
            sizes = [
                stop - first
                for first, stop in zip(
                    self._get_row_offsets(step), self._get_row_offsets(step + 1), strict=True
                )
            ]
            # Batch normalization is synchronized per micro-batch, so all ranks need the same number.
            chunk_count = math.ceil(max(sizes) / self._chunk_size)
            bounds = [start + sizes[rank] * chunk // chunk_count for chunk in range(chunk_count + 1)]
            loaders: list[Callable[[], MicroBatch]] = [
                partial(load, slice(*pair)) for pair in pairwise(bounds)
            ]
            yield epoch * self.steps_per_epoch + step, Batch(loaders, sum(sizes[:rank]), sum(sizes))
            start += sizes[rank]

    def _get_row_offsets(self, step: int) -> list[int]:
        """Return the number of rows that each rank has contributed to an epoch before `step`."""
        return [count * step // self.steps_per_epoch for count in self._rows_per_rank]

    def _sample_buffer_rows(self, epoch: int, steps: range) -> np.ndarray:
        """Return the row indices of `steps`. An epoch visits contiguous segments in random order."""
        rank = self.processes.rank
        row_count = len(self._dataset)
        segment_size = max(self._buffer_row_count // _SEGMENTS_PER_BUFFER, 1)
        rng = np.random.default_rng([self._seed, epoch, rank])
        segments = rng.permutation(math.ceil(row_count / segment_size))
        positions = np.arange(
            self._get_row_offsets(steps.start)[rank], self._get_row_offsets(steps.stop)[rank]
        )
        indices = segments[positions // segment_size] * segment_size + positions % segment_size
        return np.sort((indices + rng.integers(row_count)) % row_count)
