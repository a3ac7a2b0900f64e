"""Results go to standard output; progress and notes go to standard error."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any


def print_status(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr, flush=True)


def print_written(description: str, output: Path | None) -> None:
    print_status(f"Wrote {description} to {output}" if output else f"Wrote {description}")


def print_json(record: Any) -> None:
    print(json.dumps(record, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print columns, the first left-aligned and the others right-aligned."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *rest in lines:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip())


def print_correlations(columns: Mapping[str, Sequence[float] | None]) -> None:
    """Print one row per component and the totals. Columns that are None are omitted."""
    present = {name: values for name, values in columns.items() if values is not None}
    if not present:
        return
    components = enumerate(zip(*present.values(), strict=True), 1)
    rows = [[number, *(f"{value:.3f}" for value in values)] for number, values in components]
    totals = ["" if name == "chance" else f"{sum(values):.3f}" for name, values in present.items()]
    print_table(["component", *present], [*rows, ["total", *totals]])


def print_pairwise_correlations(metrics: Mapping[str, Any], titles: Sequence[str] | None) -> None:
    """With three or more views, print each pair's held-out correlations and its highest chance level."""
    rows = []
    for pair in metrics.get("by_pair", ()):
        title = " and ".join(titles[view] if titles else f"view {view}" for view in pair["views"])
        rows.append([title, *(f"{value:.3f}" for value in (*pair["correlations"], max(pair["chance"])))])
    if rows:
        print_table(["held out, by pair of views", *map(str, range(1, len(rows[0]) - 1)), "chance"], rows)


def print_fit_correlations(training: Sequence[float] | None, notes: Mapping[str, Any]) -> None:
    """Print training and held-out correlations, or a warning if there are no held-out ones."""
    metrics = notes.get("heldout") or {}
    print_correlations(
        {"training": training, "held out": metrics.get("correlations"), "chance": metrics.get("chance")}
    )
    print_pairwise_correlations(metrics, notes.get("files"))
    if not metrics:
        print_status("No held-out metrics; training ones are biased upward. Run coview score on new pairs.")
