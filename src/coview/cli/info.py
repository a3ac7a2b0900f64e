"""`coview info`: the header of a model file."""

from coview.cli import options
from coview.cli.console import print_fit_correlations, print_json


def info(model_file: options.ModelFile, as_json: options.JsonFlag = False) -> None:
    """Describe a model file."""
    from coview.data.column_names import format_list
    from coview.io.names import format_count
    from coview.serialization.container import describe

    header = describe(model_file)
    notes = header["notes"] or {}
    for name in ("fingerprint", "subjects", "outline"):
        notes.pop(name, None)
    if as_json:
        print_json(header)
        return
    print(
        f"{header['method']} with {format_count(header['n_components'], 'component')}, "
        f"fitted on {format_count(header['n_samples'], 'pair')} by coview {header['coview_version']}"
    )
    if notes.get("interrupted"):
        print("Its training was interrupted.")
    files = dict(enumerate(notes.get("files", ())))
    for index, view in enumerate(header["views"]):
        origin = f" ({files[index]})" if index in files else ""
        names = f": {format_list(view['columns'])}" if view["columns"] else ""
        print(f"view {index}{origin}: {' x '.join(map(str, view['shape']))} values{names}")
    print("parameters:", ", ".join(f"{name}={value}" for name, value in header["params"].items()))
    print_fit_correlations(header["correlations"] or None, notes)
