"""The options that control how a command reads and pairs its files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from coview.checks import parse_allowed_checks
from coview.io.location import SourceLocation
from coview.io.pairing.paired_tables import Paired, pair_tables
from coview.io.reading import list_view_sources, read_table
from coview.io.table import Table
from coview.runtime.atomic import register_input

# These formats keep per-row annotations beside the matrix, and read them only on request.
_ANNOTATED_SUFFIXES = (".h5ad", ".h5mu", ".h5", ".hdf5", ".npz", ".mat")
_MAX_SKIPPED_LINES = 10**7


@dataclass(frozen=True)
class InputOptions:
    """One field per command-line option. The four text options take `VALUE` or `FILE=VALUE`."""

    ids: Sequence[str] = ()
    transpose: bool = False
    encoding: Sequence[str] = ()
    header_line: Sequence[str] = ()
    skip_lines: Sequence[str] = ()
    decimal: Sequence[str] = ()
    by_position: bool = False
    group: str | None = None
    drop: Sequence[str] = ()
    labels: str | None = None
    label_column: str | None = None
    sequence: str | None = None
    covariates: str | None = None
    allow: Sequence[str] = ()
    columns: Sequence[str] = ()
    outcome: str | None = None
    outcome_column: str | None = None

    def __post_init__(self) -> None:
        # Metadata files are opened late or, if the model does not need them, never.
        for source in filter(None, map(as_file, (self.covariates, self.outcome, self.labels))):
            register_input(SourceLocation.parse(source).path)

    @property
    def covariate_columns(self) -> list[str]:
        """The column names in `covariates`; empty if it names a file."""
        if not self.covariates or as_file(self.covariates):
            return []
        return [name.strip() for name in self.covariates.split(",")]

    @property
    def outcome_name(self) -> str | None:
        return self.outcome_column if as_file(self.outcome) else self.outcome

    def get_allowed_checks(self, model: Any = None) -> list[str]:
        """The checks that `allow` disables, and those that were disabled when `model` was fitted."""
        stored = () if model is None else model.notes_.get("allow", ())
        return parse_allowed_checks([*stored, *(name for text in self.allow for name in text.split(","))])

    def read_table(
        self, source: str, key_columns: Sequence[str | None], metadata_columns: Sequence[str | None]
    ) -> Table:
        """Read a file with `key_columns` as text, and with the annotations in `metadata_columns`."""
        names = [*self.ids, self.group, self.labels, *key_columns]
        if has_annotations(source):
            names += metadata_columns
        text_columns = list(dict.fromkeys(filter(None, names)))
        return read_table(source, text_columns=text_columns, **self.get_text_options(source))

    def pair_tables(self, tables: Sequence[Table], **options: Any) -> Paired:
        """Call `pair_tables` with these options and further keyword arguments."""
        return pair_tables(
            tables,
            id_columns=self.ids,
            by_position=self.by_position,
            group=self.group,
            drop=self.drop,
            transpose=self.transpose,
            **options,
        )

    def get_text_options(self, source: str) -> dict[str, Any]:
        """The keyword arguments of `read_table` for one file."""
        header_line = _get_single_value(source, "--header-line", self.header_line)
        if header_line is not None and not header_line.isdecimal():
            raise ValueError(f"--header-line takes the number of a line, or 0 for none; got {header_line!r}.")
        default_values, file_values = _split_option_values(source, "--skip-lines", self.skip_lines)
        line_ranges = [part for text in (*default_values, *file_values) for part in text.split(",")]
        return {
            "encoding": _get_single_value(source, "--encoding", self.encoding),
            "header_line": None if header_line is None else int(header_line),
            "skip_lines": {line for text in line_ranges for line in _parse_line_range(text)},
            "decimal": _get_single_value(source, "--decimal", self.decimal),
        }


def as_file(value: str | None) -> str | None:
    """The value of a `FILE|COLUMN` option if it names an existing file, otherwise None."""
    return value if value and SourceLocation.parse(value).path.exists() else None


def has_annotations(source: str) -> bool:
    return SourceLocation.parse(source).path.suffix.lower() in _ANNOTATED_SUFFIXES


def expand_view_sources(sources: Sequence[str]) -> Sequence[str]:
    """Replace a single multimodal file by its modalities."""
    return list_view_sources(sources[0]) if len(sources) == 1 else sources


def _split_option_values(source: str, option: str, values: Sequence[str]) -> tuple[list[str], list[str]]:
    """The values that apply to all files, and those that apply to `source` only."""
    path, part = SourceLocation.parse(source)
    default_values, file_values = [], []
    for file, separator, value in (text.rpartition("=") for text in values):
        location = SourceLocation.parse(file)
        if not separator:
            default_values.append(value)
        elif not location.path.exists():
            raise ValueError(f"{option} names the file {location.path}, which does not exist.")
        elif location.path.resolve() == path.resolve() and location.part in (None, part):
            file_values.append(value)
    return default_values, file_values


def _get_single_value(source: str, option: str, values: Sequence[str]) -> str | None:
    default_values, file_values = _split_option_values(source, option, values)
    candidates = set(file_values or default_values)
    if len(candidates) > 1:
        raise ValueError(f"{option} has several values for {source}. Pass {option} FILE=VALUE per file.")
    return next(iter(candidates), None)


def _parse_line_range(text: str) -> range:
    if match := re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", text):
        lines = range(int(match[1]), int(match[2] or match[1]) + 1)
        if 0 < len(lines) <= _MAX_SKIPPED_LINES:
            return lines
    raise ValueError(f"--skip-lines takes lines and ranges, as in 2,5-7; got {text!r}.")
