"""`coview reproduce`: the paper's experiments."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from coview.cli.console import print_status, print_table
from coview.cli.paths import check_output
from coview.runtime.atomic import register_input


class PresetName(StrEnum):
    quick = "quick"
    paper = "paper"
    best = "best"


class SinglePresetName(StrEnum):
    quick = "quick"


PresetOption = Annotated[
    PresetName,
    typer.Option(help="quick: minutes; paper: the authors' settings; best: the most accurate."),
]
SinglePresetOption = Annotated[SinglePresetName, typer.Option(help="There is one preset.")]
OutputDirectory = Annotated[
    Path, typer.Option("-o", "--output", help="The results directory. A rerun resumes from it.")
]
Seed = Annotated[int, typer.Option(min=0, help="The seed of the models.")]
OnlyOption = Annotated[
    list[str] | None, typer.Option("--only", help="Run only this row, such as dcca. Repeatable.")
]
DEFAULT_OUTPUT = Path("coview-results")
_VECTOR_FORMATS_HELP = "in word2vec, GloVe or fastText text format"
_PRECISION_TITLES = {
    "at_1": "translation P@1",
    "at_5": "P@5",
    "by_similarity": "P@1 by similarity",
    "with_rivals": "with distractors",
}
app = typer.Typer(help="Run one of the paper's experiments.", no_args_is_help=True)


@app.command()
def mnist(
    data_dir: Annotated[
        Path | None,
        typer.Option(help="A directory with MNIST's four .gz files; by default they are downloaded."),
    ] = None,
    preset: PresetOption = PresetName.quick,
    output: OutputDirectory = DEFAULT_OUTPUT,
    images: Annotated[bool, typer.Option("--images", help="Use 28 x 28 images, not flat rows.")] = False,
    seed: Seed = 0,
    only: OnlyOption = None,
) -> None:
    """Noisy MNIST: SVM error and clustering of every method's features, beside the paper's results."""
    from coview.experiments.mnist import PAPER_ERRORS, run_mnist
    from coview.experiments.mnist.run import ROW_NAMES, get_row_title

    check_output(output, is_directory=True)
    store = run_mnist(
        output, data_dir, preset=preset.value, images=images, seed=seed, only=only, progress=print_status
    )
    rows = {name: store.rows[name] for name in ROW_NAMES if name in store.rows}
    lines = []
    for name, row in rows.items():
        errors = [f"{100 * row['error']:.2f}", PAPER_ERRORS.get(name, "")]
        clustering = [f"{100 * row[metric]:.1f}" for metric in ("clustering_accuracy", "nmi")]
        seconds = f"{row['seconds']:.0f}" if "seconds" in row else ""
        lines.append([get_row_title(name), *errors, *clustering, seconds])
    print_table(["method", "SVM error %", "paper %", "clustering %", "NMI %", "fit s"], lines)
    if "raw" in rows:
        print_status(f"The SVM on the raw pixels had {rows['raw']['n_labels']:,} labels.")
    print_status(f"Wrote {store.path} and {store.path.with_suffix('.png')}.")


@app.command()
def speech(
    data_dir: Annotated[
        Path, typer.Option(help="A directory with an .npz file of frames, or with XRMB_SEQ.mat.")
    ],
    preset: SinglePresetOption = SinglePresetName.quick,
    output: OutputDirectory = DEFAULT_OUTPUT,
    bigram: Annotated[bool, typer.Option("--bigram", help="Decode with a phone bigram, not a loop.")] = False,
    seed: Seed = 0,
    only: OnlyOption = None,
) -> None:
    """Speech: phone error rates of a tandem recogniser with every method's features of the audio."""
    from coview.experiments.speech import PAPER_ERRORS, ROW_TITLES, run_speech

    check_output(output, is_directory=True)
    store = run_speech(
        output, data_dir, preset=preset.value, bigram=bigram, seed=seed, only=only, progress=print_status
    )
    rows = {name: store.rows[name] for name in ROW_TITLES if name in store.rows}
    speakers = list(next(iter(rows.values()))["speakers"])

    def format_rates(name: str, metric: str) -> list[str]:
        parts = [*(rows[name]["speakers"][speaker] for speaker in speakers), rows[name]]
        return [ROW_TITLES[name], *(f"{part[metric]:.1f}" for part in parts)]

    print_table(
        ["phone error %", *speakers, "overall", "paper (XRMB)"],
        [[*format_rates(name, "phone_error"), PAPER_ERRORS.get(name, "")] for name in rows],
    )
    print()
    print_table(["frame error %", *speakers, "overall"], [format_rates(name, "frame_error") for name in rows])
    if tests := list(next(iter(rows.values()))["new_sentences"]):
        print()
        print_table(
            ["phone error % on sentences new to the", *tests],
            [
                [ROW_TITLES[name], *(f"{row['new_sentences'][test]['phone_error']:.1f}" for test in tests)]
                for name, row in rows.items()
            ],
        )
    print_status(f"Wrote {store.path}.")


@app.command()
def words(
    data_dir: Annotated[
        Path | None,
        typer.Option(help="A directory with the ratings and, without --source, an .npz of vectors."),
    ] = None,
    source: Annotated[
        Path | None, typer.Option(help=f"The vectors to improve, {_VECTOR_FORMATS_HELP}.")
    ] = None,
    target: Annotated[
        Path | None, typer.Option(help=f"The other language's vectors, {_VECTOR_FORMATS_HELP}.")
    ] = None,
    dictionary: Annotated[Path | None, typer.Option(help="A source and a target word per line.")] = None,
    preset: SinglePresetOption = SinglePresetName.quick,
    output: OutputDirectory = DEFAULT_OUTPUT,
    seed: Seed = 0,
    only: OnlyOption = None,
) -> None:
    """Words: improve word vectors with a second language, score them, and write them out."""
    from coview.datasets.words import read_words
    from coview.experiments.words import ROW_TITLES, run_words

    check_output(output, is_directory=True)
    for path in filter(None, (source, target, dictionary)):
        register_input(path)
    data = read_words(data_dir, source=source, target=target, dictionary=dictionary)
    for name in data.unused_ratings:
        print_status(f"{name} is not scored: the source vectors cover less than half of it.")
    store, method, files = run_words(
        output, data, preset=preset.value, seed=seed, only=only, progress=print_status
    )
    rows = {name: store.rows[name] for name in ROW_TITLES if name in store.rows}
    if all("phrases" in row for row in rows.values()):
        _print_phrase_scores(rows)
    _print_word_scores(rows)
    print_status(f"Wrote {store.path}.")
    if method is not None:
        paths = " and ".join(map(str, files))
        print_status(f"{ROW_TITLES[method]} has the best validation score. Its vectors are in {paths}.")


def _print_phrase_scores(rows: dict[str, Any]) -> None:
    from coview.experiments.words import PAPER_SCORES, ROW_TITLES

    names = [name for name in next(iter(rows.values()))["phrases"] if name != "choices"]
    lines = []
    for method, row in rows.items():
        cells = [
            "{:.1f} [{:.1f}, {:.1f}]".format(row["phrases"][n]["score"], *row["phrases"][n]["interval"])
            for n in names
        ]
        lines.append([ROW_TITLES[method], *cells, " / ".join(map(str, PAPER_SCORES.get(method, ())))])
    print_table(["test phrases [95%]", *names, "paper (other vectors)"], lines)
    if "raw" in rows:
        scores = ", ".join(f"{name} {score:.1f}" for name, score in rows["raw"]["all_phrases"].items())
        print(f"The raw vectors on all ratings at once: {scores}")
    print()


def _print_word_scores(rows: dict[str, Any]) -> None:
    from coview.experiments.words import ROW_TITLES

    names = list(next(iter(rows.values()))["similarity"])
    lines = []
    for method, row in rows.items():
        translation = row.get("translation", {})
        precision = [f"{translation[key]:.1f}" if key in translation else "" for key in _PRECISION_TITLES]
        lines.append([ROW_TITLES[method], *(f"{row['similarity'][name]:.1f}" for name in names), *precision])
    print_table(["method", *names, *_PRECISION_TITLES.values()], lines)
