"""Cluster means must not disclose a training row."""

import numpy as np
import pytest

from coview.features.centroids import cluster_rows, compute_centroids, refine_clusters
from coview.runtime.limits import MIN_GROUP_SIZE


def make_zero_inflated_rows(nonzero_count, noise=0.0):
    rng = np.random.default_rng(0)
    rows = noise * rng.random((300, 40))
    rows[rng.choice(300, nonzero_count, replace=False)] = rng.lognormal(size=(nonzero_count, 40))
    return rows


def compute_max_correlation(first, second):
    return np.abs(np.corrcoef(first, second)[: len(first), len(first) :]).max()


@pytest.mark.parametrize("nonzero_count", [1, 3, 21, 103])
@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize("is_shifted", [False, True])
def test_no_landmark_is_one_row_averaged_with_a_common_row(nonzero_count, noise, is_shifted):
    rows = make_zero_inflated_rows(nonzero_count, noise)
    common_row = np.arange(40.0) if is_shifted else 0
    landmarks = compute_centroids(rows + common_row, 80, np.random.default_rng(0))
    assert landmarks.shape == (80, 40)
    assert compute_max_correlation(landmarks - common_row, rows[rows.max(axis=1) > 1]) < 0.95


def test_clusters_are_disjoint_and_have_enough_distinct_rows():
    rng = np.random.default_rng(0)
    rows = np.repeat(rng.normal(size=(203, 6)), rng.integers(1, 9, 203), axis=0)
    clusters = cluster_rows(rows, 1000, rng)
    assert len(clusters) == 203 // MIN_GROUP_SIZE
    for result in (clusters, refine_clusters(rows, clusters)):
        assert np.bincount(np.concatenate(result)).max() == 1
        assert min(len(np.unique(rows[cluster], axis=0)) for cluster in result) >= MIN_GROUP_SIZE


def test_clusters_follow_separated_groups():
    rng = np.random.default_rng(0)
    groups = rng.permutation(70) % 7
    rows = 20 * groups[:, None] + rng.normal(size=(70, 3))
    assert [len(set(groups[cluster])) for cluster in cluster_rows(rows, 7, rng)] == [1] * 7


def test_copies_of_a_row_stay_a_minority_of_every_cluster():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(100), rng.integers(1, 9, 100))
    rows = rng.normal(size=(100, 6))[labels]
    clusters = cluster_rows(rows, 1000, rng, max_copies=2)
    for members in [*clusters, *refine_clusters(rows, clusters)]:
        assert len(members) >= 5 and np.bincount(labels[members]).max() <= 2
    assert len(np.concatenate(clusters)) == np.bincount(labels).clip(max=2).sum()
