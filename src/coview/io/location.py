"""The `FILE::PART` syntax, which selects a sheet, array or layer inside a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from coview.data.column_names import format_list, match_names


class SourceLocation(NamedTuple):
    """A file or directory, and the name of a part of it."""

    path: Path
    part: str | None

    @classmethod
    def parse(cls, source: str | Path) -> "SourceLocation":
        """Split `FILE::PART`."""
        file, _, part = str(source).partition("::")
        return cls(Path(file).expanduser(), part or None)

    def __str__(self) -> str:
        return str(self.path) if self.part is None else f"{self.path}::{self.part}"

    def select_part(self, kind: str, parts: Sequence[str], candidates: Sequence[str] | None = None) -> str:
        """Return the named one of `parts`; without a name, the only candidate, or the only part."""
        if self.part is not None:
            if matches := match_names([self.part], parts):
                return matches[self.part]
            raise ValueError(f"{self.path} has no {kind} {self.part!r}; it has {format_list(parts, 12)}.")
        candidates = candidates or parts
        if not candidates:
            raise ValueError(f"{self.path} has no {kind} of numbers.")
        if len(candidates) > 1:
            plural = {"matrix": "matrices", "modality": "modalities"}.get(kind, f"{kind}s")
            # A shell would interpret spaces, braces and parentheses.
            quote = '"' if set(candidates[0]) & set(" {(") else ""
            raise ValueError(
                f"{self.path} holds several {plural} ({format_list(candidates, 12)}); "
                f"name one, as in {quote}{self.path}::{candidates[0]}{quote}."
            )
        return candidates[0]
