"""Arguments and options that several commands share."""

import ast
from collections.abc import Callable, Sequence
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from coview.checks import CHECK_NAMES

_FILE_PART_HELP = "FILE::NAME names a sheet, array or layer."

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A model file.")]
PairedFiles = Annotated[
    list[str],
    Argument(metavar="FILES", help=f"One file per view, or one 10x or .h5mu file. {_FILE_PART_HELP}"),
]
TableOutput = Annotated[
    Path | None,
    Option("--output", "-o", help="A .csv, .tsv, .parquet, .xlsx or .npy file. Default: stdout."),
]
AnnotatedOutput = Annotated[
    Path | None,
    Option("--output", "-o", help="A .csv, .tsv, .parquet, .xlsx, .npy or .h5ad file. Default: stdout."),
]
View = Annotated[int | None, Option(help="The file's view, counted from 0. Default: inferred.")]
ParameterOverrides = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="An estimator parameter; repeatable.")
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="Seeds splits and models.")]
NewPairs = Annotated[bool, Option("--new-pairs", help="Assert that none of these rows was used in training.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]
Preprocess = Annotated[
    str | None,
    Option(metavar="STEPS", help='auto (the default), none, or as in "[[Counts(), Reduce(100)], CLR()]".'),
]
ViewFiles = Annotated[
    list[str], Argument(metavar="FILES", help=f"The rows of one view, or of several. {_FILE_PART_HELP}")
]

# By field of `InputOptions`: the type, the metavar and the help text.
_COMMON_INPUT_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "ids": (list[str], "COLUMN", "The ID column; repeat for several names. Default: detected."),
    "transpose": (bool, None, "The files have one sample per column."),
    "by_position": (bool, None, "Pair rows by position, ignoring the IDs."),
    "encoding": (list[str], "[FILE=]NAME", "For text that is not UTF-8, such as cp1252."),
    "header_line": (list[str], "[FILE=]N", "The line that names the columns; 0 if none does."),
    "skip_lines": (list[str], "[FILE=]LINES", "Lines to skip, as in 2,5-7."),
    "decimal": (list[str], "[FILE=]MARK", "The decimal mark: . or ,"),
    "sequence": (str, "COLUMN", "Consecutive rows with equal values form a time series."),
    "covariates": (str, "FILE|COLUMNS", "Covariates: a file with IDs, or columns as in age,site."),
    "allow": (list[str], "CHECK", f"Disable a check: {', '.join(CHECK_NAMES)}, or all."),
}
_EXTRA_INPUT_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "group": (str, "COLUMN", "Group labels; no split divides a group."),
    "drop": (list[str], "COLUMN", "A column to ignore; repeatable."),
    "columns": (list[str], "NAMES", "A view's columns in one table, as in a0:a5,age; once per view."),
    "outcome": (str, "COLUMN|FILE", "A supervision target: a column, or a file with IDs."),
    "outcome_column": (str, "COLUMN", "The column to use in the outcome's file."),
    "labels": (str, "FILE|COLUMN", "A file of IDs and labels, or a column of the data files."),
    "label_column": (str, "COLUMN", "The column to use in a file of labels."),
}
_KEYWORD_VALUES = {"true": True, "false": False, "none": None, "null": None}


def add_input_options(*extra_names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the options for reading files to a command, which gets them as one `InputOptions` argument."""
    specs = _COMMON_INPUT_OPTIONS | {name: _EXTRA_INPUT_OPTIONS[name] for name in extra_names}

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            from coview.workflows.input_options import InputOptions

            values = {name: arguments.pop(name) for name in specs}
            command(InputOptions(**{name: value for name, value in values.items() if value}), **arguments)

        _, *parameters = signature(command).parameters.values()
        for name, (value_type, metavar, help_text) in specs.items():
            flag = "--id" if name == "ids" else f"--{name.replace('_', '-')}"
            option = Option(flag, metavar=metavar, help=help_text)
            annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
        run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate_command


def parse_count(option: str, text: str, minimum: int) -> Any:
    """Parse "auto" or an integer."""
    if text != "auto" and not (text.isdecimal() and int(text) >= minimum):
        raise ValueError(f"{option} must be auto or an integer of at least {minimum}; got {text!r}.")
    return text if text == "auto" else int(text)


def parse_settings(settings: Sequence[str] | None, preprocess: str | None = None) -> dict[str, Any]:
    """Estimator parameters from `NAME=VALUE`; a value is a Python literal, text, or a list of those."""
    params: dict[str, Any] = {}
    for setting in settings or ():
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not (name and equals and text):
            raise ValueError(f"--set takes NAME=VALUE, as in --set reg=0.1; got {setting!r}.")
        if (name := name.replace("-", "_")) in params:
            raise ValueError(f"--set {name} is given twice. Give several values as --set {name}=A,B.")
        params[name] = _parse_value(text)
    if preprocess is not None:
        from coview.cli.steps import parse_steps

        params["preprocess"] = parse_steps(preprocess)
    return params


def _parse_value(text: str) -> Any:
    try:
        return _KEYWORD_VALUES[text.lower()] if text.lower() in _KEYWORD_VALUES else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        if "," not in text:
            return text
        return tuple(_parse_value(part.strip()) for part in text.split(",") if part.strip())
