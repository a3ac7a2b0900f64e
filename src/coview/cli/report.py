"""`coview report`: a self-contained HTML page about a model and its data."""

from pathlib import Path
from typing import Annotated, Any

import typer

from coview.cli import options
from coview.cli.console import print_status, print_table
from coview.cli.paths import check_output


@options.add_input_options("group", "labels", "label_column", "outcome", "outcome_column")
def report(
    input_options: Any,
    model_file: options.ModelFile,
    files: options.PairedFiles,
    output: Annotated[Path, typer.Option("--output", "-o", help="The page.")] = Path("report.html"),
    figures: Annotated[Path | None, typer.Option(metavar="DIR", help="Also save each figure here.")] = None,
    figure_format: Annotated[
        str, typer.Option("--format", help="The figures' format: svg, pdf or png.")
    ] = "svg",
    new_pairs: options.NewPairs = False,
    seed: options.Seed = 0,
) -> None:
    """Write an HTML page of held-out correlations and plots."""
    from coview.report.page import write_report
    from coview.workflows.metadata import split_labels
    from coview.workflows.model_inputs import ModelReader, load_model
    from coview.workflows.scoring import find_train_overlap

    check_output(output)
    if figures is not None:
        check_output(figures, is_directory=True)
    model = load_model(model_file, as_estimator=True)
    paired = ModelReader(model, input_options, print_status).read_pairs(files)
    dataset = paired.pairs()
    labeled, labels = split_labels(paired, input_options)
    print_status(*labeled.notes[len(paired.notes) :])
    new_pairs = find_train_overlap(model, paired, dataset, new_pairs).has_overlap is False
    if not new_pairs:
        print_status("Cross-validating the model for held-out metrics")
    result = write_report(
        model,
        dataset,
        None,
        output,
        new_pairs=new_pairs,
        labels=labels,
        allow=input_options.get_allowed_checks(model),
        view_titles=dataset.view_names,
        title=model_file.name,
        notes=paired.notes,
        figures=figures,
        figure_format=figure_format.lower(),
        random_state=seed,
    )
    print_status(*result.heldout.notes)
    columns = zip(result.heldout.correlations, result.heldout.chance, result.p_values, strict=True)
    print_table(
        ["component", "held out", "chance", "p"],
        ([number, *(f"{value:.3f}" for value in row)] for number, row in enumerate(columns, 1)),
    )
    print_status(f"Wrote {output}")
