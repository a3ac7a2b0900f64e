"""The matrix factorizations whose calls differ between SciPy and PyTorch.

NumPy and SciPy each bundle a BLAS with its own threads, which compete if calls alternate between the two. The
exact solve therefore uses SciPy's, through this module, and the ridge search uses NumPy's.
"""

import numpy as np
import scipy

from coview.runtime.array_api import Array, convert_like, get_namespace, is_tensor, to_numpy


def compute_lower_gram(matrix: Array, transpose: bool) -> Array:
    """Return a matrix whose lower triangle is that of `M @ M.T`, or of `M.T @ M` if `transpose`."""
    if is_tensor(matrix):
        return matrix.T @ matrix if transpose else matrix @ matrix.T
    return scipy.linalg.blas.dsyrk(1, matrix.T, trans=not transpose, lower=1)


def solve_triangular(lower: Array, right: Array, *, transpose: bool = False) -> Array:
    """Solve `lower @ x = right`, or `lower.T @ x = right` if `transpose`. May overwrite `right`."""
    if is_tensor(lower):
        linalg = get_namespace(lower).linalg
        return linalg.solve_triangular(lower.T if transpose else lower, right, upper=transpose)
    # Solving the transposed system lets BLAS work in place on row-major arrays.
    return scipy.linalg.blas.dtrsm(1, lower.T, right.T, side=1, trans_a=transpose, overwrite_b=1).T


def compute_top_eigenvectors(symmetric: Array, count: int) -> Array:
    """Return the eigenvectors of the `count` largest eigenvalues, largest first, from the lower triangle."""
    xp = get_namespace(symmetric)
    if not is_tensor(symmetric):
        subset = (len(symmetric) - count, len(symmetric) - 1)
        vectors = scipy.linalg.eigh(symmetric, subset_by_index=subset, check_finite=False)[1]
        # LAPACK's subset solver can return too few vectors when many eigenvalues coincide.
        if vectors.shape[1] == count:
            return np.ascontiguousarray(vectors[:, ::-1])
    return xp.asarray(xp.flip(xp.linalg.eigh(symmetric)[1][:, -count:], axis=1), copy=True)


def solve_generalized_eigh(symmetric: Array, metric: Array) -> tuple[Array, Array]:
    """Solve `symmetric @ v = w * metric @ v` for ascending `w`, with `v.T @ metric @ v = I`."""
    if not is_tensor(symmetric):
        return scipy.linalg.eigh(symmetric, metric)
    linalg = get_namespace(symmetric).linalg
    lower = linalg.cholesky(metric)
    eigenvalues, vectors = linalg.eigh(solve_triangular(lower, solve_triangular(lower, symmetric).T))
    return eigenvalues, solve_triangular(lower, vectors, transpose=True)


def compute_pivoted_cholesky(matrix: Array, tolerance: float) -> tuple[np.ndarray, Array]:
    """Return `pivots` and `lower` with `matrix[pivots][:, pivots] = lower @ lower.T`. May overwrite `matrix`.

    Columns whose pivot is at most `tolerance` are dropped. PyTorch has no pivoted Cholesky factorization, so
    a tensor that needs pivoting is factorized on the host.
    """
    if is_tensor(matrix):
        import torch

        lower, failed_minor = torch.linalg.cholesky_ex(matrix)
        # In any column order, a pivot is at least the reciprocal of the inverse's diagonal entry.
        if failed_minor == 0 and (torch.cholesky_inverse(lower).diagonal() * tolerance < 1).all():
            return np.arange(len(matrix)), lower
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(
        to_numpy(matrix).T, tolerance, lower=1, overwrite_a=1
    )
    lower = np.tril(factor[:rank, :rank])
    return pivots[:rank] - 1, convert_like(lower, matrix) if is_tensor(matrix) else lower
