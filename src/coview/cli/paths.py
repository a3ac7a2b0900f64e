"""Validation of output paths before any work is done."""

import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from coview.runtime.atomic import register_output


def check_output(output: Path, *, is_directory: bool = False) -> None:
    """Refuse an output that cannot be written or is an input. A missing output directory is created."""
    register_output(output)
    if output.exists() and not (output.is_dir() if is_directory else output.is_file()):
        raise OSError(
            f"Cannot write {output}: it is not a {'directory' if is_directory else 'regular file'}."
        )
    if output.exists() and not os.access(output, os.W_OK):
        raise PermissionError(f"Cannot write {output}: it is read-only.")
    directory = output if is_directory else output.resolve().parent
    try:
        if is_directory:
            directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(f"Cannot write {output} in the directory {directory}: {error.strerror}.") from None


def check_table_output(output: Path | None, anndata_suffixes: Collection[str] = (), source: str = "") -> None:
    """Also refuse a suffix that is neither a table format nor in `anndata_suffixes`. None is stdout."""
    from coview.io.anndata_output import check_anndata_output
    from coview.io.writing import get_output_format

    if output is None:
        return
    check_output(output)
    if output.suffix.lower() in anndata_suffixes:
        check_anndata_output(output, source)
    else:
        get_output_format(output)
