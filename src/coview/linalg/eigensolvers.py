"""The eigenproblem of CCA: the leading directions of whitened views, exact or by block Krylov iteration."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from coview.linalg.backend import compute_lower_gram, compute_top_eigenvectors
from coview.linalg.moments import get_slices
from coview.runtime.array_api import Array, convert_like, get_namespace

#: Cross-covariances of whitened features, by pair of views `(i, j)` with `i < j`.
CrossCovariances = dict[tuple[int, int], Array]
_COLD_START_DEPTH = 5
_OVERSAMPLING = 6
_RESIDUAL_TOLERANCE = 0.1


def compute_leading_directions(cross_covariances: CrossCovariances, count: int) -> list[Array]:
    """Return each view's part of the top `count` eigenvectors of the block matrix of cross-covariances."""
    first = cross_covariances[0, 1]
    xp = get_namespace(first)
    sizes = _get_view_sizes(cross_covariances)
    count = min(count, *sizes)
    if count == 0:
        return [xp.zeros((size, 0), dtype=first.dtype, device=first.device) for size in sizes]
    if len(sizes) > 2:
        slices = get_slices(sizes)
        matrix = xp.zeros((sum(sizes), sum(sizes)), dtype=first.dtype, device=first.device)
        for (i, j), block in cross_covariances.items():
            matrix[slices[j], slices[i]] = block.T
        vectors = compute_top_eigenvectors(matrix, count)
        return [vectors[rows] for rows in slices]
    transpose = _is_second_view_smaller(sizes)
    smaller = compute_top_eigenvectors(compute_lower_gram(first, transpose), count)
    # The small SVD restores the precision that the Gram matrix loses.
    larger, _, rotation = xp.linalg.svd((first if transpose else first.T) @ smaller, full_matrices=False)
    smaller = smaller @ rotation.T
    return [larger, smaller] if transpose else [smaller, larger]


class KrylovSolution(NamedTuple):
    #: Per view, and not normalized.
    directions: list[Array]
    #: The start of a later solve with similar scales.
    warm_start: Array
    #: Whether the result may owe more to its warm start than to the eigenproblem.
    is_unresolved: bool


def approximate_leading_directions(
    cross_covariances: CrossCovariances,
    scales: Sequence[Array],
    count: int,
    warm_start: Array | None,
    warm_depth: int,
) -> KrylovSolution:
    """Approximate `compute_leading_directions` after scaling each view's axes.

    Args:
        cross_covariances: Of whitened views.
        scales: Per view, a column vector of factors in (0, 1].
        count: The number of directions.
        warm_start: From an earlier solution, or `None` for a seeded random start.
        warm_depth: The number of blocks in the Krylov basis of a warm start.
    """
    xp = get_namespace(scales[0])
    views = range(len(scales))
    sizes = _get_view_sizes(cross_covariances)
    slices = get_slices(sizes)
    smaller, larger = (1, 0) if _is_second_view_smaller(sizes) else (0, 1)

    def multiply_block(i: int, j: int, vectors: Array) -> Array:
        block = cross_covariances[i, j] if i < j else cross_covariances[j, i].T
        return scales[i] * (block @ (scales[j] * vectors))

    def apply_gram(vectors: Array) -> Array:
        return multiply_block(smaller, larger, multiply_block(larger, smaller, vectors))

    def apply_block_matrix(vectors: Array) -> Array:
        sums = [sum(multiply_block(i, j, vectors[slices[j]]) for j in views if j != i) for i in views]
        return xp.concat(sums) / (len(views) - 1)

    # One product with the Gram matrix does the work of two with the block matrix.
    if len(views) == 2:
        operator, scale, depth_factor = apply_gram, scales[smaller], 1
    else:
        operator, scale, depth_factor = apply_block_matrix, xp.concat(scales), 2
    count = min(count, *sizes)
    width = count + _OVERSAMPLING
    depth = depth_factor * (_COLD_START_DEPTH if warm_start is None else warm_depth)
    is_unresolved = False
    if len(scale) <= width * depth:
        identity = xp.eye(len(scale), dtype=scale.dtype, device=scale.device)
        vectors = xp.flip(xp.linalg.eigh(operator(identity))[1], axis=1)
    elif warm_start is None:
        start = convert_like(np.random.default_rng(0).standard_normal((len(scale), width)), scale)
        vectors, _ = _run_block_krylov(operator, start, depth)
    else:
        vectors, images = _run_block_krylov(operator, warm_start * scale, depth)
        is_unresolved = _has_large_residual(vectors[:, :count], images[:, :count])
    leading = vectors[:, :count]
    if len(views) == 2:
        other = multiply_block(larger, smaller, leading)
        directions = [other, leading] if smaller else [leading, other]
    else:
        directions = [leading[rows] for rows in slices]
    return KrylovSolution(directions, vectors[:, :width] / scale, is_unresolved)


def _has_large_residual(vectors: Array, images: Array) -> bool:
    """The eigenvalues of overfitted directions cluster below 1, with gaps proportional to 1 - eigenvalue."""
    eigenvalues = (vectors * images).sum(axis=0)
    residuals = ((images - vectors * eigenvalues) ** 2).sum(axis=0) ** 0.5
    return bool((residuals > _RESIDUAL_TOLERANCE * (1 - eigenvalues)).any())


def _get_view_sizes(cross_covariances: CrossCovariances) -> list[int]:
    later_sizes = [block.shape[1] for (i, _), block in cross_covariances.items() if i == 0]
    return [cross_covariances[0, 1].shape[0], *later_sizes]


def _is_second_view_smaller(sizes: Sequence[int]) -> bool:
    # The margin keeps rounding errors in the ranks from deciding between similar sizes.
    return sizes[0] > 1.25 * sizes[1]


def _run_block_krylov(operator: Callable[[Array], Array], start: Array, depth: int) -> tuple[Array, Array]:
    """Return the top Ritz vectors of a symmetric operator, one per column of `start`, and their images."""
    xp = get_namespace(start)
    basis = xp.linalg.qr(start)[0]
    images = [operator(basis)]
    for _ in range(depth - 1):
        residual = images[-1] - basis @ (basis.T @ images[-1])
        # A second pass removes the rounding error of the first, which matters once the residual is small.
        block = xp.linalg.qr(residual - basis @ (basis.T @ residual))[0]
        basis = xp.concat([basis, block], axis=1)
        images.append(operator(block))
    basis_images = xp.concat(images, axis=1)
    eigenvectors = xp.linalg.eigh(basis.T @ basis_images)[1]
    coefficients = xp.asarray(xp.flip(eigenvectors[:, -start.shape[1] :], axis=1), copy=True)
    return basis @ coefficients, basis_images @ coefficients
