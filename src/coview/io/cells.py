"""Conversion between text cells and numbers: missing-value tokens, decimal marks and units."""

import re
from collections.abc import Collection

import numpy as np
import polars as pl

#: The missing-value tokens that are also plausible levels of a categorical column in a text file.
LEVEL_TOKENS = frozenset(["-", "NA", "na", "None", "null"])
#: The same for a sheet, whose text cells were typed as text.
TYPED_LEVEL_TOKENS = LEVEL_TOKENS | {".", "?", "--", "N/A", "n/a", "NaN", "nan", "NAN", "NULL", "<NA>"}
_SPREADSHEET_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?", "#NULL!"}
MISSING_TOKENS = TYPED_LEVEL_TOKENS | _SPREADSHEET_ERRORS | {""}
#: Integers that do not survive a round trip through a float: zero-padded or very long.
NUMERIC_ID_PATTERN = r"^(0\d+|\d{16,})$"
_FORMULA_PREFIX_PATTERN = r"'*[=+@\t\r-]"
_THOUSANDS_TEMPLATE = r"^[+-]?[1-9]\d{{0,2}}([{}]\d{{3}})+({}\d*)?$"
_COMMA_THOUSANDS_PATTERN = _THOUSANDS_TEMPLATE.format(",", r"\.")
_POINT_THOUSANDS_PATTERN = _THOUSANDS_TEMPLATE.format(".", ",")
_SPACE_THOUSANDS_PATTERN = _THOUSANDS_TEMPLATE.format(r"\s'\u2019", "[.,]")
_DATETIME_PATTERN = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|^\d{4}-\d\d$|\d:\d\d"
_AFFIXED_NUMBER_PATTERN = r"^[^\p{L}\d]*\d[\d.,\s]*([^\p{L}\d]*|\s[^\d\s]{1,8})$"
_CURRENCY_PATTERN = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|CZK|kr\.?|zł|Kč"
#: Matches part of every percentage and currency amount.
UNIT_PATTERN = rf"%|{_CURRENCY_PATTERN}"
_AMOUNT_PATTERN = (
    rf"^(?<sign>[(+\u2212-]?)\s*(?<before>(?:{_CURRENCY_PATTERN})?)\s*(?<bracket>\(?)"
    rf"(?<number>[+\u2212-]?[\d.,\s'\u2019]*\d)\)?\s*(?<after>(?:{UNIT_PATTERN})?)\)?$"
)


def clean_text(cells: pl.Series, keep: Collection[str] = ()) -> pl.Series:
    """Strip whitespace, and replace the missing-value tokens that are not in `keep` with null."""
    cell = pl.first().str.strip_chars()
    is_missing = cell.is_in(MISSING_TOKENS.difference(keep))
    return cells.to_frame().select(pl.when(~is_missing).then(cell)).to_series()


def to_text(column: pl.Series) -> pl.Series:
    """Convert a typed column to text, with 1.0 as "1". Only null, NaN and empty strings are missing."""
    if column.dtype.is_float():
        return column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    return column.cast(pl.String).str.strip_chars().replace("", None)


def detect_decimal_marks(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return masks of the cells that imply a decimal point, and a decimal comma. 1,234 implies neither."""
    if not cells.str.contains("[.,]").any():
        mask = pl.repeat(False, len(cells), eager=True)
        return mask, mask
    cell = pl.first().str.strip_chars()

    def match_mark(mark: str, other: str, thousands_pattern: str) -> pl.Expr:
        fraction_pattern = rf"^[+\u2212-]?(\d+([{other}\s'\u2019]\d{{3}})*)?[{mark}]\d+([eE][+-]?\d+)?$"
        is_fraction = cell.str.contains(fraction_pattern) & ~cell.str.contains(thousands_pattern)
        is_millions = cell.str.contains(rf"^[+-]?[1-9]\d{{0,2}}([{other}]\d{{3}}){{2,}}$")
        return (is_fraction | is_millions).alias(mark)

    has_point, has_comma = cells.to_frame().select(
        match_mark(".", ",", _POINT_THOUSANDS_PATTERN), match_mark(",", ".", _COMMA_THOUSANDS_PATTERN)
    )
    return has_point, has_comma


def has_thousands_commas(cell: str) -> bool:
    """Return whether a cell's commas could be thousands separators."""
    return re.match(_COMMA_THOUSANDS_PATTERN, cell) is not None


def parse_amounts(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Split cells such as 12%, -$5 or (1,200 EUR) into number and unit; other cells give null."""
    parts = cells.str.extract_groups(_AMOUNT_PATTERN).struct.unnest()
    prefix = pl.col("before")
    suffix = pl.col("after")
    # Accounting notation puts negative amounts in parentheses.
    sign = pl.concat_str("sign", "bracket").str.replace(r"\(", "-")
    is_id = pl.lit(cells).str.contains(r"^\p{L}+(\d|\s0\d)|\d\p{L}+$")  # CAD001, for example.
    if_amount = pl.when(((prefix == "") != (suffix == "")) & ~is_id)
    number, unit = parts.select(
        number=if_amount.then(sign + pl.col("number")), unit=if_amount.then(prefix + suffix)
    )
    return number, unit


def parse_numbers(cells: pl.Series, mark: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Parse cells with the decimal `mark`; return floats (NaN if missing) and a mask of unparsable cells."""
    # With a decimal comma, a point must fail this first cast.
    text = cells.str.replace(".", "point", literal=True).str.replace(",", ".") if mark == "," else cells
    floats = text.cast(pl.Float64, strict=False)
    failed = (floats.is_null() & cells.is_not_null()).arg_true()
    numbers = floats.to_numpy(writable=True)
    unparsable = np.zeros(len(cells), dtype=bool)
    if len(failed):
        text = clean_text(cells.gather(failed))
        unparsable[failed.to_numpy()] = text.is_not_null().to_numpy()
        # Normalisation is slow, so skip words such as IDs.
        is_candidate = text.str.contains(r"^([^A-Za-z]|(?i:true|false|inf))").fill_null(False)
        normalized = text.filter(is_candidate).to_frame().select(_normalize_number_text(mark))
        floats = normalized.to_series().cast(pl.Float64, strict=False)
        indices = failed.filter(is_candidate).to_numpy()
        numbers[indices] = floats.to_numpy()
        unparsable[indices] = floats.is_null().to_numpy()
    return numbers, unparsable


def _normalize_number_text(mark: str | None) -> pl.Expr:
    cell = pl.first().str.normalize("NFKC").str.replace_all("\u2212", "-")
    cell = cell.str.replace(r"(?i)^true$", "1").str.replace(r"(?i)^false$", "0")
    groupings = {_SPACE_THOUSANDS_PATTERN: r"[\s'\u2019]"}
    if mark is not None:
        groupings |= {_COMMA_THOUSANDS_PATTERN: ","} if mark == "." else {_POINT_THOUSANDS_PATTERN: r"\."}
    for pattern, separator in groupings.items():
        cell = pl.when(cell.str.contains(pattern)).then(cell.str.replace_all(separator, "")).otherwise(cell)
    return cell.str.replace(",", ".") if mark == "," else cell


def is_mostly_numeric(cells: pl.Series, unparsable: np.ndarray) -> bool:
    """Return whether half of the non-missing cells are numbers, possibly with an affix as in 12% or <0.1."""
    cells = clean_text(cells)
    has_affix = cells.str.contains(_AFFIXED_NUMBER_PATTERN) & ~cells.str.contains(_DATETIME_PATTERN)
    is_numeric = cells.is_not_null() & (has_affix.fill_null(False) | pl.Series(~unparsable))
    return 2 * is_numeric.sum() >= cells.count()


def is_mostly_words(cells: pl.Series, mark: str | None) -> bool:
    """Return whether a column is neither mostly numbers nor mostly dates."""
    is_dates = 2 * cells.str.contains(_DATETIME_PATTERN).sum() >= cells.count()
    return not (is_dates or is_mostly_numeric(cells, parse_numbers(cells, mark)[1]))


def is_range_index(column: pl.Series, start: str) -> bool:
    """Return whether a text column counts up from `start`."""
    if not len(column) or column[0] != start:
        return False
    return column.equals((pl.int_range(len(column), eager=True) + int(start)).cast(pl.String))


def escape_formulas(text: pl.Series) -> pl.Series:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula (CSV injection)."""
    formula = text.str.contains(rf"^{_FORMULA_PREFIX_PATTERN}") & ~text.str.contains(r"^-\d+(\.\d+)?$")
    return text.str.replace("^", "'").zip_with(formula.fill_null(False), text)


def unescape_formulas(text: pl.Series) -> pl.Series:
    """Invert `escape_formulas`."""
    return text.str.replace(rf"^'({_FORMULA_PREFIX_PATTERN})", "${1}")
