"""A phone recogniser of three-state monophone GMM-HMMs, and its error counts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from coview.datasets.frames import check_offsets
from coview.datasets.speech import Labelling
from coview.experiments.speech import viterbi
from coview.experiments.speech.mixtures import (
    GaussianMixtures,
    compute_log_densities,
    compute_sufficient_stats,
)
from coview.experiments.speech.viterbi import STATES_PER_PHONE, PhoneBigram

_BATCH_UTTERANCES = 256
_EM_STEPS_PER_ALIGNMENT = 3


class Weights(NamedTuple):
    """The log-score that each decoded phone costs, and the factor on the phone bigram (0: a phone loop)."""

    insertion_penalty: float = 0.0
    bigram_weight: float = 0.0


class ErrorCounts(NamedTuple):
    """Edits between the decoded and the true transcripts, and frames decoded as the wrong phone."""

    edit_count: int
    phone_count: int
    frame_error_count: int
    frame_count: int

    @property
    def phone_error(self) -> float:
        """Substitutions, deletions and insertions per 100 true phones."""
        return 100 * self.edit_count / self.phone_count

    @property
    def frame_error(self) -> float:
        """The percentage of misclassified frames."""
        return 100 * self.frame_error_count / self.frame_count


def count_errors(truth: Labelling, decoded: Labelling) -> ErrorCounts:
    """Compare two labellings of the same utterances."""
    pairs = zip(truth.transcripts(), decoded.transcripts(), strict=True)
    edits = sum(
        Levenshtein.distance(reference.tolist(), hypothesis.tolist()) for reference, hypothesis in pairs
    )
    frame_errors = int((truth.phone != decoded.phone).sum())
    return ErrorCounts(edits, int(truth.is_phone_start.sum()), frame_errors, len(truth.phone))


@dataclass(frozen=True)
class Recogniser:
    """Three left-to-right states for each phone that the training set holds. Build it with `train`.

    Attributes:
        phones: The labels, in the order of their models.
        feature_mean: Subtracted from every frame.
        feature_std: Divides every centred frame.
        mixtures: The states' densities over those standardised frames.
        self_loop_probabilities: Per state, the probability of staying for another frame.
        bigram: Log-probabilities (previous, next); the last row and column are the utterance boundary.
    """

    phones: np.ndarray
    feature_mean: np.ndarray
    feature_std: np.ndarray
    mixtures: GaussianMixtures
    self_loop_probabilities: np.ndarray
    bigram: np.ndarray

    @classmethod
    def train(
        cls,
        frames: np.ndarray,
        labels: Labelling,
        *,
        n_gaussians: int = 4,
        exponents: np.ndarray | float = 1.0,
    ) -> "Recogniser":
        """Train from labelled frames, re-aligning to the transcripts each time the mixtures grow.

        The labels' boundaries only initialise the alignment: each phone's frames are split into thirds.

        Args:
            frames: The features, (frames, columns).
            labels: Their phones and utterances.
            n_gaussians: Gaussians per state, a power of two.
            exponents: Each column's stream weight: the power to which its density is raised.
        """
        if n_gaussians < 1 or n_gaussians.bit_count() != 1:
            raise ValueError(f"n_gaussians must be a power of two, not {n_gaussians}.")
        check_offsets(labels.offsets, frames)
        phones, phone_indices = np.unique(labels.phone, return_inverse=True)
        transcripts = labels._replace(phone=phone_indices).transcripts()
        n_states = STATES_PER_PHONE * len(phones)
        phone_states = np.arange(n_states).reshape(-1, STATES_PER_PHONE)
        chains = [phone_states[transcript].ravel() for transcript in transcripts]
        mean = frames.mean(axis=0, dtype=np.float64)
        std = frames.std(axis=0, dtype=np.float64)
        std[std == 0] = 1
        stats = compute_sufficient_stats((frames - mean) / std)
        states = STATES_PER_PHONE * phone_indices + _compute_uniform_alignment(labels.is_phone_start)
        visits = np.bincount(np.concatenate(chains), minlength=n_states)
        shape = (1, n_states, frames.shape[1])
        standard_normal = GaussianMixtures(np.ones(shape[:2]), np.zeros(shape), np.ones(shape), exponents)
        mixtures = standard_normal.run_em_step(stats, states)
        bigram = _estimate_bigram(transcripts, len(phones))
        model = cls(phones, mean, std, mixtures, _estimate_self_loops(states, visits), bigram)
        for doublings in range(n_gaussians.bit_length()):
            states = model._realign_states(stats, labels.offsets, chains, states)
            mixtures = mixtures.split_components() if doublings else mixtures
            for _ in range(_EM_STEPS_PER_ALIGNMENT if doublings else 1):
                mixtures = mixtures.run_em_step(stats, states)
            self_loops = _estimate_self_loops(states, visits)
            model = replace(model, mixtures=mixtures, self_loop_probabilities=self_loops)
        return model

    def decode(self, frames: np.ndarray, offsets: np.ndarray, weights: Weights) -> Labelling:
        """Return the most likely phones of each utterance."""
        return self.decode_grid(frames, offsets, [weights])[0]

    def decode_grid(
        self, frames: np.ndarray, offsets: np.ndarray, grid: Sequence[Weights]
    ) -> list[Labelling]:
        """Run `decode` with each entry of `grid`, computing the emission scores once."""
        offsets = check_offsets(offsets, frames)
        paths = np.empty((len(grid), len(frames)), np.intp)
        stay, leave = self._compute_log_transitions()
        for _, rows, batch_offsets in _iter_utterance_batches(offsets):
            standardized = (frames[rows] - self.feature_mean) / self.feature_std
            emissions = self.mixtures.compute_log_likelihoods(standardized)
            for path, weights in zip(paths, grid, strict=True):
                bigram = self._make_phone_bigram(weights)
                path[rows] = viterbi.decode_states(emissions, batch_offsets, stay, leave, bigram)
        # A phone that follows itself shows only as a step back to its first state.
        repeats = np.cumsum(np.diff(paths, prepend=0) < 0, axis=1)
        return [
            Labelling.from_frames(self.phones[path // STATES_PER_PHONE], offsets, segment)
            for path, segment in zip(paths, repeats, strict=True)
        ]

    def _compute_log_transitions(self) -> tuple[np.ndarray, np.ndarray]:
        return np.log(self.self_loop_probabilities), np.log1p(-self.self_loop_probabilities)

    def _make_phone_bigram(self, weights: Weights) -> PhoneBigram:
        scores = weights.bigram_weight * self.bigram
        entries = scores[:, :-1] - weights.insertion_penalty
        transitions = entries[:-1] if weights.bigram_weight else entries[:1]
        return PhoneBigram(entries[-1], transitions, scores[:-1, -1])

    def _realign_states(
        self, stats: np.ndarray, offsets: np.ndarray, chains: list[np.ndarray], states: np.ndarray
    ) -> np.ndarray:
        coefficients = self.mixtures.compute_coefficients()
        stay, leave = self._compute_log_transitions()
        aligned = states.copy()
        for utterances, rows, batch_offsets in _iter_utterance_batches(offsets):
            sizes = np.array([len(chain) for chain in chains[utterances]])
            lengths = np.diff(batch_offsets)
            padded = np.zeros((len(sizes), sizes.max()), np.intp)
            emissions = np.zeros((batch_offsets[-1], sizes.max()), np.float32)
            for index, chain in enumerate(chains[utterances]):
                frames = slice(batch_offsets[index], batch_offsets[index + 1])
                unique_states, inverse = np.unique(chain, return_inverse=True)
                scores = compute_log_densities(stats[rows][frames], coefficients[:, unique_states])
                padded[index, : len(chain)] = chain
                emissions[frames, : len(chain)] = scores[:, inverse]
            path = viterbi.align_states(emissions, batch_offsets, stay[padded], leave[padded], sizes)
            utterance_indices = np.repeat(np.arange(len(sizes)), lengths)
            # An utterance with fewer frames than states cannot be aligned, and keeps its labels' boundaries.
            can_align = (sizes <= lengths)[utterance_indices]
            aligned[rows] = np.where(can_align, padded[utterance_indices, path], states[rows])
        return aligned


def _iter_utterance_batches(offsets: np.ndarray) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Yield each batch's utterance slice, frame slice, and offsets relative to its first frame."""
    for first in range(0, len(offsets) - 1, _BATCH_UTTERANCES):
        batch_offsets = offsets[first : first + _BATCH_UTTERANCES + 1]
        frames = slice(batch_offsets[0], batch_offsets[-1])
        yield slice(first, first + _BATCH_UTTERANCES), frames, batch_offsets - batch_offsets[0]


def _compute_uniform_alignment(is_start: np.ndarray) -> np.ndarray:
    starts = np.flatnonzero(is_start)
    segment = np.cumsum(is_start) - 1
    lengths = np.diff(starts, append=len(is_start))
    return STATES_PER_PHONE * (np.arange(len(is_start)) - starts[segment]) // lengths[segment]


def _estimate_self_loops(states: np.ndarray, visits: np.ndarray) -> np.ndarray:
    stays = np.maximum(np.bincount(states, minlength=len(visits)) - visits, 0)
    return (stays + 1) / (stays + visits + 2)


def _estimate_bigram(transcripts: list[np.ndarray], n_phones: int) -> np.ndarray:
    """Witten-Bell estimates: a phone with many different successors gives the unigram more weight."""
    text = np.concatenate([[n_phones], *(np.r_[transcript, n_phones] for transcript in transcripts)])
    counts = np.zeros((n_phones + 1, n_phones + 1))
    np.add.at(counts, (text[:-1], text[1:]), 1)
    smoothed = counts + np.count_nonzero(counts, axis=1, keepdims=True) * counts.sum(axis=0) / counts.sum()
    return np.log(smoothed / smoothed.sum(axis=1, keepdims=True))
