"""Corpora of parallel audio and articulation with a phone label on every frame."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.io import loadmat

from coview.datasets.archives import (
    find_unique_file,
    read_arrays,
    require_arrays,
    resolve_data_directory,
    validate_finite_matrix,
)
from coview.datasets.frames import check_offsets, normalise_speakers
from coview.runtime.reader_errors import run_in_subprocess, wrap_reader_errors

XRMB_FILE = "XRMB_SEQ.mat"
# Utterances per block, in file order: feature training, validation, and one block per fold.
_XRMB_BLOCK_SIZES = (1500, 236, 104, 104, 104, 104, 104, 101)
_MAX_FOLDS = 6


class Labelling(NamedTuple):
    """The phone of every frame, whether the frame begins a phone, and the utterances' offsets."""

    phone: np.ndarray
    is_phone_start: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_frames(
        cls, phone: np.ndarray, offsets: np.ndarray, segment: np.ndarray | None = None
    ) -> "Labelling":
        """Begin a phone wherever the label, the utterance or the number in `segment` changes."""
        is_start = np.r_[True, phone[1:] != phone[:-1]]
        if segment is not None:
            is_start[1:] |= segment[1:] != segment[:-1]
        is_start[offsets[:-1]] = True
        return cls(phone, is_start, offsets)

    def transcripts(self) -> list[np.ndarray]:
        """The phone sequence of each utterance."""
        starts = np.flatnonzero(self.is_phone_start)
        return np.split(self.phone[starts], np.searchsorted(starts, self.offsets[1:-1]))


class SpeakerSplit(NamedTuple):
    """The speakers that train the features, train the recogniser, are decoded, and validate the features."""

    feature_speakers: tuple[str, ...]
    recognizer_speakers: tuple[str, ...]
    decoded_speakers: tuple[str, ...]
    validation_speakers: tuple[str, ...] = ()


class SpeakerFold(NamedTuple):
    """The split that tunes hyperparameters without the test speakers, and the split that tests them."""

    tuning: SpeakerSplit
    test: SpeakerSplit


@dataclass(frozen=True)
class SpeechCorpus:
    """Two views with a row per frame, their phone labels, a speaker per utterance, and the folds."""

    audio: np.ndarray
    articulation: np.ndarray
    labels: Labelling
    speakers: np.ndarray
    folds: tuple[SpeakerFold, ...]
    #: Per utterance, the half (0 or 1) that its sentence belongs to; None without sentence labels.
    sentence_halves: np.ndarray | None = None

    def select_speakers(self, speakers: tuple[str, ...], half: int | None = None) -> "SpeechCorpus":
        """Return the utterances of `speakers`, restricted to one `half` of the sentences if given."""
        mask = np.isin(self.speakers, speakers)
        if half is not None:
            mask &= self.sentence_halves == half
        lengths = np.diff(self.labels.offsets)
        rows = np.repeat(mask, lengths)
        offsets = np.r_[0, np.cumsum(lengths[mask])]
        labels = Labelling(self.labels.phone[rows], self.labels.is_phone_start[rows], offsets)
        return SpeechCorpus(self.audio[rows], self.articulation[rows], labels, self.speakers[mask], ())

    def normalised(self) -> "SpeechCorpus":
        """A copy with both views standardised per speaker."""
        return replace(
            self,
            audio=normalise_speakers(self.audio, self.labels.offsets, self.speakers),
            articulation=normalise_speakers(self.articulation, self.labels.offsets, self.speakers),
        )


def read_speech(data_dir: str | Path) -> SpeechCorpus:
    """Read the only `.npz` file or the `XRMB_SEQ.mat` of a directory, or of its subdirectory `speech`."""
    directory = resolve_data_directory(data_dir, "speech")
    path = find_unique_file(directory, "*.npz", XRMB_FILE)
    if path is None:
        raise FileNotFoundError(
            f"{directory} holds neither {XRMB_FILE} nor an .npz file of mfcc, ema, phone, offsets, speaker."
        )
    return read_xrmb(path) if path.name == XRMB_FILE else read_frames(path)


def read_frames(path: str | Path) -> SpeechCorpus:
    """Read an `.npz` file of `mfcc`, `ema`, `phone`, `offsets`, `speaker`, and any `segment` and `sentence`.

    Each speaker is held out in turn. More than six speakers are assigned to six folds.
    """
    path = Path(path)
    arrays = read_arrays(path, ("mfcc", "ema", "phone", "offsets", "speaker"), ("segment", "sentence"))
    audio, articulation, labels = _parse_frames(path, arrays, ("mfcc", "ema", "phone"), arrays["offsets"])
    speakers = arrays["speaker"].astype(str)
    n_utterances = len(labels.offsets) - 1
    for name in ("speaker", "sentence"):
        if name in arrays and arrays[name].shape != (n_utterances,):
            raise ValueError(
                f"{name} in {path} must have an entry for each of the {n_utterances} utterances."
            )
    if len(set(speakers)) < 3:
        raise ValueError(
            f"Training, tuning and testing need a speaker each; {path} has {len(set(speakers))}."
        )
    halves = _assign_sentence_halves(arrays["sentence"], speakers) if "sentence" in arrays else None
    return SpeechCorpus(audio, articulation, labels, speakers, make_speaker_folds(speakers), halves)


def read_xrmb(path: str | Path) -> SpeechCorpus:
    """Read the X-ray microbeam release `XRMB_SEQ.mat`, with the paper's six folds.

    The file names no speakers, so its blocks are used as speakers: "features" (utterances 0 to 1499),
    "validation" (1500 to 1735) and "fold 1" to "fold 6" (104 each, the last 101).
    """
    path = Path(path)
    names = ("MFCCS", "ARTICS", "LABELS", "LENGTHS")
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    with wrap_reader_errors(path, "a MATLAB file saved with -v7"):
        arrays = run_in_subprocess(loadmat, str(path), appendmat=False, variable_names=names)
    require_arrays(path, arrays, names)
    lengths = validate_finite_matrix(path, "LENGTHS", arrays["LENGTHS"]).ravel().astype(np.intp)
    if len(lengths) != sum(_XRMB_BLOCK_SIZES):
        raise ValueError(f"{path} has {len(lengths)} utterances; XRMB has {sum(_XRMB_BLOCK_SIZES)}.")
    audio, articulation, labels = _parse_frames(path, arrays, names[:3], np.r_[0, np.cumsum(lengths)])
    blocks = [f"fold {number}" for number in range(1, len(_XRMB_BLOCK_SIZES) - 1)]
    speakers = np.repeat(["features", "validation", *blocks], _XRMB_BLOCK_SIZES)
    folds = []
    for test, tune in zip(blocks, blocks[1:] + blocks[:1], strict=True):
        rest = tuple(block for block in blocks if block not in (test, tune))
        tuning = SpeakerSplit(("features",), rest, (tune,), ("validation",))
        folds.append(SpeakerFold(tuning, tuning._replace(decoded_speakers=(test,))))
    return SpeechCorpus(audio, articulation, labels, speakers, tuple(folds))


def make_speaker_folds(speakers: np.ndarray) -> tuple[SpeakerFold, ...]:
    """Hold out each speaker, or each of six groups; the next one tunes and then rejoins the training set."""
    names = np.unique(speakers).tolist()
    n_folds = min(len(names), _MAX_FOLDS)
    groups = [tuple(names[first::n_folds]) for first in range(n_folds)]
    folds = []
    for test, tune in zip(groups, groups[1:] + groups[:1], strict=True):
        seen = tuple(name for name in names if name not in test)
        inner = tuple(name for name in seen if name not in tune)
        folds.append(SpeakerFold(SpeakerSplit(inner, inner, tune), SpeakerSplit(seen, seen, test)))
    return tuple(folds)


def _assign_sentence_halves(sentences: np.ndarray, speakers: np.ndarray) -> np.ndarray | None:
    """Assign alternate sentences to halves 0 and 1; None if a speaker would lack one half."""
    halves = np.unique(sentences, return_inverse=True)[1] % 2
    return halves if set(speakers[halves == 0]) == set(speakers[halves == 1]) else None


def _parse_frames(
    path: Path, arrays: dict[str, np.ndarray], names: tuple[str, ...], offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Labelling]:
    audio, articulation = (validate_finite_matrix(path, name, arrays[name]) for name in names[:2])
    columns = {name: arrays[name].ravel() for name in (names[2], "segment") if name in arrays}
    for name, values in {names[1]: articulation, **columns}.items():
        if values.dtype.kind not in "biufSU":
            raise ValueError(f"{name} in {path} must hold numbers or names, not {values.dtype}.")
        if len(values) != len(audio):
            raise ValueError(f"{name} in {path} has {len(values)} frames, but {names[0]} has {len(audio)}.")
    phone = np.unique(columns[names[2]], return_inverse=True)[1]
    offsets = check_offsets(offsets, audio, f"The utterances' offsets in {path}")
    return audio, articulation, Labelling.from_frames(phone, offsets, columns.get("segment"))
