"""`coview score`: a model's correlations on paired files."""

from pathlib import Path
from typing import Any

from coview.cli import options
from coview.cli.console import print_correlations, print_json, print_pairwise_correlations, print_status


@options.add_input_options("group", "outcome", "outcome_column")
def score(
    input_options: Any,
    model_file: options.ModelFile,
    files: options.PairedFiles,
    as_json: options.JsonFlag = False,
    new_pairs: options.NewPairs = False,
) -> None:
    """Print a model's correlations on paired files, and their chance levels."""
    from coview.workflows.model_inputs import ModelReader, load_model
    from coview.workflows.scoring import score_pairs

    reader = ModelReader(load_model(model_file), input_options, print_status)
    paired = reader.read_pairs(files)
    record = score_pairs(reader, paired, new_pairs)
    if as_json:
        print_json(record)
        return
    is_held_out = record["seen_in_training"] is False and record["correlations"] == record["held_out"]
    columns = {"these pairs": None if is_held_out else record["correlations"], "held out": record["held_out"]}
    print_correlations(columns | {"chance": record["chance"]})
    print_pairwise_correlations(record, [Path(table.name).name for table in paired.tables])
