"""ID normalization: matching IDs that R, Excel or a person has spelled differently."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from string import ascii_letters, digits
from typing import NamedTuple

import polars as pl

#: The fraction of common keys from which two columns count as the same ID.
MIN_OVERLAP = 0.5


class JoinKeys(NamedTuple):
    """The IDs of several files, normalized so that matching samples have equal keys.

    Attributes:
        columns: One key per row of each file.
        shared_count: The number of unique keys common to all files.
        unique_counts: The number of unique keys in each file.
        is_prefix_removed: Whether the keys match only without a prefix.
    """

    columns: Sequence[pl.Series]
    shared_count: int
    unique_counts: Sequence[int]
    is_prefix_removed: bool = False

    @property
    def overlap_fraction(self) -> float:
        """The fraction of the shortest file's keys that is common to all files."""
        return self.shared_count / max(1, min(self.unique_counts))


def build_row_keys(ids: pl.DataFrame) -> pl.Series:
    """One join key per row; null if any part of the ID is missing."""
    # pandas saves an integer column with a missing value as 12.0.
    parts = pl.all().str.replace(r"^(-?\d+)\.0$", "${1}")
    return ids.select(pl.concat_str(parts, separator=" / ")).to_series()


def build_join_keys(columns: Sequence[pl.Series]) -> JoinKeys:
    """The join keys of one ID column per file."""
    return normalize_join_keys([build_row_keys(column.to_frame()) for column in columns])


def normalize_join_keys(columns: Sequence[pl.Series]) -> JoinKeys:
    """Apply the mildest normalization that maximizes the overlap. Distinct IDs of a file stay distinct."""
    best = _compute_key_overlap(columns)
    if best.overlap_fraction == 1 or not min(best.unique_counts):
        return best
    for is_prefix_removed, normalized in _generate_normalizations(columns):
        keys = _compute_key_overlap(_revert_colliding_keys(columns, normalized))
        # A prefix whose removal matches only a few IDs probably distinguishes two cohorts.
        if is_prefix_removed and keys.overlap_fraction < MIN_OVERLAP:
            continue
        if keys.shared_count > best.shared_count:
            best = keys._replace(is_prefix_removed=is_prefix_removed)
        if best.overlap_fraction == 1:
            break
    return best


def _compute_key_overlap(columns: Sequence[pl.Series]) -> JoinKeys:
    if all(column.equals(columns[0]) for column in columns[1:]):
        count = columns[0].drop_nulls().n_unique()
        return JoinKeys(columns, count, [count] * len(columns))
    unique_keys = [column.drop_nulls().unique() for column in columns]
    shared_count = (pl.concat(unique_keys).unique_counts() == len(columns)).sum()
    return JoinKeys(columns, int(shared_count), list(map(len, unique_keys)))


def _generate_normalizations(columns: Sequence[pl.Series]) -> Iterator[tuple[bool, list[pl.Series]]]:
    """Yield increasingly aggressive normalizations, each with whether it removes a prefix."""
    # R puts an X before a name that starts with a digit.
    normalized = [_normalize_ids(column.str.replace(r"^X(\d)", "${1}")) for column in columns]
    yield False, normalized
    if any(column.str.starts_with("X").any() for column in columns):
        yield False, list(map(_normalize_ids, columns))
    # Each file may have a different prefix, as in RNA_P01 and PROT_P01; but case_1 is not control_1.
    prefixes = [_find_common_prefix(column).rstrip(ascii_letters + digits) for column in columns]
    stems = [column.str.strip_prefix(prefix) for column, prefix in zip(columns, prefixes, strict=True)]
    if any(prefixes) and (not all(prefixes) or all(stem.str.contains(r"^\p{L}").all() for stem in stems)):
        yield True, list(map(_normalize_ids, stems))
    prefixes = [_find_common_prefix(column).rstrip(digits) for column in normalized]
    if len(set(prefixes)) > 1 and all(prefix.endswith(min(prefixes, key=len)) for prefix in prefixes):
        yield True, [ids.str.strip_prefix(prefix) for ids, prefix in zip(normalized, prefixes, strict=True)]


def _normalize_ids(column: pl.Series) -> pl.Series:
    """Remove letter case, leading zeros and punctuation, but keep a separator between two numbers."""
    # A format without a date type writes a date as a timestamp at midnight.
    column = column.str.replace(r"(:\d\d)\.0+$", "${1}").str.replace(r"[ T]00:00:00$", "")
    column = column.str.to_lowercase().str.replace_all(r"0*(\d+)", "<${1}>")
    column = column.str.replace(r"^-<", "minus<").str.replace_all(r"[^\p{L}\d<>+]+", "")
    return column.str.replace_all("><", ".", literal=True).str.replace_all("[<>]", "")


def _find_common_prefix(column: pl.Series) -> str:
    characters = zip(str(column.min()), str(column.max()), strict=False)
    return "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], characters))


def _revert_colliding_keys(columns: Sequence[pl.Series], normalized: Sequence[pl.Series]) -> list[pl.Series]:
    """Restore the original spelling wherever two IDs of one file would get the same key."""
    pairs = list(zip(columns, normalized, strict=True))
    unique_keys = [new.filter(old.is_first_distinct()) for old, new in pairs]
    duplicates = [keys.filter(keys.is_duplicated()) for keys in unique_keys]
    collisions = pl.concat([pl.Series([""]), *duplicates]).implode()
    return [("=" + old).zip_with(new.is_in(collisions).fill_null(True), new) for old, new in pairs]
