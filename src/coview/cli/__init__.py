"""The `coview` command. A command imports what it needs when it runs, so that `--help` is instant."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence

# Imports create about 100,000 long-lived objects, which the garbage collector would scan repeatedly.
_GC_THRESHOLD = 100_000


def program() -> int:
    """The console entry point: `main` with garbage collection tuned for a short process."""
    gc.set_threshold(_GC_THRESHOLD)
    try:
        return main()
    finally:
        # The process ends here, so a final collection would only delay the exit.
        gc.freeze()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. A user error is one line on standard error."""
    import typer

    from coview.cli.app import app
    from coview.cli.console import print_status
    from coview.runtime.atomic import protect_inputs

    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows would write a pipe or a file in the ANSI code page, which cannot encode all of Unicode.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        with protect_inputs(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_status(str(message))
            return app(args=arguments, prog_name="coview", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        return 141
    except MemoryError:
        return _report_error("Not enough memory. Large views are streamed from .npy, HDF5 or Parquet files.")
    except (ValueError, OSError, ImportError) as error:
        return _report_error(str(error))
    except Exception as error:
        # Typer's usage errors have no public base class in all of its versions.
        if not hasattr(error, "format_message"):
            raise
        if "\n\n" in (message := error.format_message()):
            print(message, file=sys.stderr)
            return 2
        _report_error(f"{message} See --help.")
        return 2


def _report_error(message: str) -> int:
    rank = f" (rank {os.environ.get('RANK')})" if int(os.environ.get("WORLD_SIZE", "1")) > 1 else ""
    print(f"coview{rank}: {' '.join(message.split())}", file=sys.stderr)
    return 1
