"""Categorical values: one rule for text columns, covariates, outcomes and labels.

Only None, NaN, NaT, pd.NA, masked entries and blank text are missing: "None" and "NA" are levels. Two values
are one level if they differ only in letter case, outer spaces or Unicode form, or as 1, 1.0 and "1" do.
"""

import re
import unicodedata
import warnings
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from coview.data.column_names import format_list

_WHOLE_NUMBER_PATTERN = re.compile(r"^(-?\d+)\.0+$")


def to_value_list(column: Any) -> list[Any]:
    """The values of a series, an array or a list as Python objects, with `None` for each missing one."""
    if hasattr(column, "iloc"):
        column = column.astype(object).where(column.notna(), None)
    # The conversion methods of NumPy and pandas, of Polars, and of Arrow.
    method = next((name for name in ("tolist", "to_list", "to_pylist") if hasattr(column, name)), None)
    return [_to_python_value(value) for value in (getattr(column, method)() if method else column)]


def is_numeric(values: Iterable[Any]) -> bool:
    """Whether a result of `to_value_list` holds only numbers and missing values."""
    return all(value is None or isinstance(value, int | float) for value in values)


def has_categorical_dtype(column: Any) -> bool:
    """Whether a pandas column is declared categorical, which makes levels of its numbers."""
    return str(getattr(column, "dtype", "")) == "category"


def normalize_level(value: Any) -> str:
    """The key that all spellings of one level share."""
    text = unicodedata.normalize("NFC", str(value).strip().casefold())
    return _WHOLE_NUMBER_PATTERN.sub(r"\1", text)


def encode_levels(values: Sequence[Any]) -> tuple[np.ndarray, list[str]]:
    """Each value's level index, -1 where it is `None` or blank, and each level's most frequent spelling."""
    counts = Counter(values)
    spellings: dict[str, str] = {}
    for value in sorted(counts, key=lambda value: (-counts[value], str(value))):
        if value is not None and (key := normalize_level(value)):
            spellings.setdefault(key, str(value).strip())
    levels = sorted(spellings.values())
    return match_levels(values, levels), levels


def match_levels(values: Sequence[Any], levels: Sequence[str]) -> np.ndarray:
    """The index in `levels` of each value; -1 where it is missing or unseen."""
    # An exact match comes first, since a stored model may have two spellings as separate levels.
    exact = {level: index for index, level in enumerate(levels)}
    normalized = {normalize_level(level): index for level, index in exact.items()}
    indices = {
        value: exact.get(value, normalized.get(normalize_level(value), -1))
        for value in set(values)
        if value is not None
    }
    return np.array([indices.get(value, -1) for value in values], np.intp)


def warn_unseen_levels(subject: str, levels: Collection[str], treatment: str) -> None:
    """Name the levels of `subject`, such as "The covariate 'site'", that a model does not have."""
    if levels:
        message = f"{subject} has levels that the model does not have: {format_list(levels)}. {treatment}"
        warnings.warn(message, stacklevel=2)


def hash_category(text: str) -> float:
    """The category code of a text value in a view. Model files and ONNX graphs depend on it."""
    return float(zlib.crc32(text.strip().casefold().encode()))


def encode_categories(cells: Iterable[str | None]) -> tuple[np.ndarray, dict[float, str]]:
    """Each cell's category code, NaN where it is missing, and the text of each code."""
    indices, levels = encode_levels(list(cells))
    codes = [hash_category(level) for level in levels]
    return np.array([*codes, np.nan])[indices], dict(zip(codes, levels, strict=True))


def _to_python_value(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return value if value.strip() else None
    # pd.NA cannot be compared, and pandas may not be installed.
    if type(value).__name__ == "NAType":
        return None
    return value if hasattr(value, "__len__") or value == value else None
