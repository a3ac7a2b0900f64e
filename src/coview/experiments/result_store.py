"""An experiment's results, saved after each row so that an interrupted run can be resumed."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import coview
from coview.estimators import METHODS, make_model
from coview.runtime.atomic import write_atomically

#: The methods in the order of the paper's tables, followed by AutoCCA.
METHOD_NAMES = ("splitae", "corrae", "distae", "cca", "kcca", "dcca", "dccae", "autocca")
METHOD_TITLES = {method: METHODS[method].title for method in METHOD_NAMES}


class ResultStore:
    """A JSON file of `{"run": settings, "rows": {name: row}}`."""

    def __init__(self, path: str | Path, settings: dict[str, Any]) -> None:
        """Open or create the file. Raise ValueError if it holds a run with other settings."""
        self.path = Path(path)
        self.settings = json.loads(json.dumps({"coview_version": coview.__version__, **settings}))
        self.rows: dict[str, Any] = {}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.path.exists():
            try:
                saved = json.loads(self.path.read_bytes())
                self.rows = saved["rows"]
                is_same_run = saved["run"] == self.settings
            except (ValueError, KeyError, TypeError):
                is_same_run = False
            if not is_same_run:
                raise ValueError(
                    f"{self.path} is from a run with other settings; move it or pass another -o."
                )
        self._write_json()

    def get_or_compute_row(self, name: str, compute_row: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        """Return the stored row, or call `compute_row(name)` and store its result."""
        if name not in self.rows:
            self.rows[name] = compute_row(name)
            self._write_json()
        return self.rows[name]

    def _write_json(self) -> None:
        with write_atomically(self.path) as path:
            path.write_text(json.dumps({"run": self.settings, "rows": self.rows}, indent=1) + "\n", "utf-8")


def select_row_names(requested: Sequence[str] | None, available: Collection[str]) -> list[str]:
    """Return the requested row names, by default all, in the table's order."""
    for name in requested or ():
        if name not in available:
            raise ValueError(f"Unknown row {name!r}. Choose from {', '.join(available)}.")
    return [name for name in available if not requested or name in requested]


def make_variant_suffix(params: Mapping[str, Any], row_names: Sequence[str]) -> str:
    """Return the file name suffix of a run with extra `params`, which every row's method must accept."""
    if not params:
        return ""
    for method in METHODS.keys() & set(row_names):
        make_model(method, **params)
    return "-" + hash_settings(sorted(params.items()))


def hash_settings(settings: object) -> str:
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:8]
