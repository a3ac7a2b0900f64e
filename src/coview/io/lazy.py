"""Out-of-core arrays, which are read one block of rows at a time. Sparse rows stay sparse."""

import math
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from coview.data.blocks import is_sparse, stack_blocks
from coview.runtime.limits import get_block_row_count

# Reading this many unused sparse rows costs about as much as starting another read.
_MAX_COALESCED_ROW_DISTANCE = 16


@dataclass(frozen=True)
class LazyRows:
    """An array whose `read_rows(start, stop)` loads consecutive rows, as a CSR matrix if `is_sparse`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read_rows: Callable[[int, int], Any]
    is_sparse: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def supports_fancy_indexing(self) -> bool:
        """Whether `RowSource` should pass index arrays to this class, which keeps the rows sparse."""
        return self.is_sparse

    def __getitem__(self, rows: slice | np.ndarray) -> Any:
        if not isinstance(rows, slice):
            return self._gather_rows(rows) if len(rows) else self[:0]
        start, stop, step = rows.indices(len(self))
        if start < stop:
            return self.read_rows(start, stop) if step == 1 else self.read_rows(start, stop)[::step]
        empty = np.empty((0, *self.shape[1:]), self.dtype)
        return scipy.sparse.csr_array(empty) if self.is_sparse else empty

    def _gather_rows(self, rows: np.ndarray) -> Any:
        indices, inverse = np.unique(rows, return_inverse=True)
        is_distant = np.diff(indices) > _MAX_COALESCED_ROW_DISTANCE
        is_new_block = np.diff(indices // get_block_row_count(self.shape[1])) > 0
        runs = np.split(indices, np.flatnonzero(is_distant | is_new_block) + 1)
        block = stack_blocks([self.read_rows(int(run[0]), int(run[-1]) + 1)[run - run[0]] for run in runs])
        return block if np.array_equal(indices, rows) else block[inverse]


def is_on_disk(values: Any) -> bool:
    """Return whether the rows are read on demand."""
    return isinstance(values, np.memmap) or not (isinstance(values, np.ndarray) or is_sparse(values))


def has_sparse_rows(values: Any) -> bool:
    """Return whether slices of rows are sparse, in memory or on disk."""
    return is_sparse(values) or getattr(values, "is_sparse", False)


def iter_block_slices(shape: Sequence[int]) -> Iterator[slice]:
    """Yield consecutive row slices, each of about `BLOCK_VALUES` values."""
    step = get_block_row_count(math.prod(shape[1:]))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def open_hdf5_rows(dataset: Any, field: str | None = None) -> Any:
    """Open an HDF5 dataset, or one field of a compound dataset, for slicing by rows.

    PyTables stores booleans as bitfields, which h5py reports as uint8 but cannot convert. They are read with
    the file's type as the memory type.
    """
    from h5py import h5s, h5t

    dtype = dataset.dtype if field is None else dataset.dtype[field]
    shape = (*dataset.shape, *dtype.shape)
    if dtype.base != np.uint8 or not dataset.shape:
        return (
            dataset
            if field is None
            else LazyRows(shape, dtype.base, lambda start, stop: dataset[field, start:stop])
        )
    memory_type = dataset.id.get_type()
    if field is not None:
        field_type = memory_type.get_member_type(dataset.dtype.names.index(field))
        memory_type = h5t.create(h5t.COMPOUND, dtype.itemsize)
        memory_type.insert(field.encode(), 0, field_type)

    def read_rows(start: int, stop: int) -> np.ndarray:
        counts = (stop - start, *dataset.shape[1:])
        selection = dataset.id.get_space()
        selection.select_hyperslab((start,) + (0,) * (dataset.ndim - 1), counts)
        block = np.empty(counts, dtype)
        dataset.id.read(h5s.create_simple(counts), selection, block, memory_type)
        return block

    return LazyRows(shape, dtype.base, read_rows)


def open_lazy_csr(name: object, data: Any, indices: Any, indptr: Any, shape: Sequence[int]) -> LazyRows:
    """Open a CSR matrix whose three arrays are on disk."""
    has_valid_shapes = (
        len(data.shape) == 1 and indices.shape == data.shape and indptr.shape == (shape[0] + 1,)
    )
    if (
        not has_valid_shapes
        or data.dtype.kind not in "biuf"
        or {indices.dtype.kind, indptr.dtype.kind} - set("iu")
    ):
        raise ValueError(f"{name} is not a sparse matrix of {shape[0]:,} rows of real numbers.")
    # SciPy has no sparse matrices of half precision.
    dtype = np.dtype(np.float32 if data.dtype == np.float16 else data.dtype.newbyteorder("="))

    def read_rows(start: int, stop: int) -> Any:
        offsets = indptr[start : stop + 1].astype(np.int64)
        entries = slice(int(offsets[0]), int(offsets[-1]))
        arrays = (data[entries].astype(dtype, copy=False), indices[entries], offsets - offsets[0])
        try:
            return to_validated_csr(scipy.sparse.csr_array(arrays, shape=(stop - start, int(shape[1]))))
        except ValueError as error:
            raise ValueError(f"{name} is damaged: {error}.") from None

    return LazyRows((int(shape[0]), int(shape[1])), dtype, read_rows, is_sparse=True)


def to_validated_csr(matrix: Any) -> Any:
    """Validate a file's sparse matrix and convert it to CSR. SciPy crashes on an out-of-range index."""
    if hasattr(matrix, "check_format"):
        matrix.check_format()
        if np.any(np.diff(matrix.indptr) < 0):
            raise ValueError("its index pointers decrease")
    return matrix.tocsr()


def take_columns(values: Any, columns: Sequence[int]) -> Any:
    """Select columns without loading rows that are on disk. The index -1 gives a column of NaN."""
    indices = np.asarray(columns, dtype=np.intp)
    if np.array_equal(indices, np.arange(values.shape[1])):
        return values
    has_missing = np.any(indices < 0)
    dtype = np.result_type(values.dtype, np.float32) if has_missing else values.dtype

    def select_columns(block: Any) -> Any:
        if not has_missing:
            return block[:, indices]
        nan_column = np.full((block.shape[0], 1), np.nan, dtype)
        if is_sparse(block):
            return scipy.sparse.hstack([block, scipy.sparse.csr_array(nan_column)], "csr", dtype)[:, indices]
        return np.hstack([block, nan_column], dtype=dtype)[:, indices]

    def read_rows(start: int, stop: int) -> Any:
        # The block size must follow the source's width, which can be much larger than the result's.
        blocks = iter_block_slices((stop - start, values.shape[1]))
        return stack_blocks(
            [select_columns(values[start + rows.start : start + rows.stop]) for rows in blocks]
        )

    if not is_on_disk(values):
        return select_columns(values)
    return LazyRows((values.shape[0], len(indices)), dtype, read_rows, has_sparse_rows(values))


def stack_rows(parts: Sequence[Any]) -> LazyRows:
    """Concatenate arrays lazily along the first axis."""
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])
    dtype = np.result_type(*{part.dtype for part in parts})

    def read_rows(start: int, stop: int) -> np.ndarray:
        overlapping = np.flatnonzero((starts[:-1] < stop) & (starts[1:] > start)).tolist()
        blocks = [parts[i][max(start - starts[i], 0) : stop - starts[i]] for i in overlapping]
        return np.concatenate(blocks, dtype=dtype)

    return LazyRows((int(starts[-1]), *parts[0].shape[1:]), dtype, read_rows)


def reorder_on_disk(values: Any, rows: np.ndarray) -> np.memmap | LazyRows:
    """Copy `rows` to a temporary file, in one sequential pass over a source with slow random access."""
    order = np.argsort(rows)
    blocks = _iter_selected_rows(values, rows[order])
    if has_sparse_rows(values):
        return _write_sparse_copy(values, blocks, np.argsort(order))
    with tempfile.TemporaryFile() as file:
        # Preallocate, so that a full disk raises OSError instead of SIGBUS in the memory map.
        for block in iter_block_slices((len(rows), *values.shape[1:])):
            file.write(np.zeros((block.stop - block.start, *values.shape[1:]), values.dtype).data)
        file.flush()
        copy = np.memmap(file, values.dtype, "r+", shape=(len(rows), *values.shape[1:]))
    for positions, selected in blocks:
        copy[order[positions]] = selected
    return copy


def _iter_selected_rows(values: Any, sorted_rows: np.ndarray) -> Iterator[tuple[slice, Any]]:
    """Yield blocks of the selected rows, each with its slice of `sorted_rows`."""
    for block in iter_block_slices(values.shape):
        first, last = np.searchsorted(sorted_rows, [block.start, block.stop])
        if first < last:
            yield slice(first, last), values[block][sorted_rows[first:last] - block.start]


def _write_sparse_copy(values: Any, blocks: Iterator[tuple[slice, Any]], order: np.ndarray) -> LazyRows:
    """Write the blocks to a file with fast random access. Row i of the result is their row `order[i]`."""
    entry_dtype = np.dtype([("value", values.dtype), ("column", np.int32)])
    lengths = np.zeros(len(order), np.int64)
    file = tempfile.TemporaryFile()  # noqa: SIM115
    for rows, block in blocks:
        lengths[rows] = np.diff(block.indptr)
        file.write(np.rec.fromarrays([block.data, block.indices], dtype=entry_dtype).tobytes())
    # An empty file cannot be mapped.
    file.write(bytes(entry_dtype.itemsize))
    file.flush()
    starts = np.cumsum(lengths) - lengths

    def read_rows(start: int, stop: int) -> Any:
        rows = order[start:stop]
        indptr = np.r_[0, np.cumsum(lengths[rows])]
        # Mapped again for each read, so that the pages do not stay resident.
        mapped = np.memmap(file, entry_dtype, "r")
        entries = mapped[np.repeat(starts[rows] - indptr[:-1], lengths[rows]) + np.arange(indptr[-1])]
        arrays = (entries["value"].copy(), entries["column"].copy(), indptr)
        return scipy.sparse.csr_array(arrays, shape=(len(rows), values.shape[1]))

    weakref.finalize(read_rows, file.close)
    return LazyRows((len(order), values.shape[1]), values.dtype, read_rows, is_sparse=True)
