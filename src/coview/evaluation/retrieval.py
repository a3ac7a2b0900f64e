"""Cross-view nearest-neighbour search and recall@k, by cosine similarity."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from coview.runtime.limits import get_block_row_count


class NeighborResult(NamedTuple):
    """Per query, the nearest candidates' row indices and cosines, best first; both (queries, k)."""

    indices: np.ndarray
    similarities: np.ndarray


def nearest_rows(queries: ArrayLike, candidates: ArrayLike, k: int = 1) -> NeighborResult:
    """Find the `k` rows of `candidates` with the largest cosine similarity to each row of `queries`.

    Args:
        queries: Features of one view, such as `model.transform(X)`.
        candidates: Features of another view, such as `model.transform(Y, view=1)`.
        k: How many to return per query; all candidates if there are fewer.
    """
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}.")
    blocks = [find_top_k(cosines, k) for _, cosines in _iter_cosine_blocks(queries, candidates)]
    indices, similarities = map(np.concatenate, zip(*blocks, strict=True))
    return NeighborResult(indices, similarities.clip(-1, 1))


def recall_at_k(
    queries: ArrayLike,
    candidates: ArrayLike,
    ks: Sequence[int] = (1, 5, 10),
    *,
    partners: ArrayLike | None = None,
) -> dict[int, float]:
    """For each k, compute the fraction of queries whose matching sample is among their k nearest candidates.

    Ties count as if broken at random, so constant features score k / len(candidates).

    Args:
        queries: Features of one view.
        candidates: Features of another view.
        ks: The values of k.
        partners: The index in `candidates` of each query's matching sample. By default row i matches row i.
    """
    query_count = np.shape(queries)[0]
    candidate_count = np.shape(candidates)[0]
    if partners is None and query_count != candidate_count:
        raise ValueError(f"There are {query_count} queries and {candidate_count} candidates; give partners.")
    expected = np.arange(query_count) if partners is None else np.asarray(partners)
    if expected.shape != (query_count,) or np.any((expected < 0) | (expected >= candidate_count)):
        raise ValueError(f"partners must hold a row index from 0 to {candidate_count - 1} for each query.")
    hits = np.zeros(len(ks))
    for rows, cosines in _iter_cosine_blocks(queries, candidates):
        positives = np.take_along_axis(cosines, expected[rows, None], axis=1)
        higher_counts = np.count_nonzero(cosines > positives, axis=1)
        tie_counts = np.count_nonzero(cosines == positives, axis=1)
        hits += ((np.asarray(ks)[:, None] - higher_counts) / tie_counts).clip(0, 1).sum(axis=1)
    return {int(k): float(count / query_count) for k, count in zip(ks, hits, strict=True)}


def find_top_k(scores: np.ndarray, k: int) -> NeighborResult:
    """Return the column indices and values of each row's `k` largest scores, in decreasing order."""
    k = min(k, scores.shape[1])
    if k == 1:
        columns = scores.argmax(axis=1)[:, None]
    else:
        columns = np.sort(np.argpartition(scores, -k, axis=1)[:, -k:], axis=1)
        order = np.argsort(-np.take_along_axis(scores, columns, axis=1), axis=1, kind="stable")
        columns = np.take_along_axis(columns, order, axis=1)
    return NeighborResult(columns, np.take_along_axis(scores, columns, axis=1))


def _iter_cosine_blocks(queries: ArrayLike, candidates: ArrayLike) -> Iterator[tuple[slice, np.ndarray]]:
    left = _normalize_rows(queries, "queries")
    right = _normalize_rows(candidates, "candidates")
    if left.shape[1] != right.shape[1]:
        raise ValueError(
            f"The queries have {left.shape[1]} columns and the candidates {right.shape[1]}; "
            "pass both through the same model's transform."
        )
    block_size = get_block_row_count(len(right))
    for start in range(0, len(left), block_size):
        rows = slice(start, start + block_size)
        yield rows, left[rows] @ right.T


def _normalize_rows(features: ArrayLike, name: str) -> np.ndarray:
    rows = np.asarray(features)
    rows = rows.astype(np.result_type(rows, np.float32), copy=False)
    if rows.ndim != 2 or not rows.size or not np.isfinite(rows).all():
        raise ValueError(f"The {name} must be a table of finite numbers with at least one row.")
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows / np.where(norms > 0, norms, 1)
