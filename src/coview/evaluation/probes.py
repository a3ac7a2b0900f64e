"""Probes of features against labels: linear SVM error and spectral clustering accuracy."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from joblib import parallel_config
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigsh
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import normalized_mutual_info_score, pairwise_distances_argmin
from sklearn.metrics.cluster import contingency_matrix
from sklearn.multiclass import OneVsOneClassifier
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

LabeledData = tuple[ArrayLike, ArrayLike]
"""Features with a row per sample, and a label per row."""

SVM_COSTS = (0.1, 1.0, 10.0)
NEIGHBOR_COUNTS = (5, 10, 20, 30, 50)
MAX_CLASSES = 200
_SQUARED_HINGE_PARAMS = {"dual": False, "tol": 1e-3}
_HINGE_PARAMS = {"loss": "hinge", "dual": True, "tol": 0.1, "random_state": 0}
_MAX_DENSE_GRAPH_NODES = 500
# A connected component below this fraction of the mean cluster size is treated as outliers.
_MIN_SUBGRAPH_FRACTION = 0.05


@dataclass(frozen=True)
class SvmResult:
    """The misclassification rates of the test and tuning rows, at the `C` selected on the tuning rows."""

    error: float
    tuning_error: float
    C: float


@dataclass(frozen=True)
class ClusteringResult:
    """Accuracy under the best one-to-one matching of clusters to classes, NMI, and the graph's k."""

    accuracy: float
    nmi: float
    n_neighbors: int


def svm_error(
    train: LabeledData,
    tune: LabeledData,
    test: LabeledData,
    *,
    costs: Sequence[float] = SVM_COSTS,
    hinge: bool = False,
    n_jobs: int | None = None,
) -> SvmResult:
    """Fit a one-against-one linear SVM on `train`, choose its C on `tune`, and score it on `test`.

    The features are used as they are, unscaled. The loss is the squared hinge, whose Newton solver
    stays quick when the classes overlap.

    Args:
        train: Features and labels to fit on.
        tune: Features and labels on which C is selected; the first wins a tie.
        test: Features and labels that are scored once.
        costs: Candidates for C.
        hinge: Use the plain hinge loss, as libsvm does. It is quicker on hundreds of columns.
        n_jobs: Threads that fit the pairs of classes.
    """
    features, labels = _validate_labeled_data(*train)
    check_classes(labels)
    # liblinear penalises the intercept, which centring keeps small.
    mean = features.mean(axis=0, dtype=np.float64)

    def compute_error(svm: OneVsOneClassifier, split: LabeledData) -> float:
        rows, expected = _validate_labeled_data(*split)
        return float(np.mean(svm.predict(rows - mean) != expected))

    # The hinge solver draws from one generator for all threads, so it runs on a single one.
    n_jobs = None if hinge else n_jobs
    solver = _HINGE_PARAMS if hinge else _SQUARED_HINGE_PARAMS
    svms = [OneVsOneClassifier(LinearSVC(C=cost, **solver), n_jobs=n_jobs) for cost in costs]
    # A large cost that has not converged loses on the tuning rows.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning), parallel_config("threading"):
        tuning_errors = [compute_error(svm.fit(features - mean, labels), tune) for svm in svms]
    best = int(np.argmin(tuning_errors))
    return SvmResult(compute_error(svms[best], test), tuning_errors[best], float(costs[best]))


def clustering(
    features: ArrayLike,
    labels: ArrayLike,
    *,
    tune: LabeledData | None = None,
    n_neighbors: int | Sequence[int] | None = None,
    random_state: int | None = 0,
) -> ClusteringResult:
    """Cluster `features` spectrally into as many groups as there are classes, and score the match.

    Args:
        features: A row per sample.
        labels: A class per row. It sets the number of clusters and scores them.
        tune: Other features and labels, on which the most accurate of `n_neighbors` is chosen.
        n_neighbors: The graph's k, or candidates for it. By default 10, or 5, 10, 20, 30 and 50 with `tune`.
        random_state: Seeds the eigensolver and k-means.
    """
    if n_neighbors is None:
        n_neighbors = 10 if tune is None else NEIGHBOR_COUNTS
    counts = [int(count) for count in np.atleast_1d(n_neighbors)]
    if len(counts) > 1:
        if tune is None:
            raise ValueError("Choosing among several n_neighbors needs tune=(features, labels).")
        trials = [clustering(*tune, n_neighbors=count, random_state=random_state) for count in counts]
        counts = [max(trials, key=lambda trial: trial.accuracy).n_neighbors]
    rows, expected = _validate_labeled_data(features, labels)
    classes, class_indices = check_classes(expected)
    clusters = compute_spectral_clusters(rows, len(classes), n_neighbors=counts[0], random_state=random_state)
    nmi = float(normalized_mutual_info_score(class_indices, clusters))
    return ClusteringResult(compute_clustering_accuracy(class_indices, clusters), nmi, counts[0])


def compute_clustering_accuracy(labels: ArrayLike, clusters: ArrayLike) -> float:
    """Compute the accuracy under the best one-to-one matching of clusters to labels."""
    counts = contingency_matrix(labels, clusters)
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / counts.sum())


def compute_spectral_clusters(
    features: ArrayLike, n_clusters: int, *, n_neighbors: int = 10, random_state: int | None = 0
) -> np.ndarray:
    """Return a cluster label per row, by normalised spectral clustering of the k-nearest-neighbour graph.

    Tiny connected components, and those beyond the `n_clusters` largest, join the cluster of the nearest
    remaining point. In scikit-learn's `SpectralClustering`, a few outliers can take a whole cluster.
    """
    rows = np.asarray(features)
    graph = kneighbors_graph(rows, min(n_neighbors, len(rows) - 1))
    graph = sparse.csr_array(graph.maximum(graph.T))
    _, subgraph_ids = connected_components(graph, directed=False)
    sizes = np.bincount(subgraph_ids)
    largest = np.argsort(-sizes, kind="stable")[:n_clusters]
    min_size = min(_MIN_SUBGRAPH_FRACTION * len(rows) / n_clusters, sizes.max())
    subgraphs = largest[sizes[largest] >= min_size]

    # Lanczos misses repeated eigenvalues, and each subgraph repeats the top one: solve each separately.
    rng = np.random.default_rng(random_state)
    eigenpairs = []
    for subgraph in subgraphs:
        nodes = np.flatnonzero(subgraph_ids == subgraph)
        values, vectors = _compute_top_eigenpairs(
            graph[nodes][:, nodes], n_clusters - len(subgraphs) + 1, rng
        )
        eigenpairs += [(value, nodes, vector) for value, vector in zip(values, vectors.T, strict=True)]
    embedding = np.zeros((len(rows), n_clusters))
    for column, (_, nodes, vector) in enumerate(
        sorted(eigenpairs, key=lambda eigenpair: -eigenpair[0])[:n_clusters]
    ):
        embedding[nodes, column] = vector

    kept = np.isin(subgraph_ids, subgraphs)
    clusters = np.empty(len(rows), dtype=np.intp)
    kmeans = KMeans(min(n_clusters, kept.sum()), n_init=10, random_state=int(rng.integers(2**31)))
    clusters[kept] = kmeans.fit_predict(normalize(embedding[kept]))
    if not kept.all():
        clusters[~kept] = clusters[kept][pairwise_distances_argmin(rows[~kept], rows[kept])]
    return clusters


def _compute_top_eigenpairs(
    graph: sparse.csr_array, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    size = graph.shape[0]
    scaling = sparse.diags_array(graph.sum(axis=1) ** -0.5)
    affinity = scaling @ graph @ scaling
    if size <= max(_MAX_DENSE_GRAPH_NODES, 4 * count):
        values, vectors = np.linalg.eigh(affinity.toarray())
        return values[-count:], vectors[:, -count:]
    return eigsh(affinity, count, which="LA", ncv=max(3 * count, 40), tol=1e-6, v0=rng.random(size))


def _validate_labeled_data(features: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    rows = np.asarray(features)
    labels = np.asarray(labels)
    if labels.shape != rows.shape[:1]:
        raise ValueError(
            f"Give one label per row: there are {len(rows)} rows and labels of shape {labels.shape}."
        )
    return rows.reshape(len(rows), -1), labels


def check_classes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Validate the number of classes. Return the classes and each row's class index."""
    classes, class_indices = np.unique(labels, return_inverse=True)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise ValueError(f"The labels must name 2 to {MAX_CLASSES} classes; these name {len(classes)}.")
    return classes, class_indices
