"""`coview transform`: the features of one view, or the joint embedding of several."""

from typing import Annotated, Any

import typer

from coview.cli import options
from coview.cli.console import print_status, print_written
from coview.cli.paths import check_table_output


@options.add_input_options()
def transform(
    input_options: Any,
    model_file: options.ModelFile,
    files: options.ViewFiles,
    output: options.AnnotatedOutput = None,
    view: options.View = None,
    clusters: Annotated[
        str | None, typer.Option(metavar="N", help="Add each row's cluster: a cluster count, or auto.")
    ] = None,
) -> None:
    """Write the learned features of one view, or the joint embedding of several."""
    from coview.workflows.inference import write_embeddings
    from coview.workflows.model_inputs import ModelReader, load_model

    n_clusters = None if clusters is None else options.parse_count("--clusters", clusters, minimum=2)
    check_table_output(output, (".h5ad", ".h5mu"), files[0])
    reader = ModelReader(load_model(model_file), input_options, print_status)
    inputs = reader.read_views(files, view)
    row_count = write_embeddings(reader, inputs, output, n_clusters)
    views = " and ".join(str(view_input.view) for view_input in inputs)
    if len(inputs) == 1:
        print_written(f"the features of {row_count:,} rows of view {views}", output)
    else:
        print_written(f"the joint embedding of {row_count:,} rows of views {views}", output)
