"""Blocks: flat rows of one view in memory, as an array, a tensor or a SciPy CSR matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from coview.runtime.array_api import Array, get_namespace, is_tensor, to_numpy

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Block: TypeAlias = "np.ndarray | csr_array"


def is_sparse(values: Any) -> bool:
    """Whether this is a SciPy sparse matrix, without importing SciPy."""
    return hasattr(values, "tocsr")


def should_stay_sparse(block: Any) -> bool:
    """Whether the block is wide and sparse enough for sparse products to beat dense ones."""
    return is_sparse(block) and block.shape[1] >= 500 and block.nnz < 0.05 * block.shape[0] * block.shape[1]


def to_dense(block: Any) -> Array:
    if is_tensor(block):
        return block
    return np.asarray(block.toarray() if hasattr(block, "toarray") else block)


def stack_blocks(blocks: Sequence[Any]) -> Block:
    """Concatenate blocks by rows; the result is sparse if they all are."""
    if len(blocks) == 1:
        return blocks[0]
    if not all(map(is_sparse, blocks)):
        return np.concatenate([to_dense(block) for block in blocks])
    from scipy import sparse

    return sparse.vstack(blocks, format="csr")


def with_sparse_values(block: Any, values: np.ndarray) -> Block:
    """A sparse block with the same sparsity pattern and other values."""
    return type(block)((values, block.indices, block.indptr), shape=block.shape)


@dataclass(frozen=True)
class CenteredSparseMatrix:
    """`matrix - offset`, where the matrix is sparse and the difference is never formed."""

    matrix: Any
    offset: np.ndarray
    # Makes NumPy defer `array @ self` to `__rmatmul__`.
    __array_ufunc__ = None

    def __len__(self) -> int:
        return self.matrix.shape[0]

    def __getitem__(self, rows: Any) -> "CenteredSparseMatrix":
        return CenteredSparseMatrix(self.matrix[rows], self.offset)

    def __matmul__(self, right: np.ndarray) -> np.ndarray:
        return self.matrix @ right - self.offset @ right

    def __rmatmul__(self, left: np.ndarray) -> np.ndarray:
        return (self.matrix.T @ left.T).T - np.outer(left.sum(axis=1), self.offset)

    def toarray(self) -> np.ndarray:
        return self.matrix.toarray() - self.offset


def compute_squared_row_norms(rows: Any) -> Array:
    """Of an array, a tensor or a `CenteredSparseMatrix`."""
    if is_tensor(rows):
        return get_namespace(rows).sum(rows * rows, axis=1)
    if not isinstance(rows, CenteredSparseMatrix):
        return np.einsum("ij,ij->i", rows, rows)
    squares = with_sparse_values(rows.matrix, rows.matrix.data**2) @ np.ones_like(rows.offset)
    return squares - 2 * (rows.matrix @ rows.offset) + rows.offset @ rows.offset


def get_observed_row_mask(block: Any) -> Array:
    """Whether each row has any value that is not NaN."""
    if is_sparse(block):
        return np.ones(block.shape[0], bool)
    if is_tensor(block):
        return ~block.isnan().all(dim=1)
    # The first column settles most rows.
    is_observed = ~np.isnan(block[:, 0])
    is_observed[~is_observed] = ~np.isnan(block[~is_observed]).all(axis=1)
    return is_observed


def validate_values(
    block: Any, view: int, row_indices: Any, columns: Sequence[str] | None, allow_missing: bool
) -> None:
    """Reject infinity, values whose square overflows, and NaN unless `allow_missing` is set.

    `row_indices` holds each row's index in the user's data, for the error message.
    """
    limit = min(1e140, float(get_namespace(block).finfo(block.dtype).max))
    values = block.data if is_sparse(block) else block
    if 0 in values.shape or (-limit <= values.min() and values.max() <= limit):
        return
    cells = to_numpy(to_dense(block))
    is_invalid = np.abs(cells) > limit if allow_missing else ~(np.abs(cells) <= limit)
    if not is_invalid.any():
        return
    row, column = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
    value = cells[row, column]
    location = (
        f"row {row_indices[row]}, column {repr(columns[column]) if columns else column} (counted from 0)"
    )
    if np.isnan(value):
        raise ValueError(
            f"View {view} has NaN at {location}. Impute it, or use missing='auto' or missing='mean'."
        )
    description = "infinity" if np.isinf(value) else f"{value:g}, too large to square,"
    raise ValueError(f"View {view} has {description} at {location}. Replace or remove it.")
