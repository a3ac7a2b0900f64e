"""Tandem phone recognition: learn features, append them to the MFCCs, and decode unseen speakers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from sklearn.decomposition import PCA

from coview.data.dataset import MultiViewDataset
from coview.datasets.frames import normalise_speakers
from coview.datasets.speech import SpeakerSplit, SpeechCorpus
from coview.estimators import make_model
from coview.experiments.speech.encoder import make_window_encoders
from coview.experiments.speech.recogniser import ErrorCounts, Recogniser, Weights, count_errors
from coview.preprocessing import Lags
from coview.preprocessing.step import apply_step

BASELINE_METHOD = "mfcc"
CONTROL_METHOD = "pca"
#: The frames in the paper's context window.
PAPER_WIDTH = 7
#: A candidate with this `encoder` gets one `WindowEncoder` per view.
WINDOW_ENCODER = "window"
#: Per test on held-out sentences, whether they are also excluded from the recogniser's training set.
HELD_OUT_SENTENCE_TESTS = {"features": False, "features and recogniser": True}
_PCA_MAX_WINDOWS = 100_000
# A longer window keeps evenly spaced frames; neighbours differ little.
_MAX_WINDOW_FRAMES = 21


@dataclass(frozen=True)
class SpeechSettings:
    """The hyperparameter grids that are searched on each fold's tuning speakers.

    Attributes:
        candidates: Sets of estimator parameters.
        n_components: Numbers of learned features; a narrower window lowers them.
        n_gaussians: Numbers of Gaussians per state.
        feature_weights: Stream weights of the learned features in the likelihood; the MFCCs have 1.
        insertion_penalties: Costs of a decoded phone.
        bigram_weights: Factors on the phone bigram; 0 is a plain phone loop.
        width: The frames that a context window spans; one number, or several.
        seed: The estimator's `random_state`.
    """

    candidates: tuple[Mapping[str, Any], ...] = ({},)
    n_components: tuple[int, ...] = (60,)
    n_gaussians: tuple[int, ...] = (16,)
    feature_weights: tuple[float, ...] = (0.4, 1)
    insertion_penalties: tuple[float, ...] = (0, 8, 15, 22, 30, 40, 55, 75, 100)
    bigram_weights: tuple[float, ...] = (0,)
    width: int | tuple[int, ...] = PAPER_WIDTH
    seed: int = 0


class TrainingConfig(NamedTuple):
    """The hyperparameters that require retraining."""

    candidate: int
    width: int
    n_components: int
    n_gaussians: int
    feature_weight: float


class HeldOutSentences(NamedTuple):
    """The half of the sentences that is decoded, and excluded from feature training."""

    half_index: int
    excluded_from_recognizer: bool


class TandemSystem:
    """One method's features and recogniser on a corpus that is normalised per speaker."""

    def __init__(self, corpus: SpeechCorpus, method: str, settings: SpeechSettings) -> None:
        self._corpus = corpus
        self._method = method
        self._settings = settings
        # Several configurations share one feature extractor, and so do all of XRMB's folds.
        self._extractors: dict[tuple[Any, ...], Callable[[MultiViewDataset], np.ndarray]] = {}

    def tune_hyperparameters(
        self, split: SpeakerSplit, widths: Sequence[int]
    ) -> tuple[float, TrainingConfig, Weights]:
        """Return the lowest phone error on the decoded speakers, and its hyperparameters."""
        settings = self._settings
        grid = [Weights(*pair) for pair in product(settings.insertion_penalties, settings.bigram_weights)]
        train = self._corpus.select_speakers(split.recognizer_speakers)
        tune = self._corpus.select_speakers(split.decoded_speakers)
        trials = []
        for config in self._make_config_grid(widths):
            frames = self._compute_tandem_features(tune, split, config)
            recognizer = self._train_recognizer(train, split, config)
            decodings = recognizer.decode_grid(frames, tune.labels.offsets, grid)
            for weights, decoded in zip(grid, decodings, strict=True):
                trials.append((count_errors(tune.labels, decoded).phone_error, config, weights))
        return min(trials)

    def evaluate_speakers(
        self,
        split: SpeakerSplit,
        config: TrainingConfig,
        weights: Weights,
        held_out: HeldOutSentences | None = None,
    ) -> dict[str, ErrorCounts]:
        """Return the error counts of each decoded speaker."""
        test_half = feature_half = recognizer_half = None
        if held_out is not None:
            test_half = held_out.half_index
            feature_half = 1 - test_half
            recognizer_half = feature_half if held_out.excluded_from_recognizer else None
        train = self._corpus.select_speakers(split.recognizer_speakers, recognizer_half)
        recognizer = self._train_recognizer(train, split, config, feature_half)
        errors = {}
        for speaker in split.decoded_speakers:
            test = self._corpus.select_speakers((speaker,), test_half)
            frames = self._compute_tandem_features(test, split, config, feature_half)
            decoded = recognizer.decode(frames, test.labels.offsets, weights)
            errors[speaker] = count_errors(test.labels, decoded)
        return errors

    def _make_config_grid(self, widths: Sequence[int]) -> list[TrainingConfig]:
        settings = self._settings
        if self._method == BASELINE_METHOD:
            return [TrainingConfig(0, 1, 0, n_gaussians, 1) for n_gaussians in settings.n_gaussians]
        n_columns = min(self._corpus.audio.shape[1], self._corpus.articulation.shape[1])
        grid: list[tuple[int, int, int, int, float]] = []
        for width in widths:
            max_components = len(_make_window_lags(width).lags) * n_columns
            counts = {min(count, max_components) for count in settings.n_components}
            candidates = range(len(settings.candidates))
            grid += product(candidates, [width], counts, settings.n_gaussians, settings.feature_weights)
        return sorted({TrainingConfig(*values) for values in grid})

    def _train_recognizer(
        self, corpus: SpeechCorpus, split: SpeakerSplit, config: TrainingConfig, half: int | None = None
    ) -> Recogniser:
        frames = self._compute_tandem_features(corpus, split, config, half)
        exponents = np.where(np.arange(frames.shape[1]) < corpus.audio.shape[1], 1.0, config.feature_weight)
        return Recogniser.train(frames, corpus.labels, n_gaussians=config.n_gaussians, exponents=exponents)

    def _compute_tandem_features(
        self, corpus: SpeechCorpus, split: SpeakerSplit, config: TrainingConfig, half: int | None = None
    ) -> np.ndarray:
        """Concatenate the MFCCs and the learned audio features, fitted on one `half` if it is given."""
        if self._method == BASELINE_METHOD:
            return corpus.audio
        training_rows = (split.feature_speakers, split.validation_speakers, half)
        key = (training_rows, config.candidate, config.width, config.n_components)
        if key not in self._extractors:
            self._extractors[key] = self._fit_extractor(split, config, half)
        learned = self._extractors[key](_to_dataset(corpus))
        # A new speaker shifts and rescales the learned features, just as it does the MFCCs.
        return np.hstack([corpus.audio, normalise_speakers(learned, corpus.labels.offsets, corpus.speakers)])

    def _fit_extractor(
        self, split: SpeakerSplit, config: TrainingConfig, half: int | None
    ) -> Callable[[MultiViewDataset], np.ndarray]:
        dataset = _to_dataset(self._corpus.select_speakers(split.feature_speakers, half))
        lags = _make_window_lags(config.width)
        seed = self._settings.seed
        if self._method == CONTROL_METHOD:
            rows = np.arange(0, len(dataset), 1 + len(dataset) // _PCA_MAX_WINDOWS)
            sample = apply_step(lags, dataset, 0).read_dense(rows)
            control = PCA(config.n_components, svd_solver="covariance_eigh").fit(sample)
            return lambda inputs: control.transform(apply_step(lags, inputs, 0).read_dense())
        params = {"n_components": config.n_components, "random_state": seed, "preprocess": lags}
        params |= self._settings.candidates[config.candidate]
        if params.get("encoder") == WINDOW_ENCODER:
            params["encoder"] = make_window_encoders(dataset, lags, config.n_components, seed)
            # The encoders' initial weights apply to the per-speaker standardised columns.
            params["scale"] = False
        validation = None
        if split.validation_speakers:
            validation = _to_dataset(self._corpus.select_speakers(split.validation_speakers, half))
        model = make_model(self._method, **params).fit(dataset, X_val=validation)
        return lambda inputs: model.transform(inputs.sources[0].read_dense(), sequences=inputs.sequences)


def speech_row(
    corpus: SpeechCorpus, method: str, settings: SpeechSettings, widths: Sequence[int] | None = None
) -> dict[str, Any]:
    """Tune and test one method in every fold of a normalised corpus; the result is JSON-serialisable.

    `widths` fixes each fold's window width, which is otherwise tuned over `settings.width`.
    """
    system = TandemSystem(corpus, method, settings)
    errors: dict[str, ErrorCounts] = {}
    sentence_errors: dict[str, list[ErrorCounts]] = {}
    halves = () if corpus.sentence_halves is None else (0, 1)
    folds = []
    for index, (tuning, test) in enumerate(corpus.folds):
        fold_widths = [widths[index]] if widths else np.atleast_1d(settings.width).tolist()
        tuning_error, config, weights = system.tune_hyperparameters(tuning, fold_widths)
        errors |= system.evaluate_speakers(test, config, weights)
        for half, (name, is_excluded) in product(halves, HELD_OUT_SENTENCE_TESTS.items()):
            by_speaker = system.evaluate_speakers(test, config, weights, HeldOutSentences(half, is_excluded))
            sentence_errors.setdefault(name, []).extend(by_speaker.values())
        speakers = {"tuned_on": list(tuning.decoded_speakers), "tested_on": list(test.decoded_speakers)}
        folds.append({**speakers, "tuning_error": tuning_error, **config._asdict(), **weights._asdict()})
    return {
        **_compute_error_rates(errors.values()),
        "speakers": {speaker: _compute_error_rates([errors[speaker]]) for speaker in sorted(errors)},
        "new_sentences": {name: _compute_error_rates(counts) for name, counts in sentence_errors.items()},
        "folds": folds,
    }


def _make_window_lags(width: int) -> Lags:
    step = max(math.ceil((width - 1) / (_MAX_WINDOW_FRAMES - 1)), 1)
    return Lags(width // 2, width // 2, step)


def _to_dataset(corpus: SpeechCorpus) -> MultiViewDataset:
    lengths = np.diff(corpus.labels.offsets)
    sequences = np.repeat(np.arange(len(lengths)), lengths)
    return MultiViewDataset.from_inputs(corpus.audio, corpus.articulation, sequences=sequences)


def _compute_error_rates(counts: Iterable[ErrorCounts]) -> dict[str, float]:
    errors = ErrorCounts(*map(sum, zip(*counts, strict=True)))
    return {"phone_error": errors.phone_error, "frame_error": errors.frame_error}
