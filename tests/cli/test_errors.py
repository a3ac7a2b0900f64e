"""A user error is one line, and start-up imports no large library."""

import subprocess
import sys
from pathlib import Path

import pytest

from coview import __version__


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit a.csv", "at least two"),
        ("fit a.csv absent.csv", "absent.csv does not exist"),
        ("fit a.csv b_new.csv", "share no ID"),
        ("fit a.csv b.csv --id person", "no column 'person'"),
        ("fit a.csv b.csv --group site", "no column 'site'"),
        ("fit a.csv b.csv --method pls", "--method must be"),
        ("fit a.csv b.csv -k 0", "-k must be"),
        ("fit a.csv b.csv -k 9", "4"),
        ("fit a.csv b.csv --set reg", "NAME=VALUE"),
        ("fit a.csv b.csv --set rge=1", "rge"),
        ("fit a.csv b.csv --set reg=much", "reg"),
        ("fit a.csv b.csv --checkpoint-dir state", "needs a deep method"),
        ("transform a.csv a.csv", "a.csv"),
        ("transform m.coview c.csv", "c.csv lacks 5 columns of view 0"),
        ("transform m.coview b.csv --view 0", "columns of view 1, not of view 0"),
        ("transform m.coview b.csv --view 2", "no view 2"),
        ("transform m.coview b.csv -o features.doc", "must end in"),
        ("score m.coview a.csv a.csv", "columns of view 0, not of view 1"),
        ("score m.coview a.csv", "one file for each"),
        ("report m.coview a.csv b.csv --new-pairs", "was fitted on"),
        ("compare a.csv b.csv --labels colour", "neither a file nor a column"),
        ("info a.csv", "a.csv"),
    ],
)
def test_user_error_is_one_line(run, fitted, line, message):
    result = run(line, 1)
    assert result.out == ""
    assert result.err.splitlines()[-1].startswith("coview: ")
    assert message in result.err.splitlines()[-1]


@pytest.mark.parametrize("line", ["fit", "fits", "info m.coview --what", "transform m a --view x"])
def test_usage_error_is_one_line(run, line):
    assert run(line, 2).err.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit a.csv b.csv -o ./b.csv", "also an input"),
        ("fit a.csv link.csv -o b.csv", "also an input"),
        ("fit a.csv b.csv::x -o b.csv", "also an input"),
        ("transform m.coview a.csv -o a.csv", "also an input"),
        ("export m.coview -o m.coview", "also an input"),
        ("report m.coview a.csv b.csv --labels labels.csv -o labels.csv", "also an input"),
        ("transform m.coview . -o features.npy", "join the shards"),
        ("fit a.csv b.csv -o absent/m.coview", "Cannot write"),
        ("fit a.csv b.csv -o .", "Cannot write"),
        ("demo -o a.csv", "Cannot write"),
    ],
)
def test_invalid_output_is_refused_before_any_work(run, fitted, line, message):
    Path("link.csv").symlink_to("b.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    (only_line,) = run(line, 1).err.splitlines()
    assert message in only_line
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("line", "expected"), [("--help", "reproduce"), ("--version", __version__), ("info m.coview", "total")]
)
def test_quick_commands_import_no_heavy_library(fitted, line, expected):
    command = [sys.executable, "-X", "importtime", "-m", "coview", *line.split()]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {entry.rpartition("|")[2].strip() for entry in result.stderr.splitlines()}
    assert expected in result.stdout
    assert imported.isdisjoint({"torch", "sklearn", "scipy", "polars", "matplotlib"})
