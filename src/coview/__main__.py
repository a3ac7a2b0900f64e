"""The entry point of `python -m coview`."""

from coview.cli import program

raise SystemExit(program())
