"""One view's rows, read in blocks from arrays, frames, tensors, sparse matrices or lazy objects."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from coview.data.alignment import align_modality, is_mudata
from coview.data.blocks import Block, is_sparse, stack_blocks, to_dense
from coview.data.column_names import deduplicate_names
from coview.data.dataframes import CategoryLabels, convert_dataframe, to_dataframe
from coview.runtime.array_api import Array, convert_like, is_tensor, to_numpy
from coview.runtime.limits import get_block_row_count

RowIndexer = slice | np.ndarray


class Schema(NamedTuple):
    """The shape of one row of a view, and its column names if it has any."""

    shape: tuple[int, ...]
    columns: list[str] | None = None

    @property
    def column_count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class RowSource:
    """A view whose rows are read on demand.

    `values` is an array, a sparse matrix, or any object with `shape`, `dtype` and slicing by rows.
    Such an object sets `supports_fancy_indexing = True` if it also takes an array of row indices.
    """

    values: Any
    columns: list[str] | None = None
    #: The pandas index or `obs_names`, by which per-row metadata is aligned.
    index: Any = None
    #: For a subset of the rows: its length, and the map from its row indices to those of `values`.
    selected_row_count: int | None = None
    index_map: Callable[[np.ndarray], np.ndarray] | None = None
    column_order: np.ndarray | None = None
    category_labels: CategoryLabels | None = None
    #: The input steps that produced these rows.
    steps: tuple[Any, ...] = ()
    #: Whether it may lack some of a model's columns or have more, as gene tables do.
    allows_missing_columns: bool = False
    #: If the user passed a PyTorch tensor: `values` on its device.
    tensor: Any = None
    #: Whether coview selected these rows from the user's, for example as a fold.
    is_subset: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        row_count, *row_shape = map(int, self.values.shape)
        if self.selected_row_count is not None:
            row_count = self.selected_row_count
        return (row_count, *(row_shape or [1]))

    @property
    def column_count(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        """The floating-point type that rows are read as."""
        stored = np.dtype(self.values.dtype)
        return np.dtype(np.float32 if stored.kind == "f" and stored.itemsize <= 4 else np.float64)

    @property
    def schema(self) -> Schema:
        return Schema(tuple(map(int, self.values.shape[1:])), self.columns)

    @property
    def is_in_memory(self) -> bool:
        return type(self.values) is np.ndarray

    @cached_property
    def stored_values_per_row(self) -> int:
        """The number of values that a row occupies in a block: below `column_count` if it is sparse."""
        if isinstance(self.values, np.ndarray) or self.tensor is not None or len(self) == 0:
            return self.column_count
        sample = self.read_block(slice(256))
        if not is_sparse(sample):
            return self.column_count
        return max(min(2 * sample.size // sample.shape[0] + 1, self.column_count - 1), 1)

    @property
    def is_sparse(self) -> bool:
        return self.stored_values_per_row < self.column_count

    def __len__(self) -> int:
        return self.shape[0]

    def read_block(self, rows: RowIndexer = slice(None)) -> Block:
        """The given rows on the host: flat, as floats, and sparse if stored so. Do not write to them."""
        block = _to_block(self._fetch_rows(self._map_rows(rows)))
        if not is_sparse(block):
            block = block.reshape(-1, self.column_count)
        block = block.astype(self.dtype, copy=False)
        return block if self.column_order is None else block[:, self.column_order]

    def read_dense(self, rows: RowIndexer = slice(None)) -> np.ndarray:
        return to_dense(self.read_block(rows))

    def read_shaped(self, rows: RowIndexer = slice(None)) -> np.ndarray:
        """As `read_dense`, with each row in its original shape."""
        return self.read_dense(rows).reshape(-1, *self.shape[1:])

    def read_tensor(self, rows: RowIndexer = slice(None)) -> Array:
        """As `read_dense`, from `tensor` and on its device."""
        rows = self._map_rows(rows)
        block = self.tensor[rows if isinstance(rows, slice) else convert_like(rows, self.tensor)]
        block = block.reshape(-1, self.column_count)
        block = block.float() if self.dtype == np.float32 else block.double()
        return block if self.column_order is None else block[:, convert_like(self.column_order, block)]

    def load_rows(self) -> "RowSource":
        """The same rows in memory."""
        # Tables from files are column-major, from which every fold would gather its rows slowly.
        values = self.read_block() if self.is_sparse else np.ascontiguousarray(self.read_shaped())
        return RowSource(
            values,
            self.columns,
            category_labels=self.category_labels,
            steps=self.steps,
            is_subset=self.is_subset,
        )

    def select_columns(self, columns: np.ndarray) -> "RowSource":
        """A dense source of these columns; nothing is read."""

        def read_rows(rows: RowIndexer) -> np.ndarray:
            return to_dense(self.read_block(rows)[:, columns])

        return RowSource(LazyArray((len(self), len(columns)), self.dtype, read_rows))

    def select_rows(self, rows: np.ndarray) -> "RowSource":
        """A source of the given rows; nothing is read."""
        return self._with_index_map(len(rows), np.asarray(rows).__getitem__)

    def drop_rows(self, rows: np.ndarray) -> "RowSource":
        """A source of all but the given sorted rows, without building an index of the remaining ones."""
        kept_before = rows - np.arange(len(rows))
        return self._with_index_map(
            len(self) - len(rows), lambda indices: indices + np.searchsorted(kept_before, indices, "right")
        )

    def _with_index_map(self, row_count: int, index_map: Callable[[np.ndarray], np.ndarray]) -> "RowSource":
        outer = self.index_map
        composed = index_map if outer is None else lambda indices: outer(index_map(indices))
        return replace(self, selected_row_count=row_count, index_map=composed, index=None)

    def _map_rows(self, rows: RowIndexer) -> RowIndexer:
        if isinstance(rows, slice):
            rows = slice(*rows.indices(len(self)))
        if self.index_map is None:
            return rows
        return self.index_map(to_row_indices(rows))

    @cached_property
    def _has_sparse_storage(self) -> bool:
        return is_sparse(self.values[0:1])

    def _fetch_rows(self, rows: RowIndexer) -> Any:
        values = self.values
        if isinstance(rows, slice) or isinstance(values, np.ndarray) or is_sparse(values):
            return values[rows]
        if len(rows) == 0:
            return np.empty((0, *self.shape[1:]))
        if getattr(values, "supports_fancy_indexing", False):
            return values[rows]
        # Nearby rows are read as one slice, but never more than a block at a time.
        order = np.argsort(rows, kind="stable")
        ascending = rows[order]
        block_size = get_block_row_count(self.column_count) * (16 if self._has_sparse_storage else 1)
        is_break = (np.diff(ascending // block_size) > 0) | (np.diff(ascending) > block_size // 16 + 1)
        runs = [
            _to_block(values[int(run[0]) : int(run[-1]) + 1])[run - run[0]]
            for run in np.split(ascending, np.flatnonzero(is_break) + 1)
        ]
        return stack_blocks(runs)[np.argsort(order)]


@dataclass(frozen=True)
class LazyArray:
    """An array whose rows `read_rows` computes on demand, for a slice or an array of row indices."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read_rows: Callable[[RowIndexer], Any]
    supports_fancy_indexing = True

    def __getitem__(self, rows: RowIndexer) -> Any:
        return self.read_rows(rows)


def to_row_indices(rows: RowIndexer) -> np.ndarray:
    """An index array from a slice with explicit bounds."""
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def with_column_names(values: Any, columns: Sequence[str] | None) -> RowSource:
    """Attach column names to an array or a lazy object."""
    return replace(to_row_source(values), columns=None if columns is None else list(columns))


def to_row_source(data: Any, view: int = 0) -> RowSource:
    """Wrap any supported input, without copying where possible. Of a MuData, wrap modality `view`."""
    if isinstance(data, RowSource):
        return data
    if is_mudata(data):
        return _wrap_modality(data, view)
    if hasattr(data, "var_names") and hasattr(data, "obs_names"):
        return _wrap_anndata(data, view)
    if is_tensor(data):
        return _wrap_tensor(data, view)
    data = to_dataframe(data)
    if hasattr(data, "to_frame") and not hasattr(data, "columns"):
        data = data.to_frame() if getattr(data, "name", None) else data.to_frame("0")
    if hasattr(data, "dtypes") and hasattr(data, "columns"):
        values, names, labels = convert_dataframe(data, view)
        index = data.index if hasattr(data, "iloc") else None
        return replace(_wrap_array(values, view), columns=names, index=index, category_labels=labels or None)
    return _wrap_array(data, view)


def _wrap_array(data: Any, view: int) -> RowSource:
    is_array_like = all(hasattr(data, name) for name in ("shape", "dtype", "__getitem__"))
    if is_sparse(data):
        data = _to_block(data)
    elif np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(float), np.nan)
    elif isinstance(data, np.matrix) or not is_array_like:
        data = np.asarray(data)
    if len(data.shape) == 0:
        raise ValueError(f"View {view} must be an array with a row per sample; got {data!r}.")
    kind = np.dtype(data.dtype).kind
    if kind == "c":
        raise ValueError(f"Complex data not supported: view {view} holds complex numbers.")
    if kind == "O":
        data = np.asarray(data, dtype=np.float64)
    elif kind not in "biuf":
        raise ValueError(f"View {view} holds {data.dtype} values, not numbers. Encode them as numbers.")
    columns = getattr(data, "columns", None)
    return RowSource(data, None if columns is None else deduplicate_names(columns))


def _wrap_tensor(data: Any, view: int) -> RowSource:
    import torch

    tensor = data.detach().to_dense()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if tensor.device.type == "cpu" or tensor.ndim == 0:
        values: Any = to_numpy(tensor)
    else:
        # The tensor is downloaded once, and only if host code reads it.
        download = cache(lambda: to_numpy(tensor))
        values = LazyArray(tuple(tensor.shape), to_numpy(tensor[:0]).dtype, lambda rows: download()[rows])
    return replace(_wrap_array(values, view), tensor=tensor)


def _wrap_anndata(data: Any, view: int) -> RowSource:
    if data.X is None:
        raise ValueError(f"The AnnData of view {view} has no matrix X.")
    return replace(
        to_row_source(data.X, view),
        columns=deduplicate_names(data.var_names),
        index=data.obs_names,
        allows_missing_columns=True,
    )


def _wrap_modality(data: Any, view: int) -> RowSource:
    """Modality number `view` of a MuData, with a row for each of its cells: NaN for those that it lacks."""
    if view >= len(data.mod):
        raise ValueError(f"The MuData has {len(data.mod)} modalities, so none is view {view}.")
    name = list(data.mod)[view]
    source = _wrap_anndata(data.mod[name], view)
    index, row_indices = align_modality(data, name)
    if row_indices is None:
        return source
    if (row_indices >= 0).all():
        return replace(source.select_rows(row_indices), index=index)

    def read_rows(rows: RowIndexer) -> np.ndarray:
        # Dense, since a sparse block cannot mark a row as missing.
        selected = row_indices[rows]
        block = np.full((len(selected), source.column_count), np.nan, source.dtype)
        block[selected >= 0] = source.read_dense(selected[selected >= 0])
        return block

    values = LazyArray((len(index), source.column_count), source.dtype, read_rows)
    return replace(source, values=values, index=index)


def _to_block(rows: Any) -> Any:
    if not is_sparse(rows):
        return np.asarray(rows)
    block = rows.tocsr()
    if not block.has_canonical_format:
        # Steps map the stored entries one by one. The copy is in floats, in which the sums cannot overflow.
        block = block.astype(block.dtype if block.dtype.kind == "f" else np.float64, copy=True)
        block.sum_duplicates()
    return block
