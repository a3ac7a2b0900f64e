"""`coview demo`: feature learning on bundled digits, and example files for the other commands."""

from pathlib import Path
from typing import Annotated

import typer

from coview.cli.console import print_status, print_table
from coview.cli.paths import check_output


def demo(
    output: Annotated[Path, typer.Option("--output", "-o", help="The directory.")] = Path("coview-demo"),
    epochs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Default: automatic.")] = None,
) -> None:
    """Learn digit features without labels, and write example files. Needs no download."""
    from coview.workflows.demo import run_digits_demo, write_example_tables

    check_output(output, is_directory=True)
    write_example_tables(output)
    rows = [
        [name, width, f"{error:.1%}", f"{accuracy:.1%}"]
        for name, (width, error, accuracy) in run_digits_demo(output, epochs, print_status).items()
    ]
    print_table(["input", "columns", "SVM error", "clustering accuracy"], rows)
    print_status(
        f"Wrote digits.coview, digits.png and three simulated tables to {output}. Next, try:",
        f"  coview fit {output / 'blood.csv'} {output / 'exam.csv'}",
    )
