"""File input and output: reading tables, joining their rows by ID, and writing results."""

from coview.runtime.lazy_imports import make_lazy_getattr

# Imported on first use, so that reading a model's header does not import Polars.
_LAZY_IMPORTS = {
    "read_table": ".reading",
    "Table": ".table",
    "find_ids": ".pairing.identifiers",
    **dict.fromkeys(["Paired", "pair_tables", "read_pairs", "view_of"], ".pairing.paired_tables"),
    "align": ".pairing.paired_tables",
    "read_labels": ".pairing.labels",
    "recognise_view": ".pairing.view_matching",
    **dict.fromkeys(["write_table", "write_blocks"], ".writing"),
    "describe": "..serialization.container",
    "export_onnx": ".onnx",
}
__all__ = list(_LAZY_IMPORTS)
__getattr__ = make_lazy_getattr(__name__, _LAZY_IMPORTS)
