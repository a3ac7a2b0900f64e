"""Heuristics on column names: which denote IDs, dates, features or samples."""

import re

_ID_WORDS_PATTERN = "sample|subject|patient|participant|specimen|record|case|row"
_ID_NAME_PATTERN = re.compile(
    rf"(?i:(.*[\W_])?(ids?|uid|uuid|identifier|barcode)|id[\s_].*|index|idx|key|name|__index_level_\d+__"
    rf"|({_ID_WORDS_PATTERN})[\W_]*(s|id|no|nr|number|name|code)?\.?)|.*[a-z0-9]I[Dd]"
)
_DATE_NAME_PATTERN = re.compile(r"(?i:(?<![a-z])(date|timestamp|dob)(?![a-z]))|[a-z]Date$")
_FEATURE_HEADER_PATTERN = re.compile(
    r"(?i)((ensembl|entrez|hgnc)[\W_]*)?(gene|probe(set)?|transcript|protein|peptide|metabolite|mirna|otu|asv"
    r"|taxon|feature|variable)s?[\W_]*(id|name|symbol)?s?|(hugo_|hgnc_)?symbol|id_ref"
)
_SAMPLE_HEADER_PATTERN = re.compile(
    rf"(?i)({_ID_WORDS_PATTERN}|barcode|donor)s?[\W_]*(id|no|nr|number|name|code|barcode)?\.?"
)
#: The name under which pandas saves an unnamed index.
PANDAS_INDEX_NAME = "__index_level_0__"
_UNNAMED_PATTERN = re.compile(r"Unnamed: \d+|\.\.\.\d+|__index_level_\d+__")


def is_unnamed(name: str) -> bool:
    """Return whether the name is a placeholder for an empty header cell."""
    return _UNNAMED_PATTERN.fullmatch(name) is not None


def is_id_name(name: str) -> bool:
    """Return whether the name denotes an ID column. Row labels are often saved without a name."""
    return name in ("Unnamed: 0", "...1") or _ID_NAME_PATTERN.fullmatch(name) is not None


def is_feature_header(name: str) -> bool:
    """Return whether the name denotes a column of feature names, in a file with one sample per column."""
    return _FEATURE_HEADER_PATTERN.fullmatch(name) is not None


def is_sample_header(name: str) -> bool:
    """Return whether the name implies that rows are samples, which `ID` or `name` does not."""
    return _SAMPLE_HEADER_PATTERN.fullmatch(name) is not None and not name.lower().startswith("row")


def is_date_name(name: str) -> bool:
    """Return whether the name denotes a date column."""
    return _DATE_NAME_PATTERN.search(name) is not None


def format_count(number: int, noun: str) -> str:
    """Return `1 row` or `1,200 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
