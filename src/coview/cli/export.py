"""`coview export`: one view's features as an ONNX graph."""

from pathlib import Path
from typing import Annotated

import typer

from coview.cli import options
from coview.cli.console import print_status
from coview.cli.paths import check_output


def export(
    model_file: options.ModelFile,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: MODEL.onnx.")] = None,
    view: Annotated[int, typer.Option(help="The view to export, counted from 0.")] = 0,
) -> None:
    """Write one view's scaler, encoder and projection as ONNX."""
    from coview.io.onnx import export_onnx
    from coview.workflows.model_inputs import load_model

    output = output or model_file.with_suffix(".onnx")
    check_output(output)
    dtype = export_onnx(load_model(model_file, as_estimator=True), output, view=view)
    print_status(f"Wrote view {view} to {output}. Its input 'rows' and output 'features' are {dtype}.")
