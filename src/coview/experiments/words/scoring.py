"""Scores of word vectors: Spearman correlation with human ratings, and translation precision@k."""

from collections.abc import Callable, Sequence

import numpy as np
from sklearn.preprocessing import normalize

from coview.datasets.words import Ratings
from coview.evaluation.retrieval import nearest_rows

N_RESAMPLES = 1000


def compute_pair_cosines(
    ratings: Ratings, vectors: np.ndarray, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> np.ndarray:
    """Return the cosine of each rated pair. A phrase is the sum of its words' transformed vectors."""
    unique_indices, inverse = np.unique(ratings.word_indices.ravel(), return_inverse=True)
    embeddings = transform(vectors[unique_indices])[inverse.reshape(ratings.word_indices.shape)]
    phrases = embeddings.sum(axis=2, dtype=np.float64)
    return (normalize(phrases[:, 0]) * normalize(phrases[:, 1])).sum(axis=1)


def compute_spearman(ratings: Ratings, cosines: np.ndarray, pairs: np.ndarray | None = None) -> float:
    """100 times Spearman's rho of the cosines and the individual ratings, of all pairs or of a mask."""
    counts = np.ones(len(cosines), np.intp) if pairs is None else pairs.astype(np.intp)
    return float(_compute_weighted_spearman(ratings, cosines, counts[None])[0])


def cross_validate_spearman(
    ratings: Ratings, cosines_by_group: dict[int, np.ndarray], seed: int
) -> np.ndarray:
    """The mean, over tuning groups, of Spearman's rho on all the other groups.

    Args:
        ratings: Pairs in at least two groups.
        cosines_by_group: For each group, all pairs' cosines in the space selected on that group.
        seed: Fixes the resamples. Scores with the same seed can be subtracted resample by resample.

    Returns:
        The score, followed by its value on each of `N_RESAMPLES` bootstrap resamples of the pairs.
    """
    rng = np.random.default_rng(seed)
    counts = np.ones((1 + N_RESAMPLES, len(ratings.group_ids)), np.intp)
    for group in np.unique(ratings.group_ids):
        mask = ratings.group_ids == group
        size = np.count_nonzero(mask)
        counts[1:, mask] = rng.multinomial(size, np.full(size, 1 / size), N_RESAMPLES)
    scores = [
        _compute_weighted_spearman(ratings, cosines, counts * (ratings.group_ids != group))
        for group, cosines in cosines_by_group.items()
    ]
    return np.mean(scores, axis=0)


def compute_precision_at_k(
    queries: np.ndarray, candidates: np.ndarray, answers: np.ndarray, ks: Sequence[int]
) -> list[float]:
    """For each k, the percentage of queries with a correct answer among their k nearest candidates.

    Args:
        queries: A vector per source word.
        candidates: A vector per target word, in the same space.
        answers: Rows of a query index and a correct candidate's index; a query may have several.
        ks: The list lengths to score.
    """
    nearest = nearest_rows(queries, candidates, max(ks)).indices
    return [compute_hit_percentage(nearest[:, :k], answers) for k in ks]


def compute_hit_percentage(retrieved: np.ndarray, answers: np.ndarray) -> float:
    """The percentage of queries whose row of `retrieved` candidates holds one of their `answers`."""
    hits = (retrieved[answers[:, 0]] == answers[:, 1:]).any(axis=1)
    return 100 * len(np.unique(answers[hits, 0])) / len(retrieved)


def _compute_weighted_spearman(ratings: Ratings, cosines: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Spearman's rho for each row of `counts`, the multiplicity of each pair in a sample."""
    weights = counts[:, ratings.pair_indices].astype(np.float64)
    model = _compute_centered_ranks(cosines[ratings.pair_indices], weights)
    human = _compute_centered_ranks(ratings.rating_values, weights)
    norm = np.sqrt((weights * model**2).sum(axis=1) * (weights * human**2).sum(axis=1))
    return 100 * (weights * model * human).sum(axis=1) / np.where(norm > 0, norm, 1)


def _compute_centered_ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Centred ranks, with ties averaged, as if each value were repeated `weights` times."""
    _, level, sizes = np.unique(values, return_inverse=True, return_counts=True)
    tied = np.add.reduceat(weights[:, np.argsort(level)], np.cumsum(sizes) - sizes, axis=1)
    return (np.cumsum(tied, axis=1) - (tied + tied.sum(axis=1, keepdims=True)) / 2)[:, level]
