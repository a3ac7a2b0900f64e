"""Checks for leakage and data quality, which run before a model is evaluated.

A check may change a conclusion. It changes the data only on declared structure or on conclusive evidence.
"""

from collections.abc import Iterable

#: The values of `allow`.
CHECK_NAMES = ("series", "replicates", "shared-columns", "codes", "wild-rows", "shared-gaps", "scale")


def parse_allowed_checks(allow: Iterable[str] | str) -> list[str]:
    """The names of the checks that `allow` disables; "all" disables every one."""
    names = {allow} if isinstance(allow, str) else set(allow)
    if unknown := names - {*CHECK_NAMES, "all"}:
        raise ValueError(f"allow takes {', '.join(CHECK_NAMES)} or all; got {', '.join(sorted(unknown))}.")
    return [name for name in CHECK_NAMES if names & {name, "all"}]


def append_allow_hint(message: str, check_name: str) -> str:
    return f"{message} To overrule this, allow {check_name}."


def get_check_sample_size(column_counts: list[int]) -> int:
    """The number of rows to sample for a check that need not read all of them."""
    return min(max(4_000_000 // sum(column_counts), 200), 2000)
