"""The list of commands."""

from typing import Annotated

import typer

from coview import __version__
from coview.cli import compare, demo, export, fit, info, match, predict, report, score, transform, weights
from coview.cli.reproduce import app as reproduce

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"coview {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Learn features from paired views of the same samples, for use when only one view is available."""


for command in (
    demo.demo,
    fit.fit,
    transform.transform,
    score.score,
    predict.predict,
    match.match,
    weights.weights,
    compare.compare,
    report.report,
    export.export,
    info.info,
):
    app.command()(command)
app.add_typer(reproduce, name="reproduce")
