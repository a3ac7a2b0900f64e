"""Time order and repeated subjects, inferred from ID, date and text columns."""

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.data.row_order import is_time_name

if TYPE_CHECKING:
    import polars as pl

_NUMERIC_DATE_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y"]
_DATETIME_FORMATS = [
    *(date + time for date in _NUMERIC_DATE_FORMATS for time in ("", " %H:%M", " %H:%M:%S%.f")),
    *("%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%Y-%m-%dT%H:%M:%S%.f", "%+"),
]
_SEPARATOR, _TOKEN = r"[-_./ :]+", r"[^-_./ :]+"
# The subject in "S03_visit2", "S03_visit_2", "S03b" and "visit2_S03".
_SUBJECT_ID_PATTERNS = [
    rf"^(.+?){_SEPARATOR}{_TOKEN}$",
    rf"^(.+?){_SEPARATOR}{_TOKEN}{_SEPARATOR}{_TOKEN}$",
    r"^(.*\d)[A-Za-z]+\d*$",
    rf"^{_TOKEN}{_SEPARATOR}(.+)$",
]
_SUBJECT_NAME_PATTERN = (
    r"(?i)subj|patient|participant|donor|person|individual|animal|mouse|family|(^|[\W_])id$"
)
_VISIT_PATTERN = r"(?i)(^|[^a-z])(visit|rep|replicate|run|ses|session|day|week|wave|v|t|r)[-_ ]?\d"
# Fewer groups are more likely classes, as in "tumour_07", unless one of these patterns matches.
_MIN_SUBJECTS = 8


def get_metadata_columns(dataset: MultiViewDataset) -> list["pl.Series"]:
    """The text columns that came with the rows, or the levels of their pandas index."""
    if dataset.annotations is not None:
        return list(dataset.annotations)
    index = next((source.index for source in dataset.sources if source.index is not None), None)
    if index is None or type(index).__name__ == "RangeIndex":
        return []
    import polars as pl

    levels = map(index.get_level_values, range(index.nlevels))
    return [pl.Series(str(level.name or "id"), level.astype(str).tolist()) for level in levels]


def iter_time_orders(columns: list["pl.Series"]) -> Iterator[tuple[str, np.ndarray]]:
    """A column's name and the row order that it gives, for each way to parse it as dates or numbers."""
    for column in columns:
        for times in (parse(column) for parse in _find_time_parsers(column)):
            # Sorted numbers add nothing to the stored order.
            if times.n_unique() > len(column) / 4 and not (times.dtype.is_float() and times.is_sorted()):
                yield column.name, np.argsort(times.to_physical().to_numpy(), kind="stable")


def is_in_time_order(columns: list["pl.Series"]) -> bool:
    """Whether a column of dates, or of numbers with the name of a time, increases from row to row."""
    for column in columns:
        for times in (parse(column) for parse in _find_time_parsers(column)):
            is_time = times.dtype.is_temporal() or is_time_name(column.name)
            if is_time and times.is_sorted() and times.n_unique() == len(times):
                return True
    return False


def iter_repeated_subjects(columns: list["pl.Series"]) -> Iterator[tuple[str, np.ndarray]]:
    """A column's name and a group ID per row, for each way in which it may identify repeated subjects."""
    for column in columns:
        candidates = [(column, 3)] if re.search(_SUBJECT_NAME_PATTERN, column.name) else []
        min_count = 3 if column.head(100).str.contains(_VISIT_PATTERN).any() else _MIN_SUBJECTS
        candidates += [(labels, min_count) for labels in _iter_id_parts(column)]
        for labels, min_count in candidates:
            if min_count <= labels.n_unique() < 0.95 * len(labels) and not labels.has_nulls():
                yield column.name, labels.rank("dense").to_numpy().astype(np.intp) - 1


def extract_subject_names(ids: "pl.Series | None", groups: "pl.Series | None") -> list["pl.Series"]:
    """The names that may identify a row's subject: its group, its ID, and its ID without the visit."""
    names = [] if groups is None else [groups.fill_null("")]
    if ids is None or len(ids) == 0:
        return names
    names.append(ids := ids.fill_null(""))
    # Only a prefix identifies the subject; different subjects share a suffix such as the visit number.
    for part in _iter_id_parts(ids):
        if ids[0].startswith(part[0]) and part.n_unique() >= max(_MIN_SUBJECTS, len(part) // 25 + 1):
            return [*names, part]
    return names


def _iter_id_parts(column: "pl.Series") -> Iterator["pl.Series"]:
    head = column.head(1000).drop_nulls()
    if 2 * head.n_unique() > len(head) and not _find_time_parsers(column):
        for pattern in _SUBJECT_ID_PATTERNS:
            if head.str.extract(pattern).count() > len(head) / 10:
                yield column.str.extract(pattern).fill_null(column)


def _find_time_parsers(column: "pl.Series") -> list[Callable[["pl.Series"], "pl.Series"]]:
    sample = column.gather_every(max(len(column) // 200, 1)).drop_nulls()
    if not sample.str.contains(r"^-?[\d.]+$|\d{4}|^\d+([-/.]\d+){2}").all():
        return []
    parsers = [
        lambda text: text.cast(float, strict=False),
        *(lambda text, form=form: text.str.to_datetime(form, strict=False) for form in _DATETIME_FORMATS),
        lambda text: (text + "-01").str.to_datetime("%Y-%m-%d", strict=False),
    ]
    return [parse for parse in parsers if parse(sample).count() > 0.9 * len(sample)]
