"""Cluster means that represent training rows in a model without disclosing any one of them."""

import numpy as np
import scipy
from numpy.typing import DTypeLike

from coview.runtime.limits import MIN_GROUP_SIZE

# Without any one row, a cluster must keep this fraction of its scatter. Otherwise its other rows are nearly
# identical, and whoever knows them (zeros, in sparse data) can subtract them from the mean.
_MIN_REMAINING_SCATTER = 0.01
_KMEANS_ITERATIONS = 2
# Intermediate arrays of about this many values stay in the CPU cache.
_BATCH_VALUES = 2**18


def compute_centroids(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` landmarks: cluster means and, if those are too few, random points around them."""
    # Clustering needs little precision, but squares must not overflow.
    rough = rows if rows.dtype == np.float32 else (rows / (np.abs(rows).max() or 1)).astype(np.float32)
    clusters = cluster_rows(rough, len(rows), rng)
    if not clusters:
        return rng.normal(rows.mean(axis=0), np.sqrt(rows.var(axis=0).mean()), (count, rows.shape[1]))
    means = compute_cluster_means(rows, clusters, rows.dtype)
    if len(means) >= count:
        return means[:count]
    members = rows[np.concatenate(clusters)]
    residuals = members - np.repeat(means, list(map(len, clusters)), axis=0)
    noise_std = np.maximum(residuals.std(axis=0), members.std(axis=0) / 4)
    return np.vstack([means, rng.normal(means[np.arange(count - len(means)) % len(means)], noise_std)])


def cluster_rows(
    rows: np.ndarray, max_count: int, rng: np.random.Generator, max_copies: int = 1
) -> list[np.ndarray]:
    """Return the indices of disjoint clusters of at least `MIN_GROUP_SIZE` similar rows.

    Of identical rows, only the first `max_copies` are used.
    """
    # Adding 0 turns -0.0 into 0.0.
    row_bytes = np.add(rows, 0, order="C").view(f"V{rows.itemsize * rows.shape[1]}").ravel()
    order = np.argsort(row_bytes, kind="stable")
    is_surplus = np.zeros(len(rows), bool)
    is_surplus[order[max_copies:]] = row_bytes[order[max_copies:]] == row_bytes[order[:-max_copies]]
    indices = np.flatnonzero(~is_surplus)
    count = min(len(indices) // MIN_GROUP_SIZE, max_count)
    if count == 0:
        return []
    return _drop_dominated_clusters(rows, _bisect_rows(rows, indices, count, rng))


def refine_clusters(rows: np.ndarray, clusters: list[np.ndarray]) -> list[np.ndarray]:
    """Run spherical k-means from the result of `cluster_rows`, keeping the clusters near the minimum size."""
    directions = _normalize_rows(rows)
    members = np.concatenate(clusters)
    rng = np.random.default_rng(0)

    def find_nearest(indices: np.ndarray, centers: np.ndarray) -> np.ndarray:
        batches = np.array_split(indices, len(indices) * len(centers) // _BATCH_VALUES + 1)
        return np.concatenate([(directions[batch] @ centers.T).argmax(axis=1) for batch in batches])

    for _ in range(_KMEANS_ITERATIONS):
        centers = _normalize_rows(compute_cluster_means(directions, clusters))
        labels = find_nearest(members, centers)
        for min_size in range(3, MIN_GROUP_SIZE + 1):
            is_large = np.bincount(labels, minlength=len(centers)) >= min_size
            if not is_large.any():
                return _drop_dominated_clusters(rows, clusters)
            orphans = ~is_large[labels]
            labels[orphans] = np.flatnonzero(is_large)[find_nearest(members[orphans], centers[is_large])]
        sizes = np.unique(labels, return_counts=True)[1]
        # The smallest clusters that are allowed resolve the rows best.
        clusters = [
            part
            for cluster in _split_by_sizes(members[np.argsort(labels)], sizes)
            for part in _bisect_rows(directions, cluster, len(cluster) // MIN_GROUP_SIZE, rng)
        ]
    return _drop_dominated_clusters(rows, clusters)


def compute_cluster_means(
    rows: np.ndarray, clusters: list[np.ndarray], dtype: DTypeLike = np.float32
) -> np.ndarray:
    if not clusters:
        return np.empty((0, rows.shape[1]), dtype)
    sizes = np.array(list(map(len, clusters)))
    indicators = scipy.sparse.csr_array(
        (np.ones(sizes.sum(), rows.dtype), np.concatenate(clusters), np.r_[0, sizes.cumsum()]),
        shape=(len(clusters), len(rows)),
    )
    return (indicators @ rows / sizes[:, None]).astype(dtype, copy=False)


def _drop_dominated_clusters(rows: np.ndarray, clusters: list[np.ndarray]) -> list[np.ndarray]:
    """Apply the dominance rule of statistical disclosure control to each cluster's scatter."""
    sizes = np.array(list(map(len, clusters)))
    starts = sizes.cumsum() - sizes
    residuals = rows[np.concatenate(clusters)]
    residuals -= np.repeat(compute_cluster_means(rows, clusters, rows.dtype), sizes, axis=0)
    squares = np.vecdot(residuals, residuals)
    scatter = np.add.reduceat(squares, starts)
    remaining = scatter - np.maximum.reduceat(squares, starts) * sizes / (sizes - 1)
    return [clusters[index] for index in np.flatnonzero(remaining > _MIN_REMAINING_SCATTER * scatter)]


def _bisect_rows(
    rows: np.ndarray, indices: np.ndarray, count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Split `indices` into `count` equal clusters by a principal direction tree, one level at a time."""
    sizes = np.array([len(indices)])
    leaf_counts = np.array([count])
    while len(sizes) < count:
        mask = np.arange(sizes.max()) < sizes[:, None]
        nodes = np.zeros(mask.shape, np.intp)
        nodes[mask] = indices
        batch_size = max(_BATCH_VALUES // (mask.shape[1] * rows.shape[1]), 1)
        batches = [slice(start, start + batch_size) for start in range(0, len(nodes), batch_size)]
        scores = np.vstack(
            [_compute_principal_scores(rows[nodes[batch]], mask[batch], rng) for batch in batches]
        )
        indices = np.take_along_axis(nodes, np.argsort(np.where(mask, scores, np.inf)), axis=1)[mask]
        left_counts = leaf_counts // 2
        left_sizes = sizes * left_counts // leaf_counts
        leaf_counts = np.column_stack([left_counts, leaf_counts - left_counts]).ravel()
        sizes = np.column_stack([left_sizes, sizes - left_sizes]).ravel()[leaf_counts > 0]
        leaf_counts = leaf_counts[leaf_counts > 0]
    return _split_by_sizes(indices, sizes)


def _compute_principal_scores(nodes: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Approximate each padded node's first principal component by power iteration."""
    weights = mask[:, None].astype(nodes.dtype)
    scores = rng.standard_normal(weights.shape).astype(nodes.dtype) * weights
    # Some BLAS kernels set the invalid-value flag on finite input.
    with np.errstate(invalid="ignore"):
        nodes -= (weights / weights.sum(axis=2, keepdims=True)) @ nodes
        for _ in range(4):
            scores = scores @ nodes @ nodes.mT * weights
            scores /= np.abs(scores).max(axis=2, keepdims=True).clip(1e-30)
    return scores[:, 0]


def _split_by_sizes(indices: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    return [
        indices[end - size : end] for size, end in zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True)
    ]


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30)
