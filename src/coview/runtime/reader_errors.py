"""Conversion of third-party readers' exceptions and crashes on corrupt files into `ValueError`."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_SUBPROCESS_SCRIPT = """
import pickle, sys
read, arguments, options = pickle.load(sys.stdin.buffer)
pickle.dump(read(*arguments, **options), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
"""


@contextmanager
def wrap_reader_errors(path: Path, kind: str) -> Iterator[None]:
    """If the block fails, raise an error that `path` is not `kind`, unless the exception names `path`."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        if isinstance(error, ValueError | OSError) and str(path) in str(error):
            raise
        raise ValueError(
            f"{path} is not {kind}, or is damaged ({str(error) or type(error).__name__})."
        ) from error


def run_in_subprocess(read: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call a reader in a subprocess, so that a segmentation fault on a corrupt file becomes an error."""
    # multiprocessing would run the user's script again, unless that guards its main block.
    result = subprocess.run(
        [sys.executable, "-P", "-c", _SUBPROCESS_SCRIPT],
        input=pickle.dumps((read, arguments, options)),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        check=False,
    )
    if result.returncode:
        error_lines = result.stderr.decode(errors="replace").strip().splitlines()
        raise ValueError(error_lines[-1] if result.returncode == 1 and error_lines else "its reader crashed")
    return pickle.loads(result.stdout)
