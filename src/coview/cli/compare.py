"""`coview compare`: every method and two baselines on the same splits of the user's data."""

from typing import Annotated, Any

import typer

from coview.cli import options
from coview.cli.console import print_json, print_status, print_table

_METRIC_COLUMNS = {
    "correlation": ("held-out total", ".3f"),
    "chance": ("chance", ".3f"),
    "matching": ("matching", ".1%"),
    "svm_error": ("SVM error", ".1%"),
    "clustering_accuracy": ("clustering", ".1%"),
    "nmi": ("NMI", ".3f"),
    "seconds": ("seconds", ".1f"),
}


@options.add_input_options("group", "drop", "columns", "labels", "label_column")
def compare(
    input_options: Any,
    files: options.PairedFiles,
    components: Annotated[
        int | None, typer.Option("--components", "-k", min=1, metavar="N", help="Default: up to 10.")
    ] = None,
    methods: Annotated[
        str | None, typer.Option(metavar="A,B", help="A subset of raw, pca and the methods. Default: all.")
    ] = None,
    as_json: options.JsonFlag = False,
    preprocess: options.Preprocess = None,
    settings: options.ParameterOverrides = None,
    seed: options.Seed = 0,
) -> None:
    """Compare all methods, the raw input and PCA on the same splits."""
    from coview.evaluation import comparison
    from coview.evaluation.selection import with_default_preprocessing
    from coview.workflows.metadata import split_labels
    from coview.workflows.training_inputs import read_training_pairs

    params = with_default_preprocessing(options.parse_settings(settings, preprocess))
    paired, labels = split_labels(read_training_pairs(files, input_options, params), input_options)
    print_status(*paired.notes)
    result = comparison.compare(
        paired.pairs(),
        n_components=components,
        methods=None if methods is None else [method.strip().lower() for method in methods.split(",")],
        labels=labels,
        allow=input_options.get_allowed_checks(),
        params=params,
        random_state=seed,
        progress=print_status,
    )
    print_status(*result.notes)
    if as_json:
        print_json(result.to_dict())
        return
    rows = result.to_dict()["rows"]
    columns = {"method": [row["method"] for row in rows]}
    for field, (title, spec) in _METRIC_COLUMNS.items():
        if any(row[field] is not None for row in rows):
            columns[title] = ["-" if row[field] is None else format(row[field], spec) for row in rows]
    print_table(list(columns), zip(*columns.values(), strict=True))
    print(
        f"\n{result.n_components} components, fitted on {result.n_train:,} pairs and tested on "
        f"{result.n_test:,}. The chance level of matching is {result.chance_matching:.1%}."
    )
    for row in rows:
        if row["note"]:
            print(f"{row['method']}: {row['note']}")
