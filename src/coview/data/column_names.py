"""Column identity: one rule for files and in-memory objects.

A column is identified by its label as text. Duplicates are numbered in order of occurrence. A name without
an exact match takes the only name that differs from it in letter case, spaces or underscores alone.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

#: The fraction of a model's columns that a file or an AnnData may lack.
MAX_MISSING_COLUMN_FRACTION = 0.1
_DUPLICATE_SUFFIX_PATTERN = re.compile(r" \(repeat \d+\)$")


def normalize_name(name: str) -> str:
    """The name without letter case, spaces and underscores."""
    return re.sub(r"[\s_]+", "", name).casefold()


def deduplicate_names(labels: Iterable[object]) -> list[str]:
    """Unique names from labels of any type: stripped, with empty ones filled and duplicates numbered."""
    counts: Counter[str] = Counter()
    names: dict[str, None] = {}
    for index, label in enumerate(labels):
        stem = ("" if label is None else str(label)).strip() or f"Unnamed: {index}"
        if stem == "*" or (stem.startswith("^") and stem.endswith("$")):
            # Polars would read the name as a selector of other columns.
            stem += " "
        name = stem
        while name in names:
            counts[stem] += 1
            name = f"{stem} (repeat {counts[stem] + 1})"
        names[name] = None
    return list(names)


def strip_duplicate_suffix(name: str) -> str:
    """The name before `deduplicate_names` numbered it."""
    return _DUPLICATE_SUFFIX_PATTERN.sub("", name)


def match_names(expected: Iterable[str], actual: Sequence[str]) -> dict[str, str]:
    """Map each expected name that has a match to its spelling in `actual`. Both must be unique."""
    expected = list(expected)
    exact = set(expected).intersection(actual)
    variants = defaultdict(list)
    if len(exact) < len(expected):
        for name in actual:
            if name not in exact:
                variants[normalize_name(name)].append(name)
    matches = {}
    for name in expected:
        if name in exact:
            matches[name] = name
        elif len(variants[normalize_name(name)]) == 1:
            matches[name] = variants[normalize_name(name)].pop()
    return matches


def match_columns(expected: Iterable[object], actual: Iterable[object]) -> list[int]:
    """The index in `actual` of each expected column, or -1. Either side may have duplicate labels."""
    expected_names = deduplicate_names(expected)
    indices = {name: index for index, name in enumerate(deduplicate_names(actual))}
    matches = match_names(expected_names, list(indices))
    return [indices[matches[name]] if name in matches else -1 for name in expected_names]


def has_enough_columns(matched_count: int, expected_count: int) -> bool:
    """Whether a file or an AnnData has enough of a model's columns for the others to be imputed."""
    return expected_count - matched_count <= MAX_MISSING_COLUMN_FRACTION * expected_count


def format_list(names: Collection[object], max_count: int = 4) -> str:
    """The first `max_count` names in quotes, and the number of further ones."""
    shown = ", ".join(map(repr, islice(names, max_count)))
    return shown if len(names) <= max_count else f"{shown} and {len(names) - max_count:,} more"
