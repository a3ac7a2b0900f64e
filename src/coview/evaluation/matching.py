"""Top-k search and one-to-one assignment on a model's `match_keys`."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy

from coview.evaluation.retrieval import find_top_k
from coview.heads.infonce import MISMATCH_RATE, compute_log_mean_odds, compute_softmax
from coview.runtime.limits import BLOCK_VALUES, get_block_row_count

_MAX_BLOCK_CANDIDATES = 2**13
_MIN_SHORTLIST_LENGTH = 64
_SINKHORN_ITERATIONS = 100


@dataclass(frozen=True)
class MatchResult:
    """Each query's most probable candidates, best first. The arrays are (queries, k).

    Attributes:
        indices: The candidates' row indices; -1 where there is none.
        log_odds: Their `similarity`.
        probabilities: That each is the matching sample, given that one of the candidates is.
    """

    indices: np.ndarray
    log_odds: np.ndarray
    probabilities: np.ndarray


def best_partners(
    queries: np.ndarray,
    candidates: np.ndarray | Iterable[np.ndarray],
    k: int = 1,
    *,
    rivals: np.ndarray | None = None,
) -> MatchResult:
    """Find each query's top `k` candidates, in memory that does not grow with the number of candidates.

    Args:
        queries: `model.match_keys(X)`.
        candidates: `model.match_keys(Y, view=1)`, or an iterable of blocks of those keys.
        k: How many to return per query; all candidates if there are fewer.
        rivals: The keys of all rows of the queries' view whose matches are among the candidates, including
            the queries. Each candidate's odds are divided by its mean odds with them, which corrects hubness.
    """
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}.")
    query_indices = _find_finite_rows(queries)
    query_keys = queries[query_indices]
    if rivals is not None:
        query_keys = np.c_[query_keys, np.ones(len(query_keys))]
        rivals = rivals[_find_finite_rows(rivals)]
    top = _RunningTopK(query_keys, k)
    block_start = 0
    for block in [candidates] if isinstance(candidates, np.ndarray) else candidates:
        finite_rows = _find_finite_rows(block)
        for start in range(0, len(finite_rows), _MAX_BLOCK_CANDIDATES):
            rows = finite_rows[start : start + _MAX_BLOCK_CANDIDATES]
            keys = block[rows]
            if rivals is not None:
                keys = np.c_[keys, -compute_log_mean_odds(keys, rivals)]
            top.add_candidates(keys, block_start + rows)
        block_start += len(block)
    if not top.candidate_count:
        raise ValueError("There is no candidate with any value.")
    probabilities = (1 - MISMATCH_RATE) * np.exp(top.log_odds - top.log_sums[:, None])
    probabilities += MISMATCH_RATE / top.candidate_count
    return _expand_result(MatchResult(top.indices, top.log_odds, probabilities), query_indices, len(queries))


def one_to_one(
    queries: np.ndarray, candidates: np.ndarray | Iterable[np.ndarray], n_candidates: int
) -> MatchResult:
    """Find the most probable assignment that uses no candidate twice; arguments as for `best_partners`.

    An unassigned query gets -1. The probabilities account for competition between the queries. The assignment
    is exact up to 2**22 pairs. Above that, each query chooses among its top max(2**22 / queries, 64)
    candidates, so that memory stays bounded.
    """
    query_indices = _find_finite_rows(queries)
    if not len(query_indices):
        return best_partners(queries, candidates)
    length = max(BLOCK_VALUES // len(query_indices), _MIN_SHORTLIST_LENGTH)
    shortlists = best_partners(queries[query_indices], candidates, length)
    n_candidates = max(n_candidates, shortlists.indices.max() + 1)
    rows, ranks = _solve_assignment(shortlists, n_candidates)
    probabilities = _apply_sinkhorn_scaling(shortlists, n_candidates)
    assigned = (
        table[rows, ranks, None] for table in (shortlists.indices, shortlists.log_odds, probabilities)
    )
    return _expand_result(MatchResult(*assigned), query_indices[rows], len(queries))


class _RunningTopK:
    """Each query's best `k` candidates so far, and the log-sum-exp of all its scores."""

    def __init__(self, queries: np.ndarray, k: int) -> None:
        self._queries = queries
        self._k = k
        self.candidate_count = 0
        self.indices = np.empty((len(queries), 0), np.intp)
        self.log_odds = np.empty((len(queries), 0))
        self.log_sums = np.full(len(queries), -np.inf)

    def add_candidates(self, keys: np.ndarray, candidate_indices: np.ndarray) -> None:
        self.candidate_count += len(keys)
        indices = np.empty((len(self._queries), min(self._k, self.candidate_count)), np.intp)
        log_odds = np.empty(indices.shape)
        # The sorts below take several times the memory of the scores.
        block_size = get_block_row_count(4 * (len(keys) + indices.shape[1]))
        for start in range(0, len(indices), block_size):
            rows = slice(start, start + block_size)
            scores = self._queries[rows] @ keys.T
            self.log_sums[rows] = np.logaddexp(self.log_sums[rows], compute_softmax(scores)[1])
            top_columns, top_scores = find_top_k(scores, self._k)
            merged_indices = np.hstack([self.indices[rows], candidate_indices[top_columns]])
            order, log_odds[rows] = find_top_k(np.hstack([self.log_odds[rows], top_scores]), self._k)
            indices[rows] = np.take_along_axis(merged_indices, order, axis=1)
        self.indices = indices
        self.log_odds = log_odds


def _find_finite_rows(keys: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.isfinite(keys).all(axis=1))


def _expand_result(result: MatchResult, rows: np.ndarray, row_count: int) -> MatchResult:
    """Put `result` at the indices `rows` of a result whose other rows have no match."""
    shape = (row_count, result.indices.shape[1])
    expanded = MatchResult(np.full(shape, -1), np.full(shape, np.nan), np.full(shape, np.nan))
    expanded.indices[rows] = result.indices
    expanded.log_odds[rows] = result.log_odds
    expanded.probabilities[rows] = result.probabilities
    return expanded


def _to_sparse(values: np.ndarray, columns: np.ndarray, column_count: int) -> "scipy.sparse.csr_array":
    row_starts = np.arange(0, values.size + 1, values.shape[1], dtype=np.int32)
    return scipy.sparse.csr_array(
        (values.ravel(), columns.astype(np.int32).ravel(), row_starts), (len(values), column_count)
    )


def _solve_assignment(shortlists: MatchResult, candidate_count: int) -> tuple[np.ndarray, ...]:
    """Return the assigned queries, and the rank of each one's candidate in its shortlist."""
    query_count, length = shortlists.indices.shape
    costs = shortlists.log_odds.max() - shortlists.log_odds + 1
    unassigned_cost = 2 * costs.max()
    # The dense solver is much faster, and is used where the shortlists fill most of its table.
    if candidate_count <= 2 * length:
        table = np.full((query_count, candidate_count), unassigned_cost)
        np.put_along_axis(table, shortlists.indices, costs, axis=1)
        rows, columns = scipy.optimize.linear_sum_assignment(table)
    else:
        # One extra column per query stands for leaving it unassigned. Costs are integers, in thousandths of
        # a nat, because the solver's run time grows as the differences between costs shrink.
        graph = _to_sparse(
            np.rint(1000 * np.c_[costs, np.full(query_count, unassigned_cost)]),
            np.c_[shortlists.indices, candidate_count + np.arange(query_count)],
            candidate_count + query_count,
        )
        rows, columns = scipy.sparse.csgraph.min_weight_full_bipartite_matching(graph)
    assigned, ranks = np.nonzero(shortlists.indices[rows] == columns[:, None])
    return rows[assigned], ranks


def _apply_sinkhorn_scaling(shortlists: MatchResult, candidate_count: int) -> np.ndarray:
    """Rescale the probabilities until none of the queries or candidates has a total above 1.

    The probability outside a query's shortlist is spread evenly over all candidates.
    """
    query_count = len(shortlists.indices)
    listed = _to_sparse(shortlists.probabilities, shortlists.indices, candidate_count)
    unlisted = (1 - shortlists.probabilities.sum(axis=1)).clip(0) / candidate_count
    column_scales = np.ones(candidate_count)
    # On the side with more rows, totals may stay below 1.
    min_row_sum = 1 if query_count > candidate_count else 1e-30
    min_column_sum = 1 if candidate_count > query_count else 1e-30
    for _ in range(_SINKHORN_ITERATIONS):
        row_scales = 1 / (listed @ column_scales + unlisted * column_scales.sum()).clip(min_row_sum)
        column_scales = 1 / (row_scales @ listed + row_scales @ unlisted).clip(min_column_sum)
    return (shortlists.probabilities * row_scales[:, None] * column_scales[shortlists.indices]).clip(0, 1)
