"""Choosing the ID columns of several tables, from the names and values that they share."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import polars as pl

from coview.data.column_names import format_list, match_names, normalize_name
from coview.io.names import is_id_name, is_unnamed
from coview.io.pairing.id_detection import (
    MAX_ID_CANDIDATES,
    MAX_INSPECTED_COUNT,
    MIN_ROWS_FOR_NUMERIC_ID,
    find_id_candidates,
    find_unique_integer_columns,
    has_duplicates,
    is_default_index,
    is_generated_index,
)
from coview.io.pairing.id_normalization import MIN_OVERLAP, build_join_keys, build_row_keys
from coview.io.table import Table

# The overlap that a numeric column needs if it competes with another ID, or its names differ.
_MIN_STRICT_OVERLAP = 0.9
_MAX_SHARED_COLUMNS = 100
_DATE_PATTERN = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"


def find_ids(tables: Sequence[Table], id_columns: Sequence[str] = ()) -> list[Table]:
    """Move each table's ID columns to its `ids`; a table that has none keeps `ids=None`.

    Args:
        tables: One table, or several tables of the same samples.
        id_columns: The ID column names. Each table uses those that it has, so several names can denote a
            composite key or a column that the files name differently. By default the ID is detected.
    """
    if id_columns:
        selection = _resolve_named_id_columns(tables, id_columns)
    else:
        tables = _promote_shared_fallback_ids(convert_numeric_ids_to_text(tables))
        selection = _detect_id_columns(tables)
    result = []
    for table, names in zip(tables, selection, strict=True):
        ids = pl.DataFrame([table.get_column_as_text(name) for name in names]) if names else table.ids
        result.append(replace(table.drop_columns(names), ids=ids))
    return result


def require_columns(tables: Sequence[Table], names: Sequence[str]) -> None:
    """Raise ValueError for a column name that none of the tables has."""
    for name in names:
        if any(table.find_column(name) for table in tables):
            continue
        for table in tables:
            if name in table.unreadable_ids:
                raise ValueError(f"{table.name}: {name!r} {table.unreadable_ids[name]}.")
        raise ValueError(f"There is no column {name!r} in {' or '.join(table.name for table in tables)}.")


def convert_numeric_ids_to_text(tables: Sequence[Table]) -> list[Table]:
    """If a table has no ID besides row numbers, convert the integer keys that the tables share to text."""
    if len(tables) < 2 or any(table.columns is None for table in tables):
        return list(tables)
    candidates = list(map(find_id_candidates, tables))
    if not any(all(map(is_generated_index, columns)) for columns in candidates):
        return list(tables)
    # A shared measurement must not displace, by chance, a row counter that may be the ID.
    has_competing_id = not any(all(map(is_default_index, columns)) for columns in candidates)
    if has_competing_id and min(map(len, tables)) < MIN_ROWS_FOR_NUMERIC_ID:
        return list(tables)
    names = [
        [*(column.name for column in columns), *_rank_integer_columns(table)]
        for table, columns in zip(tables, candidates, strict=True)
    ]
    keys = _match_keys_by_name(tables, names, is_strict=has_competing_id)
    if not keys and not has_competing_id:
        keys = _match_keys_by_value(tables, names)
    for columns in keys:
        tables = list(map(_with_text_column, tables, columns))
    return list(tables)


def _rank_integer_columns(table: Table) -> list[str]:
    """The first column, then the others by range: unique measurements are more dispersed than IDs."""
    spans = find_unique_integer_columns(table)
    return sorted(spans, key=lambda name: ([name] != (table.columns or [])[:1], spans[name]))


def _match_keys_by_name(
    tables: Sequence[Table], names: list[list[str]], *, is_strict: bool
) -> list[list[pl.Series]]:
    spellings = [{normalize_name(name): name for name in table_names} for table_names in names]
    shared_names = [name for name in spellings[0] if all(name in spelling for spelling in spellings)]
    keys = []
    for name in shared_names[:_MAX_SHARED_COLUMNS]:
        columns = [table.get_column_as_text(s[name]) for table, s in zip(tables, spellings, strict=True)]
        if is_strict and any(map(has_duplicates, columns)):
            continue
        if build_join_keys(columns).overlap_fraction >= (_MIN_STRICT_OVERLAP if is_strict else MIN_OVERLAP):
            keys.append(columns)
    return keys


def _match_keys_by_value(tables: Sequence[Table], names: list[list[str]]) -> list[list[pl.Series]]:
    """Find one column per table with nearly the same unique values, whatever the column names."""

    def can_be_key(column: pl.Series) -> bool:
        # Ranks and row numbers overlap without being related.
        are_small = column.cast(pl.Int64, strict=False).is_between(0, 2 * len(column)).fill_null(False).all()
        return not are_small and not has_duplicates(column)

    def is_match(first: pl.Series, second: pl.Series) -> bool:
        keys = build_join_keys([first, second])
        min_count = max(MIN_OVERLAP * max(keys.unique_counts), MIN_ROWS_FOR_NUMERIC_ID / 2)
        return keys.overlap_fraction >= _MIN_STRICT_OVERLAP and keys.shared_count >= min_count

    first_columns, *other_columns = (
        list(filter(can_be_key, map(table.get_column_as_text, table_names[:MAX_ID_CANDIDATES])))
        for table, table_names in zip(tables, names, strict=True)
    )
    for first in first_columns:
        matches = [[column for column in columns if is_match(first, column)] for columns in other_columns]
        if all(matches):
            return [[first, *(columns[0] for columns in matches)]]
    return []


def _with_text_column(table: Table, column: pl.Series) -> Table:
    table = table.drop_columns([column.name])
    return replace(table, text=pl.DataFrame([*table.text, column]))


def _promote_shared_fallback_ids(tables: Sequence[Table]) -> list[Table]:
    """Move to `text` the fallback IDs whose values another table shares."""
    result = list(tables)
    for view, table in enumerate(tables):
        others = [c for other in tables if other is not table for c in (*other.text, *other.fallback_ids)]
        for column in table.fallback_ids:
            if others and not has_duplicates(column) and any(_is_same_id(column, other) for other in others):
                result[view] = _with_text_column(result[view], column)
    return result


def _is_same_id(fallback: pl.Series, other: pl.Series) -> bool:
    if is_default_index(fallback):
        if is_unnamed(other.name):
            return is_generated_index(other) and not is_default_index(other)
        return is_id_name(other.name) and set(build_row_keys(other.to_frame()).drop_nulls()) == set(fallback)
    if fallback.str.contains(r"^[\d.eE+-]+$").all():
        has_same_name = normalize_name(fallback.name) == normalize_name(other.name)
        if not (has_same_name and fallback.str.contains(r"^\d+$").all()):
            return False
    return not has_duplicates(other) and build_join_keys([fallback, other]).overlap_fraction >= MIN_OVERLAP


def _resolve_named_id_columns(tables: Sequence[Table], id_columns: Sequence[str]) -> list[list[str]]:
    require_columns(tables, id_columns)
    matches = [match_names(id_columns, table.all_column_names) for table in tables]
    for table, names in zip(tables, matches, strict=True):
        if table.all_column_names and len(names) < max(map(len, matches)):
            missing = format_list([name for name in id_columns if name not in names])
            raise ValueError(f"{table.name} has no column {missing}; give its ID with a further --id.")
    return [list(names.values()) for names in matches]


def _detect_id_columns(tables: Sequence[Table]) -> list[list[str]]:
    candidates = list(map(find_id_candidates, tables))
    # A default index carries no information, unless another file shows that rows were moved or removed.
    if all(all(map(is_default_index, columns)) for columns in candidates):
        return [[] for _ in tables]
    preferred = [
        [column for column in columns if not is_default_index(column)] or columns
        for columns in candidates
        if columns
    ]
    best = _select_best_id_combination(preferred) if len(preferred) > 1 else preferred[0][:1]
    for counter, other in product(filter(is_default_index, best), best):
        if (
            not is_unnamed(other.name)
            and not other.is_in(counter.implode()).all()
            and build_join_keys([counter, other]).shared_count
        ):
            raise ValueError(
                f"One file has only row numbers, which are not the values of {other.name!r} in another. "
                f"Add that column to it. If they are IDs, use --id {counter.name!r} --id {other.name!r}."
            )
    best_columns = iter(best)
    return [[next(best_columns).name] if columns else [] for columns in candidates]


def _select_best_id_combination(candidates: list[list[pl.Series]]) -> Sequence[pl.Series]:
    combinations = list(product(*candidates))
    if len(combinations) == 1:
        return combinations[0]
    scores = list(map(_score_id_combination, combinations))
    best_score = max(scores)
    best, *ties = (
        columns for columns, score in zip(combinations, scores, strict=True) if score == best_score
    )
    _, _, has_overlap, is_unique, *_ = best_score
    if has_overlap and is_unique and any(not _join_rows(tie).equals(_join_rows(best)) for tie in ties):
        names = dict.fromkeys(column.name for columns in (best, *ties) for column in columns)
        raise ValueError(
            f"The columns {format_list(names)} would pair the rows differently; choose with --id."
        )
    return best


def _score_id_combination(columns: Sequence[pl.Series]) -> tuple[bool, ...]:
    """The criteria for a choice of one ID column per table, in order of priority."""
    keys = build_join_keys(columns)
    is_date = all(column.head(MAX_INSPECTED_COUNT).str.contains(_DATE_PATTERN).all() for column in columns)
    is_almost_unique = all(
        count > 0.9 * column.count() for count, column in zip(keys.unique_counts, columns, strict=True)
    )
    # Row numbers always overlap, so a natural key has priority even with a duplicate or fewer matches.
    is_natural_key = is_almost_unique and not is_date and not any(map(is_generated_index, columns))
    has_id_name = any(is_id_name(column.name) for column in columns)
    has_same_name = len({normalize_name(column.name) for column in columns}) == 1
    has_large_overlap = keys.overlap_fraction >= MIN_OVERLAP
    has_overlap = keys.shared_count > 0
    return (
        is_natural_key and (has_large_overlap or (has_overlap and (has_id_name or has_same_name))),
        has_large_overlap,
        has_overlap,
        not any(map(has_duplicates, columns)),
        not keys.is_prefix_removed,
        not any(is_unnamed(column.name) for column in columns),
        has_id_name,
        has_same_name,
    )


def _join_rows(columns: Sequence[pl.Series]) -> pl.DataFrame:
    """The row indices of the inner join on one ID column per table."""
    frames = [
        keys.alias("key").to_frame().with_row_index(str(view)).drop_nulls()
        for view, keys in enumerate(build_join_keys(columns).columns)
    ]
    return pl.concat(frames, how="align_inner").drop("key").sort("0")
