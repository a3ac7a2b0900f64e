"""Progress bars with an estimate of the remaining time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock
from typing import Any

_DISPLAY_DELAY_SECONDS = 2.0
_verbose: ContextVar[bool | str] = ContextVar("verbose", default=False)


@contextmanager
def set_progress_verbosity(verbose: bool | str) -> Iterator[None]:
    """Set whether the block shows bars. "auto" shows them after a delay, on terminals and in notebooks."""
    token = _verbose.set(verbose)
    try:
        yield
    finally:
        _verbose.reset(token)


@contextmanager
def track_progress(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Yield a thread-safe function that takes the amount just completed, and optionally a status."""
    verbose = _verbose.get()
    display_time = time.monotonic() + (_DISPLAY_DELAY_SECONDS if verbose == "auto" else 0)
    lock = Lock()
    is_pending = bool(verbose)
    completed = 0
    bar = None

    def advance(amount: int, status: str = "") -> None:
        nonlocal is_pending, completed, bar
        with lock:
            completed += amount
            if is_pending and time.monotonic() >= display_time:
                is_pending = False
                bar = _start_progress_bar(title, total, verbose == "auto")
            if bar is not None:
                bar.update(bar.task_ids[0], completed=completed, description=status)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()


def _start_progress_bar(title: str, total: int, automatic: bool) -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    if automatic and not (console.is_terminal or console.is_jupyter):
        return None
    columns = (TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    options: dict[str, Any] = {"refresh_per_second": 2, "redirect_stdout": False, "redirect_stderr": False}
    bar = Progress(*columns, "{task.description}", console=console, transient=automatic, **options)
    bar.add_task("", total=total)
    bar.start()
    return bar
