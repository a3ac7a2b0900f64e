"""k-means clustering of an embedding, with the cluster count chosen by silhouette score."""

import numpy as np
from numpy.typing import ArrayLike
from sklearn.cluster import KMeans
from sklearn.metrics import silhouette_score

from coview.runtime import parameters
from coview.runtime.limits import MAX_PAIRWISE_ROWS

_MAX_CLUSTERS = 20
_MAX_TRAIN_ROWS = 50_000


def find_clusters(
    features: ArrayLike, n_clusters: int | str = "auto", *, random_state: int | None = 0
) -> np.ndarray:
    """Return a k-means label per row, numbered from 0 by decreasing cluster size; -1 for a row with NaN.

    Args:
        features: Such as `model.transform_joint(X, Y)`.
        n_clusters: A number, or "auto" for the one from 2 to 20 with the highest silhouette score. k-means
            returns clusters even for data that have none, so inspect them.
        random_state: Seeds the initialisation.
    """
    values = np.asarray(features)
    is_finite = np.isfinite(values).all(axis=1)
    rows = np.random.default_rng(random_state).permutation(values[is_finite])[:_MAX_TRAIN_ROWS]
    count = parameters.validate_int("n_clusters", n_clusters, auto=0, minimum=2)
    distinct_count = len(np.unique(rows, axis=0))
    if distinct_count <= max(count, 2):
        raise ValueError(f"{distinct_count} distinct row(s) are too few for {max(count, 2)} clusters.")

    def compute_silhouette(cluster_count: int) -> float:
        sample = rows[:MAX_PAIRWISE_ROWS]
        return silhouette_score(
            sample, KMeans(cluster_count, n_init=3, random_state=random_state).fit_predict(sample)
        )

    if not count:
        count = max(range(2, min(_MAX_CLUSTERS + 1, distinct_count)), key=compute_silhouette)
    clusters = KMeans(count, n_init=10, random_state=random_state).fit(rows).predict(values[is_finite])
    size_ranks = np.argsort(np.argsort(-np.bincount(clusters, minlength=count), kind="stable"))
    labels = np.full(len(values), -1)
    labels[is_finite] = size_ranks[clusters]
    return labels
