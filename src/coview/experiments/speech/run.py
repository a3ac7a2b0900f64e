"""The speech experiment's result table."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from coview.datasets.archives import compute_checksum
from coview.datasets.speech import read_speech
from coview.experiments.result_store import (
    METHOD_TITLES,
    ResultStore,
    hash_settings,
    make_variant_suffix,
    select_row_names,
)
from coview.experiments.speech.presets import BIGRAM_WEIGHTS, get_preset_settings
from coview.experiments.speech.tandem import BASELINE_METHOD, CONTROL_METHOD, PAPER_WIDTH, speech_row
from coview.runtime.parameters import validate_choice

#: The table's rows and their titles.
ROW_TITLES = {
    BASELINE_METHOD: "MFCC",
    f"{CONTROL_METHOD}{PAPER_WIDTH}": f"PCA, {PAPER_WIDTH} frames",
    f"cca{PAPER_WIDTH}": f"LinearCCA, {PAPER_WIDTH} frames",
    CONTROL_METHOD: "PCA",
    **METHOD_TITLES,
}


def run_speech(
    output: str | Path,
    data_dir: str | Path,
    *,
    preset: Literal["quick"] = "quick",
    bigram: bool = False,
    seed: int = 0,
    only: Sequence[str] | None = None,
    params: Mapping[str, Any] | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> ResultStore:
    """Run the experiment, or resume an earlier run in `output`.

    Args:
        output: The directory for the JSON results.
        data_dir: As in `coview.datasets.speech.read_speech`.
        preset: "quick", the only one.
        bigram: Tune the weight of a phone bigram instead of decoding with a phone loop.
        seed: The models' `random_state`.
        only: The rows to run: "mfcc", "pca", "pca7", "cca7" or names of methods. Every other method takes its
            windows from the row of "cca", which is then run too.
        params: Estimator parameters that override the preset's. Such a run gets a separate file.
        progress: Called with a line of text as each row starts.
    """
    validate_choice("preset", preset, ("quick",))
    names = select_row_names(only, ROW_TITLES)
    overrides = dict(params or {})
    decoder_suffix = "-bigram" if bigram else ""
    stem = f"speech-{preset}{decoder_suffix}-seed{seed}{make_variant_suffix(overrides, names)}"
    corpus = read_speech(data_dir)
    run = {
        "preset": preset,
        "bigram": bigram,
        "seed": seed,
        "params": repr(sorted(overrides.items())),
        "data": compute_checksum(corpus.audio, corpus.articulation, *corpus.labels, corpus.speakers),
        "grids": hash_settings([get_preset_settings(name) for name in ROW_TITLES]),
    }
    store = ResultStore(Path(output) / f"{stem}.json", run)
    corpus = corpus.normalised()

    def compute_row(name: str) -> dict[str, Any]:
        method = name.removesuffix(str(PAPER_WIDTH))
        widths = None
        if method != name:
            widths = [PAPER_WIDTH] * len(corpus.folds)
        elif name in METHOD_TITLES and name != "cca":
            widths = [fold["width"] for fold in store.get_or_compute_row("cca", compute_row)["folds"]]
        progress(f"{ROW_TITLES[name]}...")
        started = time.perf_counter()
        settings = get_preset_settings(method)
        candidates = settings.candidates
        if name in names:
            candidates = tuple({**candidate, **overrides} for candidate in candidates)
        bigram_weights = BIGRAM_WEIGHTS if bigram else (0,)
        settings = replace(settings, candidates=candidates, seed=seed, bigram_weights=bigram_weights)
        row = speech_row(corpus, method, settings, widths)
        return row | {"candidates": list(map(repr, candidates)), "seconds": time.perf_counter() - started}

    for name in names:
        store.get_or_compute_row(name, compute_row)
    return store
