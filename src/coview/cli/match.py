"""`coview match`: cross-view retrieval."""

from typing import Annotated, Any

import typer

from coview.cli import options
from coview.cli.console import print_status
from coview.cli.paths import check_table_output


@options.add_input_options()
def match(
    input_options: Any,
    model_file: options.ModelFile,
    queries: Annotated[str, typer.Argument(metavar="QUERIES", help="The rows to find matches for.")],
    candidates: Annotated[str, typer.Argument(metavar="CANDIDATES", help="The rows of another view.")],
    output: options.TableOutput = None,
    top: Annotated[int, typer.Option("--top", "-k", min=1, metavar="N", help="Matches per row.")] = 1,
    view: Annotated[int | None, typer.Option(help="The view of QUERIES. Default: inferred.")] = None,
    target: Annotated[int | None, typer.Option(help="The view of CANDIDATES. Default: inferred.")] = None,
    one_to_one: Annotated[bool, typer.Option("--one-to-one", help="Use no candidate twice.")] = False,
) -> None:
    """Find each row's most probable matches in another view, and print recall@k if the IDs allow it."""
    from coview.io.writing import write_frames
    from coview.workflows.matching import match_files
    from coview.workflows.model_inputs import ModelReader, load_model

    if one_to_one and top > 1:
        raise ValueError("--one-to-one gives each row one match; leave out --top.")
    check_table_output(output)
    reader = ModelReader(load_model(model_file), input_options, print_status)
    query_input = reader.read_view(queries, view, default_view=0)
    candidate_input = reader.read_view(candidates, target, default_view=1 if query_input.view == 0 else 0)
    by_position = input_options.by_position
    result = match_files(
        reader.model, query_input, candidate_input, top, one_to_one=one_to_one, by_position=by_position
    )
    write_frames(output, [result.frame])
    # Without an output file, standard output carries the matches.
    print_line = print if output else print_status
    candidate_count = len(candidate_input.table)
    if result.labeled_count:
        print_line(f"{result.labeled_count:,} rows have a known match among {candidate_count:,} candidates.")
    for k, recall in result.recall_at_k.items():
        print_line(f"recall at {k}: {recall:.1%} (chance {k / candidate_count:.1%})")
    if result.has_train_overlap:
        print_status("The model was fitted on some or all of these pairs; coview compare holds pairs out.")
