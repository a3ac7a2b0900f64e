"""`coview predict`: a missing view in its original units, or the outcome."""

from typing import Annotated, Any

import typer

from coview.cli import options
from coview.cli.console import print_status, print_written
from coview.cli.paths import check_table_output


@options.add_input_options()
def predict(
    input_options: Any,
    model_file: options.ModelFile,
    files: options.ViewFiles,
    output: options.AnnotatedOutput = None,
    view: options.View = None,
    target: Annotated[int | None, typer.Option(help="The view to predict, if there are over two.")] = None,
    interval: Annotated[
        float | None, typer.Option(metavar="COVERAGE", help="Add prediction intervals, such as 0.9.")
    ] = None,
    outcome: Annotated[bool, typer.Option("--outcome", help="Predict the outcome, from any views.")] = False,
) -> None:
    """Predict the missing view in its original units, or the outcome."""
    from coview.workflows.inference import write_outcome_predictions, write_view_predictions
    from coview.workflows.model_inputs import ModelReader, load_model

    if outcome and (target is not None or interval is not None):
        raise ValueError("--target and --interval apply to a view; leave them out with --outcome.")
    if not outcome and len(files) > 1:
        raise ValueError("A view is predicted from one file. To predict the outcome, add --outcome.")
    if interval is not None and not 0 < interval < 1:
        raise ValueError(f"--interval must lie between 0 and 1, such as 0.9; got {interval:g}.")
    check_table_output(output, () if outcome else (".h5ad",), files[0])
    reader = ModelReader(load_model(model_file), input_options, print_status)
    if outcome:
        row_count = write_outcome_predictions(reader, reader.read_views(files, view), output)
        print_written(f"the predicted outcome of {row_count:,} rows", output)
        return
    view_input = reader.read_view(files[0], view)
    targets = [index for index in range(reader.model.n_views_) if index != view_input.view]
    if target is None and len(targets) == 1:
        target = targets[0]
    if target is None or target not in targets:
        choices = " or ".join(map(str, targets))
        raise ValueError(f"{files[0]} is view {view_input.view}; set --target to {choices}.")
    write_view_predictions(reader.model, view_input, target, output, interval)
    print_written(f"the predicted view {target} of {len(view_input.table):,} rows", output)
