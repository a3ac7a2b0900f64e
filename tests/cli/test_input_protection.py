"""No command overwrites a file that it reads."""

import re
from inspect import signature
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

from coview.cli.app import app
from coview.runtime.atomic import protect_inputs, register_input, register_output, write_atomically

OUTPUT_OPTIONS = {"--output", "--figures", "--checkpoint-dir"}
INPUT_OPTIONS = {"--model-file", "--data-dir", "--source", "--target", "--dictionary"}
METADATA = "--covariates covariates.csv --outcome outcome.csv"
# For each command with an output option, arguments that name every kind of input file.
ARGUMENTS = {
    "demo": "",
    "fit": f"a.csv b.csv {METADATA} --method dcca",
    "transform": "m.coview a.csv b.csv --covariates covariates.csv",
    "predict": "m.coview a.csv --covariates covariates.csv",
    "match": "m.coview a.csv b.csv --covariates covariates.csv",
    "weights": f"m.coview a.csv b.csv {METADATA}",
    "report": f"m.coview a.csv b.csv {METADATA} --labels labels.csv",
    "export": "m.coview",
    "reproduce mnist": "",
    "reproduce speech": "",
    "reproduce words": "--source a.csv --target b.csv --dictionary labels.csv",
}


def iter_path_options(typer_app, prefix=""):
    for group in typer_app.registered_groups:
        yield from iter_path_options(group.typer_instance, f"{prefix}{group.name} ")
    for command in typer_app.registered_commands:
        for name, parameter in signature(command.callback).parameters.items():
            if get_args(parameter.annotation)[0] in (Path, Path | None):
                yield prefix + command.callback.__name__, "--" + name.replace("_", "-")


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


PATH_OPTIONS = list(iter_path_options(app))


def test_every_path_option_and_writing_command_is_listed():
    assert {option for _, option in PATH_OPTIONS} == OUTPUT_OPTIONS | INPUT_OPTIONS
    assert {command for command, option in PATH_OPTIONS if option in OUTPUT_OPTIONS} == ARGUMENTS.keys()


@pytest.mark.parametrize(
    ("command", "option"), [(command, option) for command, option in PATH_OPTIONS if option in OUTPUT_OPTIONS]
)
def test_each_input_is_refused_as_output(run, study, command, option):
    study.c[["c0"]].to_csv("covariates.csv")
    study.classes.to_csv("outcome.csv")
    run("fit a.csv b.csv -o m.coview --method cca -k 1 --covariates covariates.csv")
    before = read_files()
    for source in filter(lambda word: Path(word).is_file(), ARGUMENTS[command].split()):
        # A link with a table's suffix gets past the check of the output format.
        link = Path("link.csv")
        link.hardlink_to(source)
        for output in (source, link):
            message = run(f"{command} {ARGUMENTS[command]} {option} {output}", 1).err.splitlines()[-1]
            assert re.search("also an input|not a directory|name must end in", message)
        link.unlink()
        assert read_files() == before


def test_conflict_is_refused_before_fitting(run, study, monkeypatch):
    monkeypatch.setattr("coview.evaluation.selection.select_model", pytest.fail)
    assert "also an input" in run("fit a.csv b.csv -o b.csv", 1).err


def test_figure_file_does_not_replace_input(run, fitted):
    Path("figures").mkdir()
    Path("figures/heatmap.svg").symlink_to(Path("labels.csv").resolve())
    expected = Path("labels.csv").read_bytes()
    assert "also an input" in run("report m.coview a.csv b.csv --labels labels.csv --figures figures", 1).err
    assert Path("labels.csv").read_bytes() == expected


@pytest.mark.parametrize(
    "output", ["./a.npy", "shards/../a.npy", "symlink.npy", "hardlink.npy", "shards/k=1/new.npy", "shard.npy"]
)
def test_atomic_write_refuses_registered_input(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    Path("shards/k=1").mkdir(parents=True)
    np.save("a.npy", [1])
    np.save("shard.npy", [2])
    Path("symlink.npy").symlink_to("a.npy")
    Path("hardlink.npy").hardlink_to("a.npy")
    Path("shards/0.npy").symlink_to("../shard.npy")
    with protect_inputs():
        register_input("a.npy")
        register_input("shards")
        with pytest.raises(ValueError, match="input"), write_atomically(output):
            pass
        register_output("other.npy")
    with write_atomically(output) as temp_path:
        temp_path.write_text("outside a command")
    assert Path(output).read_text() == "outside a command"


def test_word_vectors_in_output_directory_are_protected(run, monkeypatch):
    def write_vectors(output, *args, **kwargs):
        with write_atomically(output / "source.vec") as temp_path:
            temp_path.write_text("result")

    monkeypatch.setattr("coview.experiments.words.run_words", write_vectors)
    Path("source.vec").write_text("\n".join(f"w{row} {row} 1 {row**2}" for row in range(300)))
    Path("target.vec").write_bytes(Path("source.vec").read_bytes())
    Path("pairs.txt").write_text("\n".join(f"w{row} w{row}" for row in range(300)))
    line = "reproduce words --source source.vec --target target.vec --dictionary pairs.txt -o ."
    assert "also an input" in run(line, 1).err
