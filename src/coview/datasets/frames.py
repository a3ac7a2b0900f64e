"""Utterance offsets, and per-speaker normalisation of frames."""

import numpy as np
from numpy.typing import ArrayLike


def normalise_speakers(frames: ArrayLike, offsets: ArrayLike, speakers: ArrayLike) -> np.ndarray:
    """Return a float32 copy of `frames` in which every column has mean 0 and variance 1 within each speaker.

    A column that is constant for a speaker becomes 0 for that speaker.

    Args:
        frames: All utterances, one after another, shaped (frames, columns).
        offsets: Utterance `i` is `frames[offsets[i]:offsets[i + 1]]`.
        speakers: One name or number per utterance.
    """
    values = np.asarray(frames)
    lengths = np.diff(check_offsets(offsets, values))
    if np.shape(speakers) != lengths.shape:
        raise ValueError(f"There are {len(lengths)} utterances and {np.size(speakers)} speaker labels.")
    names, speaker_indices = np.unique(np.asarray(speakers), return_inverse=True)
    frame_speakers = np.repeat(speaker_indices, lengths)
    normalized = np.empty(values.shape, np.float32)
    for speaker_index in range(len(names)):
        rows = np.flatnonzero(frame_speakers == speaker_index)
        # Subtracting a frame first makes a constant column exactly 0, whatever the mean's rounding.
        shifted = values[rows].astype(np.float64) - values[rows[0]]
        std = shifted.std(axis=0)
        normalized[rows] = (shifted - shifted.mean(axis=0)) / np.where(std > 0, std, 1)
    return normalized


def check_offsets(offsets: ArrayLike, frames: np.ndarray, name: str = "offsets") -> np.ndarray:
    """Return `offsets` as signed integers; they must partition `frames` into non-empty utterances."""
    if frames.ndim != 2:
        raise ValueError(f"The frames must be shaped (frames, columns), not {frames.shape}.")
    given = np.asarray(offsets)
    integers = given.astype(np.intp) if given.dtype.kind in "iuf" else np.empty(0, np.intp)
    is_integer_vector = integers.ndim == 1 and len(integers) > 1 and np.array_equal(integers, given)
    spans_frames = is_integer_vector and integers[0] == 0 and integers[-1] == len(frames)
    if not spans_frames or np.any(np.diff(integers) < 1):
        raise ValueError(f"{name} must be integers that increase from 0 to the {len(frames)} frames.")
    return integers
