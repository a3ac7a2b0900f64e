"""`coview fit`: pair the files, select a model, fit it and save it."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from coview.cli import options
from coview.cli.console import print_fit_correlations, print_status, print_table
from coview.cli.paths import check_output
from coview.estimators import METHODS
from coview.runtime.limits import TrainingInterrupted


@options.add_input_options("group", "drop", "columns", "outcome", "outcome_column")
def fit(
    input_options: Any,
    files: options.PairedFiles,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file.")] = Path("model.coview"),
    method: Annotated[str, typer.Option(metavar="NAME", help=f"auto, {', '.join(METHODS)}.")] = "auto",
    components: Annotated[
        str, typer.Option("--components", "-k", metavar="N", help="A count; auto keeps the significant ones.")
    ] = "auto",
    preprocess: options.Preprocess = None,
    settings: options.ParameterOverrides = None,
    checkpoint_dir: Annotated[
        Path | None, typer.Option(help="A deep fit's checkpoint directory; rerun the command to resume.")
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """Fit a model on two or more files that describe the same samples."""
    from coview.workflows.provenance import build_model_notes
    from coview.workflows.training_inputs import read_training_pairs

    params = {"random_state": seed, **options.parse_settings(settings, preprocess)}
    n_components = options.parse_count("-k", str(params.pop("n_components", components)), minimum=1)
    method = method.lower()
    if method not in ("auto", *METHODS):
        raise ValueError(f"--method must be auto or one of {', '.join(METHODS)}; got {method!r}.")
    if checkpoint_dir is not None:
        if method == "auto" or not METHODS[method].deep:
            raise ValueError("--checkpoint-dir needs a deep method, such as --method dcca.")
        check_output(checkpoint_dir, is_directory=True)
        params["checkpoint_dir"] = str(checkpoint_dir)
    is_distributed = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if is_distributed and "auto" in (method, n_components):
        raise ValueError("With several processes, give --method and -k.")
    is_rank_zero = not is_distributed or os.environ.get("RANK") == "0"
    if is_rank_zero:
        check_output(output)

    paired = read_training_pairs(files, input_options, params, min_view_count=2)
    if is_rank_zero:
        print_status(*paired.notes)
    dataset = paired.pairs()
    allow = input_options.get_allowed_checks()
    try:
        if is_distributed:
            from coview.workflows.distributed_fit import fit_distributed

            model, summary = fit_distributed(dataset, method, n_components, params, allow, seed, print_status)
        else:
            from coview.evaluation.selection import select_model

            selection = select_model(
                dataset,
                method=method,
                n_components=n_components,
                params=params,
                allow=allow,
                random_state=seed,
                progress=print_status,
            )
            _print_selection(selection, show_trials=method == "auto")
            model, summary = selection.model, selection.to_dict()
    except TrainingInterrupted as interruption:
        if is_rank_zero:
            model = interruption.model
            # A partly trained model must not replace a finished one.
            path = output.with_suffix(f".interrupted{output.suffix}") if output.exists() else output
            model.save(path, notes=build_model_notes(model, paired, input_options, {"interrupted": True}))
            pair_counts = f"{model.n_samples_:,} of {len(paired):,} pairs"
            print_status(f"Stopped. The best model so far, from {pair_counts}, is in {path}")
        raise typer.Exit(130) from None
    if not is_rank_zero:
        return
    notes = build_model_notes(model, paired, input_options, summary)
    model.save(output, notes=notes)
    print_fit_correlations(model.correlations_.tolist() if len(model.encoded_views_) > 1 else None, notes)
    if METHODS[notes["method"]].linear and not is_distributed:
        _print_classical_tests(model, dataset, selection.heldout)
    if input_options.outcome:
        _print_outcome_errors(model, notes["files"])
    print_status(f"Saved {output}")


def _print_selection(selection: Any, show_trials: bool) -> None:
    from coview.io.names import format_count

    for trial in selection.trials if show_trials else ():
        total = "" if trial.score is None else f"held-out total {trial.score:.3f}, "
        print_status(f"Tried {trial.method}: {total}{trial.verdict}")
    print_status(*selection.notes)
    print(f"{selection.method}, {format_count(selection.model.n_components_, 'component')}")


def _print_outcome_errors(model: Any, titles: list[str]) -> None:
    if (errors := getattr(model, "outcome_errors_", None)) is None:
        print_status("Too few pairs have the outcome for it to be predicted.")
        return
    classes = model.outcome_classes_
    print_status(f"The outcome has {len(classes)} classes." if classes else "The outcome is numeric.")
    rows = [
        [
            " and ".join(titles[view] for view in views) or "no view",
            format(error, ".1%" if classes else ".4g"),
        ]
        for views, error in errors.items()
    ]
    print_table(["outcome from", "held-out error" if classes else "held-out root mean squared error"], rows)


def _print_classical_tests(model: Any, dataset: Any, heldout: Any) -> None:
    from coview.evaluation.textbook import run_classical_tests

    result = run_classical_tests(model, dataset, heldout)
    if isinstance(result, str):
        print_status(result)
    elif result is not None:
        columns = {
            "correlation": (result.correlations, ".4f"),
            "Wilks' lambda": (result.wilks_lambda, ".4f"),
            "F": (result.f_values, ".3f"),
            "df1": (result.numerator_df, ".0f"),
            "df2": (result.denominator_df, ".1f"),
            "p": (result.p_values, ".4g"),
            "redundancy 0": (result.redundancy[0], ".4f"),
            "redundancy 1": (result.redundancy[1], ".4f"),
        }
        cells = [[format(value, spec) for value in values] for values, spec in columns.values()]
        print_table(["component", *columns], zip(range(1, len(cells[0]) + 1), *cells, strict=True))
