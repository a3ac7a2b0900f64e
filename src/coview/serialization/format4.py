"""Model formats 2 to 4 as format 5, whose `fitted` record has named fields in place of `details`."""

from typing import Any

_RENAMED_DETAILS = {
    "spreads": "column_stds",
    "ridges": "ridges",
    "gammas": "gammas",
    "sizes": "nonzero_counts",
    "private": "private_projections",
    "steered": "is_supervised",
}


def upgrade_state(state: Any) -> Any:
    """Rewrite the JSON tree in place, and return it."""
    fields = state["dict"]["model"]["fitted"]
    details = fields.pop("details")["dict"]
    fields |= {new: details[old] for old, new in _RENAMED_DETAILS.items() if old in details}
    if "members" in details:
        summary = {"weights": details["members"], "trials": details["trials"]}
        fields["ensemble"] = {"ensemble_summary": summary | {"information": details["information"]}}
    if "settings" in details:
        fields["training"] = {"training_summary": {name: details[name] for name in ("history", "settings")}}
    return state
