"""`coview weights`: each column's weights and loadings."""

from typing import Annotated, Any

import typer

from coview.cli import options
from coview.cli.console import print_status
from coview.cli.paths import check_table_output


@options.add_input_options("group", "outcome", "outcome_column")
def weights(
    input_options: Any,
    model_file: options.ModelFile,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILES]", help="The training files, to add each column's stability."),
    ] = None,
    output: options.TableOutput = None,
    seed: options.Seed = 0,
) -> None:
    """Write each column's weight and loading in each component."""
    from coview.evaluation.stability import stability
    from coview.io.writing import write_frames
    from coview.workflows.model_inputs import ModelReader, load_model

    check_table_output(output)
    model = load_model(model_file, as_estimator=True)
    result = None
    if files:
        dataset = ModelReader(model, input_options, print_status).read_pairs(files).pairs()
        result = stability(model, dataset, allow=input_options.get_allowed_checks(model), random_state=seed)
    table = model.weights_table(result)
    titles = model.notes_.get("files") or [f"view {view}" for view in range(model.n_views_)]
    file_column = table["view"].replace_strict(dict(enumerate(titles))).alias("file")
    write_frames(output, [table.insert_column(1, file_column)])
    for title, fractions in zip(titles, model.variance_explained_, strict=True):
        listed = ", ".join(f"{fraction:.1%}" for fraction in fractions[:8])
        ellipsis = ", ..." if len(fractions) > 8 else ""
        print_status(f"Variance of {title} explained by each component: {listed}{ellipsis}")
