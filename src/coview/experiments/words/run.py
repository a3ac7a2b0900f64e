"""The word experiment's result table, and the vectors of the method with the best tuning score."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from coview.datasets.archives import compute_checksum
from coview.datasets.word_vectors import write_word_vectors
from coview.datasets.words import WordData
from coview.estimators.storage import load
from coview.experiments.result_store import (
    METHOD_TITLES,
    ResultStore,
    hash_settings,
    make_variant_suffix,
    select_row_names,
)
from coview.experiments.words.embedding_spaces import BASELINE_METHOD, CONTROL_METHOD
from coview.experiments.words.evaluate import evaluate_word_method
from coview.experiments.words.presets import get_preset_settings
from coview.runtime.atomic import write_atomically
from coview.runtime.parameters import validate_choice

#: The table's rows and their titles.
ROW_TITLES = {BASELINE_METHOD: "raw", CONTROL_METHOD: "whitened", **METHOD_TITLES}
_MAX_REPORTED_WORDS = 5


class WordResults(NamedTuple):
    """The table's rows, the method whose vectors were written (if one has run), and their files."""

    result_store: ResultStore
    method: str | None
    vector_files: list[Path]


def run_words(
    output: str | Path,
    data: WordData,
    *,
    preset: Literal["quick"] = "quick",
    seed: int = 0,
    only: Sequence[str] | None = None,
    params: Mapping[str, Any] | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> WordResults:
    """Run the experiment, or resume an earlier run in `output`, and write the improved vectors.

    Args:
        output: The directory for the JSON results, and a subdirectory of models, vectors and missing words.
        data: From `coview.datasets.words.read_words`.
        preset: "quick", the only one.
        seed: Seeds the models, the held-out words and the bootstrap.
        only: The rows to run: "raw", "whitened" or names of methods.
        params: Estimator parameters that override the preset's. Such a run gets separate files.
        progress: Called with a line of text about out-of-vocabulary words, and as each row starts.
    """
    validate_choice("preset", preset, ("quick",))
    names = select_row_names(only, ROW_TITLES)
    overrides = dict(params or {})
    directory = Path(output) / f"words-{preset}-seed{seed}{make_variant_suffix(overrides, names)}"
    rating_arrays = [array for ratings in data.ratings.values() for array in ratings]
    checksum = compute_checksum(data.source.vectors, data.target.vectors, data.pairs, *rating_arrays)
    run = {"preset": preset, "seed": seed, "params": repr(sorted(overrides.items())), "data": checksum}
    width = data.source.vectors.shape[1]
    grids = {name: get_preset_settings(name, len(data.pairs), width) for name in ROW_TITLES}
    store = ResultStore(directory.with_suffix(".json"), run | {"grids": hash_settings(grids)})
    directory.mkdir(exist_ok=True)
    _report_missing_words(data.missing_words, directory / "not-found.txt", progress)

    def compute_row(name: str) -> dict[str, Any]:
        progress(f"{ROW_TITLES[name]}...")
        started = time.perf_counter()
        settings = grids[name]
        candidates = tuple({**candidate, **overrides} for candidate in settings.candidates)
        row, model = evaluate_word_method(data, name, replace(settings, candidates=candidates, seed=seed))
        if model is not None:
            model.save(directory / f"{name}.coview")
        return row | {"candidates": list(map(repr, candidates)), "seconds": time.perf_counter() - started}

    for name in names:
        store.get_or_compute_row(name, compute_row)
    learned = [name for name in METHOD_TITLES if name in store.rows]
    if not learned:
        return WordResults(store, None, [])
    best = max(learned, key=lambda name: store.rows[name]["tuning_score"])
    return WordResults(store, best, _write_vectors(data, load(directory / f"{best}.coview"), directory))


def _write_vectors(data: WordData, model: Any, directory: Path) -> list[Path]:
    paths = [directory / "source.vec", directory / "target.vec"]
    # A stale file from another method would be in a different embedding space.
    paths[1].unlink(missing_ok=True)
    for view in model.encoded_views_:
        write_word_vectors(paths[view], (data.source, data.target)[view], partial(model.transform, view=view))
    return paths[: len(model.encoded_views_)]


def _report_missing_words(missing: dict[str, list[str]], path: Path, progress: Callable[[str], None]) -> None:
    if not missing:
        return
    lines = [f"{name}\t{word}\n" for name, words in missing.items() for word in words]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("".join(lines), "utf-8")
    for name, words in missing.items():
        examples = ", ".join(words[:_MAX_REPORTED_WORDS])
        progress(f"{name}: {len(words):,} word(s) have no vector, such as {examples}.")
    progress(f"Their pairs are excluded; {path} lists them all.")
