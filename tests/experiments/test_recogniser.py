from itertools import combinations, pairwise, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

from coview.datasets.speech import Labelling
from coview.experiments.speech import viterbi
from coview.experiments.speech.mixtures import GaussianMixtures
from coview.experiments.speech.recogniser import Recogniser, Weights, count_errors

seeds = st.integers(0, 2**32 - 1)


def iter_alignments(n_frames, chain):
    for cuts in combinations(range(1, n_frames), len(chain) - 1):
        yield np.diff([0, *cuts, n_frames])


def compute_path_score(emissions, chain, durations, stay, leave):
    states = np.repeat(chain, durations)
    transition_scores = (durations - 1) * stay[chain] + leave[chain]
    return emissions[np.arange(len(states)), states].sum() + transition_scores.sum()


def compute_reference_densities(mixtures, frames):
    n_gaussians, n_states = mixtures.weights.shape
    terms = [
        [
            multivariate_normal(mixtures.means[g, s], np.diag(mixtures.variances[g, s])).logpdf(frames)
            for s in range(n_states)
        ]
        for g in range(n_gaussians)
    ]
    return logsumexp(np.array(terms) + np.log(mixtures.weights)[..., None], axis=0).T


def decode_by_brute_force(model, frames, weights):
    emissions = compute_reference_densities(model.mixtures, frames)
    stay = np.log(model.self_loop_probabilities)
    leave = np.log(1 - model.self_loop_probabilities)
    boundary = len(model.phones)
    scored = []
    for length in range(1, len(frames) // 3 + 1):
        for phones in product(range(boundary), repeat=length):
            prior = sum(model.bigram[pair] for pair in pairwise([boundary, *phones, boundary]))
            prior = weights.bigram_weight * prior - weights.insertion_penalty * length
            chain = np.array([3 * phone + state for phone in phones for state in range(3)])
            for durations in iter_alignments(len(frames), chain):
                score = prior + compute_path_score(emissions, chain, durations, stay, leave)
                scored.append((score, list(phones), np.repeat(chain // 3, durations).tolist()))
    return max(scored)[1:]


def make_random_recognizer(rng, n_phones):
    shape = (2, 3 * n_phones, 2)
    mixtures = GaussianMixtures(
        rng.dirichlet([2, 2], shape[1]).T, rng.normal(size=shape), rng.uniform(0.3, 2, shape)
    )
    bigram = np.log(rng.dirichlet(np.ones(n_phones + 1), n_phones + 1))
    return Recogniser(
        np.arange(n_phones), np.zeros(2), np.ones(2), mixtures, rng.uniform(0.1, 0.9, shape[1]), bigram
    )


@settings(max_examples=30)
@given(seeds, st.integers(1, 3), st.sampled_from([-3.0, 0.0, 2.0]), st.sampled_from([0.0, 1.5]))
def test_decoding_matches_brute_force(seed, n_phones, penalty, bigram_weight):
    rng = np.random.default_rng(seed)
    model, weights = make_random_recognizer(rng, n_phones), Weights(penalty, bigram_weight)
    offsets = np.r_[0, np.cumsum(rng.integers(3, 11, 3))]
    frames = rng.normal(size=(offsets[-1], 2))
    decoded = model.decode(frames, offsets, weights)
    for transcript, (first, last) in zip(decoded.transcripts(), pairwise(offsets), strict=True):
        expected = decode_by_brute_force(model, frames[first:last], weights)
        assert (transcript.tolist(), decoded.phone[first:last].tolist()) == expected


@settings(max_examples=25)
@given(seeds)
def test_alignment_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 7, 4)
    offsets = np.r_[0, np.cumsum(sizes + rng.integers(0, 5, 4))]
    emissions, (stay, leave) = rng.normal(size=(offsets[-1], 6)), rng.normal(size=(2, 4, 6))
    path = viterbi.align_states(emissions, offsets, stay, leave, sizes)
    for index, (first, last) in enumerate(pairwise(offsets)):
        chain = np.arange(sizes[index])
        options = list(iter_alignments(last - first, chain))
        scores = [
            compute_path_score(emissions[first:last], chain, d, stay[index], leave[index]) for d in options
        ]
        np.testing.assert_array_equal(path[first:last], np.repeat(chain, options[np.argmax(scores)]))


def test_densities_match_scipy():
    rng = np.random.default_rng(0)
    mixtures, frames = make_random_recognizer(rng, 3).mixtures, 4 * rng.normal(size=(600, 2))
    np.testing.assert_allclose(
        mixtures.compute_log_likelihoods(frames), compute_reference_densities(mixtures, frames), rtol=1e-5
    )


def test_an_exponent_of_two_counts_a_column_twice():
    rng = np.random.default_rng(0)
    original, frames, columns = make_random_recognizer(rng, 1).mixtures, rng.normal(size=(9, 2)), [0, 1, 1]
    weighted = GaussianMixtures(original.weights, original.means, original.variances, np.array([1, 2]))
    repeated = GaussianMixtures(
        original.weights, original.means[..., columns], original.variances[..., columns]
    )
    expected = compute_reference_densities(repeated, frames[:, columns])
    np.testing.assert_allclose(weighted.compute_log_likelihoods(frames), expected, rtol=1e-5)


def sample_speech(rng, means, n_utterances, transcript=None):
    """Speech from HMMs whose states stay with probability 0.6 and mix the Gaussians `means[:, state]`."""
    transcripts = [
        rng.integers(means.shape[1] // 3, size=6) if transcript is None else transcript
        for _ in range(n_utterances)
    ]
    phones = np.concatenate(transcripts)
    durations = rng.geometric(0.4, (len(phones), 3))
    states = np.repeat((3 * phones[:, None] + np.arange(3)).ravel(), durations.ravel())
    frames = rng.normal(means[rng.integers(len(means), size=len(states)), states])
    offsets = np.r_[0, np.cumsum(durations.reshape(n_utterances, -1).sum(axis=1))]
    segment = np.repeat(np.arange(len(phones)), durations.sum(axis=1))
    return frames, Labelling.from_frames(states // 3, offsets, segment), transcripts


def test_recovers_the_transcripts_and_parameters_of_known_hmms():
    rng = np.random.default_rng(0)
    means = rng.normal(0, 4, (1, 15, 8)) + rng.normal(0, 1.5, (2, 15, 8))
    frames, labels, _ = sample_speech(rng, means, 300)
    model = Recogniser.train(frames, labels, n_gaussians=2)
    frames, labels, transcripts = sample_speech(rng, means, 40)
    decoded = model.decode(frames, labels.offsets, Weights())
    assert any(a == b for transcript in transcripts for a, b in pairwise(transcript))
    assert [t.tolist() for t in decoded.transcripts()] == [t.tolist() for t in transcripts]
    np.testing.assert_allclose(model.self_loop_probabilities, 0.6, atol=0.06)
    state_means = (model.mixtures.weights[..., None] * model.mixtures.means).sum(axis=0)
    learned = state_means * model.feature_std + model.feature_mean
    np.testing.assert_allclose(learned, means.mean(axis=0), atol=0.3)


def test_realignment_corrects_uniform_boundaries():
    rng = np.random.default_rng(1)
    means = rng.normal(0, 3, (1, 12, 6))
    frames, truth, transcripts = sample_speech(rng, means, 150)
    segment = np.concatenate([6 * np.arange(length) // length for length in np.diff(truth.offsets)])
    utterance_indices = np.repeat(np.arange(150), np.diff(truth.offsets))
    uniform = Labelling.from_frames(np.array(transcripts)[utterance_indices, segment], truth.offsets, segment)
    decoded = Recogniser.train(frames, uniform, n_gaussians=8).decode(frames, truth.offsets, Weights())
    assert count_errors(truth, uniform).frame_error > 15
    assert count_errors(truth, decoded).frame_error < 2


def test_bigram_distinguishes_acoustically_identical_phones():
    rng = np.random.default_rng(2)
    means = rng.normal(0, 4, (1, 12, 6))
    means[:, 9:] = means[:, 3:6]
    frames, labels, _ = sample_speech(rng, means, 60, np.array([0, 1, 2, 3]))
    model = Recogniser.train(frames, labels, n_gaussians=1)
    frames, labels, _ = sample_speech(rng, means, 30, np.array([0, 1, 2, 3]))
    loop, bigram = model.decode_grid(frames, labels.offsets, [Weights(), Weights(0, 2)])
    np.testing.assert_allclose(np.exp(model.bigram).sum(axis=1), 1)
    assert count_errors(labels, loop).phone_error > 10
    assert count_errors(labels, bigram).edit_count == 0


def test_decoding_is_robust_to_scale_short_utterances_and_constant_columns():
    rng = np.random.default_rng(3)
    frames, labels, _ = sample_speech(rng, rng.normal(0, 3, (1, 9, 4)), 30)
    frames = np.vstack([frames, frames[:2]])
    labels = Labelling.from_frames(np.r_[10 * labels.phone, 0, 70], np.r_[labels.offsets, len(frames)])
    original, shifted = (
        Recogniser.train(values, labels).decode(values, labels.offsets, Weights(2))
        for values in (frames, np.c_[frames * [1e-6, 1, 1, 1e5] + 1e3, np.ones(len(frames))])
    )
    assert count_errors(labels, original).frame_error < 5
    assert count_errors(original, shifted).frame_error < 1


def test_errors_are_edits_within_each_utterance():
    offsets = np.array([0, 7, 10])
    truth = Labelling.from_frames(
        np.array([*"kittenn", *"abb"]).view(np.int32), offsets, np.r_[0:6, 5, 0, 1, 1]
    )
    hypothesis = Labelling.from_frames(
        np.array([*"sitting", *"bbb"]).view(np.int32), offsets, np.r_[0:7, 0, 0, 0]
    )
    errors = count_errors(truth, hypothesis)
    assert errors == (3 + 1, 6 + 2, 4, 10)
    assert (errors.phone_error, errors.frame_error) == (50, 40)


def test_n_gaussians_must_be_a_power_of_two():
    labels = Labelling.from_frames(np.zeros(5, int), np.array([0, 5]))
    with pytest.raises(ValueError, match="power of two"):
        Recogniser.train(np.zeros((5, 2)), labels, n_gaussians=3)
