"""The notes that are stored with a model that was fitted on files."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from coview.checks.train_overlap import MAX_FINGERPRINT_ROWS, compute_fingerprint
from coview.data.dataset import MultiViewDataset
from coview.io.names import is_unnamed
from coview.io.pairing.paired_tables import Paired, view_of
from coview.workflows.input_options import InputOptions
from coview.workflows.scoring import get_subject_names

# The text fields of a fit's summary whose values come from a fixed set.
_ENUM_FIELDS = ("method", "conclusion", "status", "allow")


def build_model_notes(
    model: Any, paired: Paired, options: InputOptions, summary: Mapping[str, Any]
) -> dict[str, Any]:
    """The metrics in `summary`, the input options that later commands reuse, and the training fingerprint."""
    paired = paired.select_complete_rows()
    id_columns = [name for table in paired.tables if table.ids is not None for name in table.ids.columns]
    views = [view_of(t).select_rows(rows) for t, rows in zip(paired.tables, paired.row_indices, strict=True)]
    subject_names = get_subject_names(paired.subsample_rows(10 * MAX_FINGERPRINT_ROWS, 0))
    return {
        **_remove_free_text(summary),
        "files": [Path(table.name).name for table in paired.tables],
        "id_columns": [name for name in dict.fromkeys(id_columns) if not is_unnamed(name)],
        "group": options.group,
        "sequence": options.sequence,
        "outcome": options.outcome_name,
        "allow": options.get_allowed_checks(),
        **compute_fingerprint(model, MultiViewDataset(views), chain(*subject_names)),
    }


def _remove_free_text(value: Any) -> Any:
    """Remove every message from a JSON value, because any of them may quote an ID or a cell."""
    if isinstance(value, Mapping):
        return {
            key: _remove_free_text(item)
            for key, item in value.items()
            if key in _ENUM_FIELDS or not isinstance(item, str)
        }
    if isinstance(value, list | tuple):
        return [_remove_free_text(item) for item in value if not isinstance(item, str)]
    return value
