import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from coview.evaluation import retrieval
from coview.evaluation.retrieval import nearest_rows, recall_at_k


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 40), st.integers(0, 99))
def test_blocked_search_equals_a_full_sort(n_queries, n_candidates, k, seed):
    rng = np.random.default_rng(seed)
    queries, candidates = rng.normal(size=(n_queries, 3)), rng.normal(size=(n_candidates, 3))
    partners = rng.integers(n_candidates, size=n_queries)
    distances = cdist(queries, candidates, "cosine")
    nearest = np.argsort(distances, axis=1)[:, :k]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retrieval, "get_block_row_count", lambda width: 3)
        result = nearest_rows(queries, candidates, k)
        recall = recall_at_k(queries, candidates, [k], partners=partners)
    np.testing.assert_array_equal(result.indices, nearest)
    np.testing.assert_allclose(result.similarities, 1 - np.sort(distances, axis=1)[:, :k], atol=1e-12)
    assert recall[k] == pytest.approx(np.mean((nearest == partners[:, None]).any(axis=1)))


@pytest.mark.parametrize("value", [0, 1])
def test_constant_features_have_chance_recall(value):
    features = np.full((20, 1), value)
    assert recall_at_k(features, features, [1, 5]) == pytest.approx({1: 0.05, 5: 0.25})


def test_mismatched_shapes_raise():
    with pytest.raises(ValueError, match="give partners"):
        recall_at_k(np.ones((3, 2)), np.ones((4, 2)))
    with pytest.raises(ValueError, match="same model"):
        nearest_rows(np.ones((3, 2)), np.ones((3, 4)))
