"""Cross-view retrieval between two files."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from coview.checks.train_overlap import detect_train_overlap
from coview.evaluation import matching
from coview.io.pairing.inner_join import find_row_indices
from coview.io.pairing.paired_tables import view_of
from coview.io.table import Table
from coview.io.writing import prepend_id_columns
from coview.workflows.model_inputs import ViewInput, apply_in_blocks


@dataclass(frozen=True)
class FileMatches:
    """One row per query and rank, and recall@k over the queries whose true match the IDs identify."""

    frame: pl.DataFrame
    labeled_count: int
    recall_at_k: dict[int, float]
    has_train_overlap: bool


def match_files(
    model: Any, queries: ViewInput, candidates: ViewInput, top_k: int, *, one_to_one: bool, by_position: bool
) -> FileMatches:
    """Retrieve the `top_k` candidates of each query, or a one-to-one assignment."""
    candidate_count = len(candidates.table)
    true_indices = _find_true_matches(queries.table, candidates.table, by_position)
    labeled = np.flatnonzero(true_indices >= 0)
    query_blocks = apply_in_blocks(partial(model.match_keys, target=candidates.view), model, queries)
    keys = np.concatenate(list(query_blocks))
    candidate_blocks = apply_in_blocks(
        partial(model.match_keys, target=queries.view), model, candidates, keys.shape[1]
    )
    cutoffs = [1] if one_to_one else sorted({1, 5, 10, top_k})
    cutoffs = [k for k in cutoffs if k <= candidate_count] if labeled.size else []
    if one_to_one:
        result = matching.one_to_one(keys, candidate_blocks, candidate_count)
    else:
        result = matching.best_partners(keys, candidate_blocks, max([top_k, *cutoffs]))

    frame = _build_match_frame(queries.table, candidates.table, result, top_k, np.isnan(keys[:, 0]))
    if not labeled.size:
        return FileMatches(frame, 0, {}, False)

    is_hit = result.indices[labeled] == true_indices[labeled, None]
    recall_at_k = {k: float(is_hit[:, :k].any(axis=1).mean()) for k in cutoffs}
    true_pairs = {
        queries.view: view_of(queries.table).select_rows(labeled),
        candidates.view: view_of(candidates.table).select_rows(true_indices[labeled]),
    }
    has_overlap = bool(detect_train_overlap(model, true_pairs).has_overlap)
    return FileMatches(frame, len(labeled), recall_at_k, has_overlap)


def _build_match_frame(
    queries: Table, candidates: Table, result: matching.MatchResult, top_k: int, is_empty_query: np.ndarray
) -> pl.DataFrame:
    """One row per query and rank. A query without values gets one row of missing values."""
    is_match = result.indices[:, :top_k] >= 0
    rows, ranks = np.nonzero(np.column_stack([is_match[:, 0] | is_empty_query, is_match[:, 1:]]))
    scores = {"similarity": result.log_odds, "probability": result.probabilities}
    columns = {
        name: np.where(is_match, values[:, :top_k], np.nan)[rows, ranks] for name, values in scores.items()
    }
    frame = pl.DataFrame({"rank": ranks + 1, **columns}).fill_nan(None)
    frame = prepend_id_columns(_get_ids(candidates, result.indices[rows, ranks]), frame, prefix="match_")
    return prepend_id_columns(_get_ids(queries, rows), frame)


def _find_true_matches(queries: Table, candidates: Table, by_position: bool) -> np.ndarray:
    """The row index of each query's true match, or -1."""
    if by_position:
        if len(queries) != len(candidates):
            raise ValueError(
                f"--by-position needs equal row counts; got {len(queries):,} and {len(candidates):,}."
            )
        return np.arange(len(queries))
    if queries.ids is None or candidates.ids is None or candidates.ids.drop_nulls().is_duplicated().any():
        return np.full(len(queries), -1)
    return find_row_indices(queries.ids, candidates)


def _get_ids(table: Table, rows: np.ndarray) -> pl.DataFrame:
    """The IDs of the rows, or their one-based numbers if the table has none; null for row -1."""
    ids = pl.DataFrame({"row": np.arange(len(table)) + 1}) if table.ids is None else table.ids
    return pl.DataFrame(column.gather(pl.Series(rows).replace(-1, None)) for column in ids)
