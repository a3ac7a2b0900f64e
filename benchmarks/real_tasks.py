"""The real data sets, their splits, and what is measured on the test rows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.model_selection import GroupShuffleSplit
from sklearn.neighbors import KNeighborsClassifier

_MAX_TEST_ROWS = 1000
_SMALL_DATASET_ROWS = 1000
_SMALL_DATASET_SPLITS = 5


@dataclass(frozen=True)
class Task:
    file: str
    views: tuple[str, str]
    #: The k of recall@k among the test rows.
    recall_k: int = 10
    #: Whether view 1 is scored on the scale of log(1 + x).
    counts: bool = False
    has_labels: bool = False


TASKS = {
    "pbmc10k": Task("real/pbmc10k_citeseq", ("rna", "adt"), counts=True, has_labels=True),
    "pbmc1k": Task("real/pbmc1k_citeseq", ("rna", "adt"), counts=True, has_labels=True),
    "snareseq": Task("real/snareseq_cortex", ("atac", "rna"), counts=True, has_labels=True),
    "microbiome": Task("real/microbiome_kim", ("genera", "metabolites"), 3, counts=True),
    "liver": Task("real/liver_toxicity", ("gene", "clinic"), 1),
    "spikes": Task("real/v1v2_spikes", ("v1", "v2")),
    "scene15": Task("real/scene15", ("view0", "view1"), 1, has_labels=True),
    "cub": Task("real/cub10", ("image", "text"), has_labels=True),
    "wikipedia": Task("tables/wikipedia", ("image", "text"), 50),
    "visual7w": Task("real/visual7w_embeddings", ("image", "text")),
    "multi30k": Task("real/multi30k_embeddings", ("en", "de"), 1),
    "words": Task("words/words_en_de", ("en", "de"), 1),
}


def load_task(directory, task):
    """Return the two views, and any labels and groups."""
    stored = np.load(Path(directory) / f"{task.file}.npz")

    def load_view(index, name):
        if "pairs" in stored:
            return stored[f"{name}_vectors"][stored["pairs"][:, index]]
        if f"{name}_train" in stored:
            return np.vstack([stored[f"{name}_train"], stored[f"{name}_test"]])
        if name in stored:
            return stored[name]
        data, *index_arrays = (stored[f"{name}_{part}"] for part in ("data", "indices", "indptr"))
        return sparse.csr_matrix((data.astype(np.float32), *index_arrays), shape=stored[f"{name}_shape"])

    X, Y = (load_view(index, name).astype(np.float32) for index, name in enumerate(task.views))
    return X, Y, stored["labels"] if task.has_labels else None, stored.get("group")


def make_splits(n, groups, seed):
    """Training and test rows: a quarter is tested, at most 1,000 rows. A small set is split five times."""
    count = _SMALL_DATASET_SPLITS if n < _SMALL_DATASET_ROWS else 1
    if groups is not None:
        return list(GroupShuffleSplit(count, test_size=0.25, random_state=seed).split(groups, groups=groups))
    orders = (np.random.default_rng(count * seed + index).permutation(n) for index in range(count))
    return [np.split(order, [min(_MAX_TEST_ROWS, n // 4)])[::-1] for order in orders]


def to_dense(rows):
    return rows.toarray() if sparse.issparse(rows) else rows


def compute_recall(similarities, recall_k):
    """Return recall@k in percent. The matching pairs are on the diagonal, and ties count as misses."""
    return 100 * float(np.mean(np.sum(similarities >= similarities.diagonal()[:, None], axis=1) <= recall_k))


def compute_metrics(task, model, X, Y, labels, train, test):
    predictions = np.asarray(model.predict(X[test]), np.float64)
    truth = np.asarray(to_dense(Y[test]), np.float64)
    if task.counts:
        predictions, truth = np.log1p(predictions.clip(0)), np.log1p(truth.clip(0))
    a, b = ((values - values.mean(axis=0))[:, truth.std(axis=0) > 0] for values in (predictions, truth))
    correlations = np.sum(a * b, axis=0) / (np.linalg.norm(a, axis=0) * np.linalg.norm(b, axis=0) + 1e-30)
    result = {
        "match": compute_recall(model.similarity(X[test], Y[test]), task.recall_k),
        "predict": correlations.mean(),
    }
    if labels is not None:
        train, test = (rows[labels[rows].astype(str) != "unknown"] for rows in (train, test))
        classifier = KNeighborsClassifier(15).fit(model.transform(X[train]), labels[train])
        result["label"] = 100 * classifier.score(model.transform(X[test]), labels[test])
    return result
