"""Table orientation: whether the samples are the rows or the columns.

The names that the tables share decide it. Heuristics on a single table only break ties.
"""

import re
from collections.abc import Sequence
from functools import cache
from itertools import compress, islice, permutations, product

import polars as pl

from coview.data.column_names import format_list, normalize_name, strip_duplicate_suffix
from coview.io.names import is_feature_header, is_sample_header
from coview.io.pairing.id_detection import (
    MAX_ID_CANDIDATES,
    MAX_INSPECTED_COUNT,
    is_default_index,
    is_mostly_unique,
    read_first_rows,
)
from coview.io.pairing.id_normalization import normalize_join_keys
from coview.io.table import Table

MIN_SHARED_NAMES = 3
#: A column this much longer than a list of names is not normalized in search of those names.
MAX_ROWS_PER_NAME = 200
_MIN_SAMPLE_COUNT = 10
_MIN_EXPLAINED_RANK_VARIANCE = 0.3
_PLACEHOLDER_NAME_PATTERN = re.compile(
    r"(?i)(v|x|col|column|var|f|feat|feature|dim|pc|component)?[\W_]*\d+|Unnamed: \d+"
)
_FEATURE_NAME_PATTERN = (
    r"^(ENS[A-Z]*[GTP]\d{6}|cg\d{8}|ILMN_\d|rs\d{3}|hsa-"
    r"|(?i:gene|probe|protein|otu|asv|feature)[\W_]*\d)|_at$"
)
_SAMPLE_NAME_PATTERN = (
    r"^(GSM\d|TCGA\W|GTEX\W|[SED]RR\d|[ACGT]{12}|(?i:sample|subject|patient|donor)[\W_]*\d)"
)
_ROWS, _COLUMNS = False, True
# For each table, whether its samples are the columns.
_Orientation = tuple[bool, ...]


def orient_tables(tables: Sequence[Table]) -> list[Table]:
    """Transpose the tables that have one sample per column."""
    row_labels = [_find_row_label_columns(table) for table in tables]

    @cache
    def get_axis_names(view: int, axis: bool) -> list[pl.Series]:
        if axis == _COLUMNS:
            return [] if tables[view].samples_in_columns else [_get_header_names(tables[view])]
        return [column for column in row_labels[view] if not is_default_index(column)]

    @cache
    def has_shared_names(i: int, axis: bool, j: int, other_axis: bool) -> bool:
        if i == j:
            return True
        # Files without row labels often have the same features, and programs number columns alike.
        if axis == other_axis == _COLUMNS and (
            not (row_labels[i] and row_labels[j]) or all(_has_placeholder_header(tables[k]) for k in (i, j))
        ):
            return False
        pairs = product(get_axis_names(i, axis), get_axis_names(j, other_axis))
        return any(_has_matching_names(first, second) for first, second in pairs)

    views = range(len(tables))
    if not any(
        has_shared_names(i, _COLUMNS, j, axis)
        for i, j in permutations(views, 2)
        for axis in (_COLUMNS, _ROWS)
    ):
        are_features = all(
            _has_features_in_rows(table) and has_dominant_row_effect(table) for table in tables
        )
        if are_features and all(has_shared_names(0, _ROWS, j, _ROWS) for j in views):
            examples = "; ".join(
                f"{table.name} has {format_list(table.columns or (), 2)}" for table in tables
            )
            raise ValueError(
                f"The rows are features, but the files share no sample in their headers: {examples}. "
                f"Use the same sample names, or pair the rows anyway with {_format_id_options(tables)}."
            )
        return list(tables)

    # Take each axis in turn as the sample axis, and count the tables that share its names.
    match_counts: dict[_Orientation, int] = {}
    for i, axis in product(views, (_ROWS, _COLUMNS)):
        matching_axes = [
            next((other for other in (axis, not axis) if has_shared_names(i, axis, j, other)), None)
            for j in views
        ]
        orientation = tuple(map(bool, matching_axes))
        match_count = len(tables) - matching_axes.count(None)
        match_counts[orientation] = max(match_counts.get(orientation, 0), match_count)
    candidates = _select_maxima(match_counts)
    orientation = candidates[0]
    if len(candidates) > 1 or all(compress(orientation, row_labels)):
        orientation = _resolve_orientation(tables, candidates)
    return [
        table.to_transposed().with_note("read with one sample per column.") if axis == _COLUMNS else table
        for table, axis in zip(tables, orientation, strict=True)
    ]


def has_dominant_row_effect(table: Table) -> bool:
    """Whether the row means vary as those of features do, and there are enough columns to be samples."""
    row_effect, column_effect = _compute_explained_rank_variance(table)
    threshold = max(_MIN_EXPLAINED_RANK_VARIANCE, 2 * column_effect)
    return table.values.shape[1] >= _MIN_SAMPLE_COUNT and row_effect > threshold


def _has_dominant_column_effect(table: Table) -> bool:
    """Whether the column means vary as those of features do, and the columns are not numbered samples."""
    is_numbered = len(_extract_name_patterns(_get_header_names(table))) == 1
    if is_numbered and table.values.shape[1] > len(table) and "id" not in table.text:
        return False
    row_effect, column_effect = _compute_explained_rank_variance(table)
    return column_effect > max(_MIN_EXPLAINED_RANK_VARIANCE, 2 * row_effect)


def _resolve_orientation(tables: Sequence[Table], candidates: list[_Orientation]) -> _Orientation:
    """Break a tie between orientations, or decide on the one candidate if only the headers match."""
    unchanged = (_ROWS,) * len(tables)
    hints = list(map(_has_features_in_rows, tables))
    if len(candidates) > 1 and all(hint is None for hint in hints):
        hints = [_ROWS if _has_sample_id_column(table) else None for table in tables]
    # Tables without a hint lower the votes of all candidates equally.
    votes = {
        orientation: sum(hint == axis for hint, axis in zip(hints, orientation, strict=True))
        for orientation in (candidates if len(candidates) > 1 else [*candidates, unchanged])
    }
    winners = _select_maxima(votes)
    if len(winners) == 1:
        return winners[0]
    if unchanged not in winners:
        raise ValueError("The rows of one file are the columns of another. Name the sample column 'id'.")
    if len(candidates) == 1:
        return unchanged if _can_be_separate_cohorts(list(compress(tables, candidates[0]))) else candidates[0]
    if all(has_dominant_row_effect(table) for table in tables if table.columns):
        raise ValueError(
            "The files share both their row names and their column names, and the row means vary as those "
            "of features do. If the samples are the columns, use --transpose; if they are the rows, "
            f"use {_format_id_options(tables)}."
        )
    return unchanged


def _select_maxima(scores: dict[_Orientation, int]) -> list[_Orientation]:
    return [orientation for orientation, score in scores.items() if score == max(scores.values())]


def _format_id_options(tables: Sequence[Table]) -> str:
    """The options that pair the tables without transposing them."""
    names = dict.fromkeys(name for table in tables for name in table.find_row_name_columns()[:1])
    return " ".join(f"--id {name!r}" for name in names)


def _has_matching_names(first: pl.Series, second: pl.Series) -> bool:
    short, long = sorted((first, second), key=len)
    if len(short) < MIN_SHARED_NAMES:
        return False
    if len(long) > MAX_ROWS_PER_NAME * len(short) and not long.is_in(short.implode()).any():
        return False
    keys = normalize_join_keys([short, long])
    # A few small numbers, such as a0 to a5 or the years of a study, occur among many IDs by chance.
    can_match_by_chance = keys.is_prefix_removed or short.str.contains(r"^\d{1,4}$").all()
    reference_count = max(keys.unique_counts) if can_match_by_chance else min(keys.unique_counts)
    return keys.shared_count >= MIN_SHARED_NAMES and 2 * keys.shared_count > reference_count


def _can_be_separate_cohorts(tables: Sequence[Table]) -> bool:
    """Whether tables that share only their headers may hold the same features of different samples."""
    patterns = [
        _extract_name_patterns(labels) for table in tables for labels in _find_row_label_columns(table)[:1]
    ]
    return bool(set.intersection(*patterns)) or all(map(_has_dominant_column_effect, tables))


def _find_row_label_columns(table: Table) -> list[pl.Series]:
    """The columns that may name the rows, whether those are samples or features."""
    columns = map(table.get_column_as_text, table.find_row_name_columns())
    labels = (column for column in columns if is_mostly_unique(column.head(MAX_INSPECTED_COUNT)))
    return list(islice(labels, MAX_ID_CANDIDATES))


def _get_header_names(table: Table) -> pl.Series:
    return pl.Series(list(map(strip_duplicate_suffix, table.columns or ())), dtype=pl.String)


def _has_placeholder_header(table: Table) -> bool:
    """Whether a program numbered the columns, as in 0, 1, 2 or V1, V2, V3."""
    names = (table.columns or [])[:MAX_INSPECTED_COUNT]
    if not all(map(_PLACEHOLDER_NAME_PATTERN.fullmatch, names)):
        return False
    numbers = [int(re.findall(r"\d+", name)[-1]) for name in names]
    return not numbers or (numbers[0] <= 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers))))


def _has_features_in_rows(table: Table) -> bool | None:
    """Infer the orientation from names, such as the header `gene` or GEO accessions; None if unknown."""
    names = table.find_row_name_columns()
    if any(map(is_sample_header, names)):
        return False
    if names and is_feature_header(names[0]):
        return True
    rows = table.get_column_as_text(names[0]) if names else pl.Series(dtype=pl.String)
    header = _get_header_names(table)
    is_transposed = _has_majority(rows, _FEATURE_NAME_PATTERN) or _has_majority(header, _SAMPLE_NAME_PATTERN)
    is_standard = _has_majority(rows, _SAMPLE_NAME_PATTERN) or _has_majority(header, _FEATURE_NAME_PATTERN)
    return None if is_transposed == is_standard else is_transposed


def _has_sample_id_column(table: Table) -> bool:
    """Whether a column is named `id` and does not hold gene symbols, which follow many patterns."""
    return any(
        normalize_name(column.name) == "id"
        and not (len(_extract_name_patterns(column)) > 3 and has_dominant_row_effect(table))
        for column in table.text
    )


def _compute_explained_rank_variance(table: Table) -> tuple[float, float]:
    """The fractions of the cell ranks' variance that row means and column means explain beyond chance."""
    head = read_first_rows(table)[:, :MAX_INSPECTED_COUNT]
    flat_ranks = pl.Series(head.ravel()).fill_nan(None).rank().fill_null(strategy="mean")
    ranks = flat_ranks.to_numpy().reshape(head.shape)
    variance = ranks.var()
    if not variance > 0:
        return 0, 0
    row_effect = ranks.mean(axis=1).var() / variance - 1 / head.shape[1]
    column_effect = ranks.mean(axis=0).var() / variance - 1 / head.shape[0]
    return row_effect, column_effect


def _extract_name_patterns(names: pl.Series) -> set[str]:
    """The names with their numbers masked, such as P# for P001."""
    return set(names.drop_nulls().head(MAX_INSPECTED_COUNT).str.replace_all(r"\d+", "#"))


def _has_majority(names: pl.Series, pattern: str) -> bool:
    head = names.head(MAX_INSPECTED_COUNT)
    return 2 * head.str.contains(pattern).sum() > len(head)
