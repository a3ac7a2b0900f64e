from itertools import permutations

import numpy as np
import pytest
from sklearn.datasets import make_blobs, make_circles
from sklearn.svm import SVC

from coview.evaluation.probes import (
    clustering,
    compute_clustering_accuracy,
    compute_spectral_clusters,
    svm_error,
)


def make_overlapping_splits():
    features, labels = make_blobs(1800, 4, centers=5, cluster_std=5, random_state=0)
    names = np.array(list("abcde"))[labels]
    return [(features[start::3] + 100, names[start::3]) for start in range(3)]


def test_svm_error_is_near_libsvm_on_overlapping_classes():
    train, tune, test = make_overlapping_splits()
    result = svm_error(train, tune, test)
    reference = 1 - SVC(kernel="linear", C=result.C).fit(*train).score(*test)
    assert reference > 0.1
    assert result.error == pytest.approx(reference, abs=0.02)


def test_the_cost_is_chosen_on_the_tuning_rows_alone():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    nuisance = rng.normal(size=400)
    # The classes differ only along a low-variance direction, which a small C penalises away.
    split = (np.column_stack([nuisance + 0.1 * labels, nuisance]), labels)
    result = svm_error(split, split, (split[0], 1 - labels), costs=(1e-4, 1e3))
    assert (result.C, result.tuning_error, result.error) == (1e3, 0, 1)


def test_clustering_accuracy_equals_a_search_of_all_matchings():
    labels, clusters = np.random.default_rng(0).integers(4, size=(2, 60))
    best = max(np.mean(np.array(match)[clusters] == labels) for match in permutations(range(4)))
    assert compute_clustering_accuracy(labels, clusters) == pytest.approx(best)


def test_spectral_clustering_separates_rings_and_picks_k_on_the_tuning_rows():
    rings = [make_circles(700, factor=0.4, noise=0.05, random_state=seed) for seed in range(2)]
    result = clustering(*rings[0], tune=rings[1], n_neighbors=(400, 10))
    assert (result.accuracy, result.n_neighbors) == (1, 10)
    assert result.nmi == pytest.approx(1)


def test_disconnected_outliers_do_not_form_a_cluster():
    features, labels = make_blobs(1500, centers=[[0, 0], [6, 0], [100, 0]], random_state=0)
    outliers = np.random.default_rng(0).normal(size=(7, 2)) + np.array([100, 50])
    clusters = compute_spectral_clusters(np.vstack([features, outliers]), 3, n_neighbors=5)
    assert compute_clustering_accuracy(np.append(labels, [2] * 7), clusters) > 0.99


@pytest.mark.parametrize(
    ("labels", "message"), [([1] * 6, "2 to 200 classes"), ([0, 1], "one label per row")]
)
def test_invalid_labels_raise(labels, message):
    with pytest.raises(ValueError, match=message):
        clustering(np.eye(6), labels)
