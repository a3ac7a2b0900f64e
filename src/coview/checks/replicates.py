"""Replicates: rows of one subject, such as duplicates or visits, detected by their similarity."""

from typing import NamedTuple

import numpy as np
import scipy

from coview.data.standardization import standardize_columns
from coview.runtime.limits import get_block_row_count

# A larger set of similar rows is a class, and so a real association.
_MAX_REPLICATES = 20
_N_QUERY_ROWS = 400
_MAX_EXACT_OPERATIONS, _SKETCH_WIDTH = 2e10, 192
# Under a smooth density, a jump between neighbour distances is this many times the mean once in 400.
_JUMP_THRESHOLD = 6
_MAX_EVIDENCE_PER_GROUP, _MIN_TOTAL_EVIDENCE = 5, 12
# As a fraction of the typical distance between neighbours.
_DUPLICATE_DISTANCE = 0.01
_COMMON_REPLICATE_FRACTION, _MAX_UNPROJECTED_ROWS = 0.25, 3000


class _Neighbors(NamedTuple):
    indices: np.ndarray
    distances: np.ndarray
    #: Per row: the number of neighbours before the largest jump in distance, and its excess over chance.
    replicate_counts: np.ndarray
    jump_scores: np.ndarray


def detect_replicate_groups(tables: list[np.ndarray]) -> np.ndarray | None:
    """A group ID per row, if many rows form small, tight sets that are separated from all other rows."""
    row_count = len(tables[0])
    # Rows of a few categorical columns repeat by chance.
    if row_count < _MAX_REPLICATES or _estimate_row_entropy(tables) < 2 * np.log2(row_count):
        return None
    views = list(map(_embed_rows, tables))
    max_count = min(_MAX_REPLICATES, row_count // 4)
    queries = np.unique(np.linspace(0, row_count - 1, _N_QUERY_ROWS).astype(int))
    _, distances, counts, scores = _find_neighbors(views, queries, max_count)
    has_jump = scores > 0
    # Each set counts once and its evidence is capped, so that one distant cluster does not suffice.
    evidence = np.sum(scores.clip(0, _MAX_EVIDENCE_PER_GROUP) / (counts + 1))
    is_duplicate = has_jump & (distances[:, 0] < _DUPLICATE_DISTANCE * np.median(distances[:, -1]))
    if evidence < _MIN_TOTAL_EVIDENCE and not is_duplicate.any():
        return None
    max_size = min(2 * int(np.quantile(counts[has_jump], 0.8) + 1), max_count + 1)
    radius = 0.0
    if has_jump.mean() > _COMMON_REPLICATE_FRACTION:
        # The distance that separates the clear sets also finds the unclear ones.
        inner, outer = (distances[has_jump, counts[has_jump] + offset] for offset in (-1, 0))
        radius = (np.quantile(inner, 0.75) + np.median(outer)) / 2
    elif row_count > _MAX_UNPROJECTED_ROWS:
        views = [v @ np.random.default_rng(0).standard_normal((v.shape[1], 24), np.float32) for v in views]
    return _merge_neighbors(_find_neighbors(views, np.arange(row_count), max_count), radius, max_size)


def compute_group_similarity_z_score(groups: np.ndarray, table: np.ndarray) -> float:
    """By how many standard errors the inner products within groups exceed those of random rows."""
    points = _embed_rows(table)
    row_count = len(points)
    membership = scipy.sparse.csr_array((np.ones(row_count), (groups, np.arange(row_count))))
    sizes = np.bincount(groups)
    pair_count = float(sizes @ (sizes - 1))
    # The mean squared norm is 1, and centring lowers every inner product by 1 / (rows - 1).
    similarity = np.square(membership @ points).sum() - row_count + pair_count / (row_count - 1)
    queries = points[:_N_QUERY_ROWS]
    null_std = np.std((queries @ queries.T)[~np.eye(len(queries), dtype=bool)])
    return float(similarity / (np.sqrt(2 * pair_count) * null_std)) if pair_count and null_std else 0.0


def _merge_neighbors(neighbors: _Neighbors, radius: float, max_size: int) -> np.ndarray | None:
    """Single linkage of the rows that are within `radius`, or before each other's jump."""
    indices, distances, counts, scores = neighbors
    is_mutual = (scores > 0)[:, None] & (scores[indices] > 0) & (counts[indices] == counts[:, None])
    is_edge = (distances <= radius) | (is_mutual & (np.arange(indices.shape[1]) < counts[:, None]))
    edges = np.column_stack([np.nonzero(is_edge)[0], indices[is_edge]])
    sets = scipy.cluster.hierarchy.DisjointSet(range(len(indices)))
    for row, neighbor in edges[np.argsort(distances[is_edge], kind="stable")].tolist():
        if sets.subset_size(row) + sets.subset_size(neighbor) <= max_size:
            sets.merge(row, neighbor)
    groups = np.unique([sets[row] for row in range(len(indices))], return_inverse=True)[1]
    return groups if sets.n_subsets < len(indices) else None


def _find_neighbors(views: list[np.ndarray], rows: np.ndarray, max_count: int) -> _Neighbors:
    """The `max_count + 1` nearest neighbours of these rows. scikit-learn's search is slow to import."""
    points = np.hstack(views).astype(np.float64)
    squared_norms = np.einsum("ij,ij->i", points, points)
    results = []
    for block in np.array_split(rows, -(-len(rows) // get_block_row_count(len(points)))):
        squares = squared_norms - 2 * points[block] @ points.T
        squares[np.arange(len(block)), block] = np.inf
        nearest = np.argpartition(squares, max_count, axis=1)[:, : max_count + 1]
        squares = np.take_along_axis(squares, nearest, axis=1) + squared_norms[block, None]
        results.append((np.take_along_axis(nearest, squares.argsort(axis=1), axis=1), np.sort(squares)))
    indices, squares = map(np.vstack, zip(*results, strict=True))
    distances = np.sqrt(squares.clip(0))
    # Under any smooth density, these are independent and exponential with one mean.
    log_distances = np.log(distances.clip(_DUPLICATE_DISTANCE / 3 * points.std()))
    jumps = np.diff(log_distances, axis=1) * np.arange(1, max_count + 1)
    mean_jump = np.median(jumps[jumps > 1e-4]) / np.log(2) if (jumps > 1e-4).any() else 1.0
    scores = jumps.max(axis=1) / mean_jump - _JUMP_THRESHOLD - np.log(max_count) / 2
    # Replicates are close in every view, not only in the one that dominates the distance.
    random_rows = np.random.default_rng(0).integers(len(points), size=len(rows))
    for view in views:
        to_nearest, to_random = (
            np.linalg.norm(view[rows] - view[i], axis=1) for i in (indices[:, 0], random_rows)
        )
        scores[to_nearest > np.quantile(to_random, 0.25)] = 0
    return _Neighbors(indices, distances, jumps.argmax(axis=1) + 1, scores)


def _estimate_row_entropy(tables: list[np.ndarray]) -> float:
    """In bits, from the number of distinct values in each column."""
    columns = np.sort(np.hstack([table[:500, :: -(-table.shape[1] // 200)] for table in tables]), axis=0)
    return float(np.log2(1 + (np.diff(columns, axis=0) > 0).sum(axis=0)).sum())


def _embed_rows(table: np.ndarray) -> np.ndarray:
    """Centred points with a mean squared norm of 1, at about the distances of the standardised rows."""

    def compress_columns(columns: np.ndarray) -> np.ndarray:
        # Unlike clipping, this keeps extreme values distinct.
        return np.arcsinh(standardize_columns(columns).astype(np.float32) / 2)

    row_count, column_count = table.shape
    if column_count <= _SKETCH_WIDTH or row_count**2 * column_count <= _MAX_EXACT_OPERATIONS:
        points = compress_columns(table)
    else:
        rng = np.random.default_rng(0)
        table = table[:, :: -(-column_count // 4000)]
        points = np.zeros((row_count, _SKETCH_WIDTH), np.float32)
        for block in np.array_split(table, -(-table.shape[1] // get_block_row_count(row_count)), axis=1):
            points += compress_columns(block) @ rng.standard_normal(
                (block.shape[1], _SKETCH_WIDTH), np.float32
            )
    points -= points.mean(axis=0)
    return points * (np.sqrt(row_count) / (np.linalg.norm(points) or 1))
