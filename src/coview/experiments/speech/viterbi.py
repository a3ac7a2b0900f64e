"""Viterbi search through left-to-right phone models, for many utterances at once.

Every array holds natural logarithms. The states of phone `p` are `3p`, `3p + 1` and `3p + 2`. At each frame
a path stays in its state or leaves for the next, and it ends by leaving a phone's last state.
"""

from typing import NamedTuple

import numpy as np

STATES_PER_PHONE = 3
_FIRST_STATES = slice(0, None, STATES_PER_PHONE)
_LAST_STATES = slice(STATES_PER_PHONE - 1, None, STATES_PER_PHONE)


class PhoneBigram(NamedTuple):
    """The score of starting with each phone, of each phone after another, and of ending with each.

    `transition_scores` is (previous, next), or has a single row where the previous phone makes no difference.
    """

    start_scores: np.ndarray
    transition_scores: np.ndarray
    end_scores: np.ndarray


def decode_states(
    emissions: np.ndarray, offsets: np.ndarray, stay: np.ndarray, leave: np.ndarray, bigram: PhoneBigram
) -> np.ndarray:
    """Return the state of each frame on its utterance's best path through any sequence of phones.

    Args:
        emissions: The log-likelihood of each frame in each state, (frames, states).
        offsets: Where each utterance starts, and where the last one ends.
        stay: Per state, the score of staying in it.
        leave: Per state, the score of leaving it.
        bigram: The scores of phone transitions.
    """
    start, end = np.full((2, len(stay)), -np.inf)
    start[_FIRST_STATES] = bigram.start_scores
    end[_LAST_STATES] = bigram.end_scores
    return _find_best_paths(emissions, offsets, (stay, leave, start, end), bigram.transition_scores)


def align_states(
    emissions: np.ndarray, offsets: np.ndarray, stay: np.ndarray, leave: np.ndarray, n_states: np.ndarray
) -> np.ndarray:
    """Forced alignment: return each frame's position on the best path through its utterance's state chain.

    Args:
        emissions: The log-likelihood of each frame at each position of its chain, (frames, longest chain).
        offsets: Where each utterance starts, and where the last one ends.
        stay: The score of staying at each position, (utterances, longest chain).
        leave: The score of leaving it, in the same shape.
        n_states: The length of each chain, which must not exceed its utterance's.
    """
    start, end = np.full((2, *stay.shape), -np.inf)
    start[:, 0] = end[np.arange(len(end)), n_states - 1] = 0
    return _find_best_paths(emissions, offsets, (stay, leave, start, end), None)


def _find_best_paths(
    emissions: np.ndarray,
    offsets: np.ndarray,
    weights: tuple[np.ndarray, ...],
    transitions: np.ndarray | None,
) -> np.ndarray:
    # With the longest utterance first, those still active at any time are a leading slice.
    order = np.argsort(-np.diff(offsets), kind="stable")
    starts = offsets[order]
    lengths = np.diff(offsets)[order]
    active_counts = np.searchsorted(-lengths, -np.arange(lengths[0]))
    shape = (len(order), emissions.shape[1])
    stay, leave, start, end = (np.broadcast_to(values, shape)[order] for values in weights)

    scores = start + emissions[starts]
    arriving = np.full(shape, -np.inf)
    moves, predecessors = [], []
    for time, count in enumerate(active_counts[1:], start=1):
        leaving = scores[:count] + leave[:count]
        staying = scores[:count] + stay[:count]
        arriving[:count, 1:] = leaving[:, :-1]
        if transitions is not None:
            arriving[:count, _FIRST_STATES], previous = _find_best_predecessors(
                leaving[:, _LAST_STATES], transitions
            )
            predecessors.append(previous)
        moves.append(arriving[:count] > staying)
        np.add(np.maximum(arriving[:count], staying), emissions[starts[:count] + time], out=scores[:count])

    totals = scores + leave + end
    # An utterance shorter than one phone has no complete path; it gets its best partial path.
    state = np.where(np.isfinite(totals.max(axis=1)), totals.argmax(axis=1), scores.argmax(axis=1))
    path = np.empty(len(emissions), np.intp)
    for time in range(len(active_counts) - 1, 0, -1):
        rows = np.arange(active_counts[time])
        current = state[rows]
        path[starts[rows] + time] = current
        source = current - 1
        if transitions is not None:
            phone, position = np.divmod(current, STATES_PER_PHONE)
            previous_phone = predecessors[time - 1][rows, phone if len(transitions) > 1 else 0].astype(
                np.intp
            )
            source = np.where(position == 0, STATES_PER_PHONE * (previous_phone + 1) - 1, source)
        state[rows] = np.where(moves[time - 1][rows, current], source, current)
    path[starts] = state
    return path


def _find_best_predecessors(exits: np.ndarray, transitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Per utterance and next phone, the best score on entry and the phone that it comes from."""
    if len(transitions) == 1:
        return exits.max(axis=1, keepdims=True) + transitions, exits.argmax(axis=1, keepdims=True)
    entries = exits[:, None, :] + np.ascontiguousarray(transitions.T)
    previous = entries.argmax(axis=2, keepdims=True)
    return np.take_along_axis(entries, previous, axis=2)[..., 0], previous[..., 0].astype(np.int16)
