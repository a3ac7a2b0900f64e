"""Atomic file writes, and the guard that keeps a command from overwriting its inputs."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

_TEMP_PREFIX = ".coview-"


@dataclass
class _PathRegistry:
    inputs: set[Path] = field(default_factory=set)
    outputs: set[Path] = field(default_factory=set)


# Not a context variable, because worker threads open files too.
_active_registries: list[_PathRegistry] = []


@contextmanager
def protect_inputs() -> Iterator[None]:
    """Within the block, refuse to write any path that is passed to `register_input`."""
    _active_registries.append(_PathRegistry())
    try:
        yield
    finally:
        _active_registries.pop()


def register_input(path: str | Path) -> None:
    """Record a file or directory that is being read. Does nothing outside `protect_inputs`."""
    for registry in _active_registries:
        registry.inputs.add(Path(path))
        for output in registry.outputs:
            _check_distinct_paths(output, Path(path))


def register_output(path: str | Path) -> None:
    """Record a path that will be written, so that a conflict is raised as soon as the input is opened."""
    for registry in _active_registries:
        registry.outputs.add(Path(path))
    _check_not_input(Path(path))


def _check_not_input(output: Path) -> None:
    for registry in _active_registries:
        for source in registry.inputs:
            _check_distinct_paths(output, source)


def _check_distinct_paths(output: Path, source: Path) -> None:
    if _is_same_file(output, source):
        raise ValueError(f"{output} is also an input; choose another output.")
    if not source.is_dir():
        return
    is_inside = any(_is_same_file(parent, source) for parent in output.resolve().parents)
    # A shard can be a link to a file outside the directory.
    if is_inside or (output.is_file() and any(_is_same_file(output, entry) for entry in source.rglob("*"))):
        raise ValueError(f"{output} would join the shards in the input {source}; choose another directory.")


def _is_same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


@contextmanager
def write_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write; it replaces `path` only if the block raises no exception."""
    _check_not_input(Path(path))
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the directory {target.parent} does not exist.")
    remove_stale_temp_files(target)
    # In a temporary directory the file keeps its name, from which writers choose a format.
    with (
        tempfile.TemporaryDirectory(dir=target.parent, prefix=_TEMP_PREFIX) as temp_directory,
        _lock_directory(Path(temp_directory)),
    ):
        temp_path = Path(temp_directory) / target.name
        try:
            yield temp_path
            with temp_path.open("rb+") as file:
                os.fsync(file.fileno())
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise OSError(error.errno, "The disk is full; nothing was changed", str(path)) from error
            if error.errno and error.filename is None:
                raise OSError(error.errno, f"{error.strerror}; nothing was changed", str(path)) from error
            raise
        if target.exists():
            shutil.copymode(target, temp_path)
        temp_path.replace(target)


def remove_stale_temp_files(path: Path) -> None:
    """Remove the temporary directories of killed writers of `path`, but not those of running writers."""
    for directory in path.parent.glob(f"{_TEMP_PREFIX}*"):
        with suppress(OSError), _lock_directory(directory) as is_stale:
            if is_stale and (directory / path.name).exists():
                # Windows has no directory lock, but refuses to unlink a file that is open for writing.
                (directory / path.name).unlink()
                shutil.rmtree(directory)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[bool]:
    """Hold a lock that is released when the process exits. Yields False if another process holds it."""
    if sys.platform == "win32":
        yield True
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    is_acquired = True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error comes from a network file system without locks.
            is_acquired = not isinstance(error, BlockingIOError)
        yield is_acquired
    finally:
        os.close(descriptor)
