"""Upgrades model format 1 to format 2. It works on JSON alone, so it is independent of the classes."""

from typing import Any

_RECORD_NAMES = {
    "Fitted": "fitted",
    "ViewModel": "view",
    "Scaler": "scaler",
    "Projection": "projection",
    "KernelFeatures": "kernel",
    "FourierFeatures": "fourier",
    "Network": "network",
    "Explanation": "column_covariances",
    "Moments": "moments",
}


def upgrade_state(summary: dict[str, Any], state: Any) -> Any:
    params = {
        name: {"tuple": value} if isinstance(value, list) else value
        for name, value in summary["params"].items()
    }
    return {"dict": {"params": {"dict": params}, "model": _upgrade_node(state)}}


def _upgrade_node(node: Any) -> Any:
    if isinstance(node, list):
        return [_upgrade_node(item) for item in node]
    if not isinstance(node, dict) or "array" in node:
        return node
    ((tag, content),) = node.items()
    if tag == "tuple":
        return {tag: _upgrade_node(content)}
    fields = {name: _upgrade_node(item) for name, item in content.items()}
    if tag == "ViewModel":
        fields["steps"] = [fields.pop("scaler")]
    if tag == "Fitted":
        fields["covariances"] = fields.pop("explanations")
    return {tag if tag == "dict" else _RECORD_NAMES[tag]: fields}
