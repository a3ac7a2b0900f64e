import numpy as np
import pytest
from scipy.stats import zscore

from coview.datasets.frames import normalise_speakers


def test_normalise_speakers_standardizes_per_speaker():
    frames = np.c_[np.random.default_rng(0).normal(1e4, 3, (30, 2)), np.full(30, 0.1)]
    original = frames.copy()
    normalized = normalise_speakers(frames, [0, 10, 22, 30], ["ann", "bo", "ann"])
    for rows in (np.r_[0:10, 22:30], np.r_[10:22]):
        np.testing.assert_allclose(normalized[rows, :2], zscore(frames[rows, :2]), atol=1e-5)
    assert not normalized[:, 2].any()
    np.testing.assert_array_equal(frames, original)


@pytest.mark.parametrize("offsets", [[1, 6], [0, 5], [0, 3, 3, 6], [0, 2.5, 6], [0], [[0, 6]]])
def test_offsets_must_cover_the_frames(offsets):
    with pytest.raises(ValueError, match="increase from 0 to the 6 frames"):
        normalise_speakers(np.zeros((6, 2)), offsets, ["ann"])


def test_speaker_count_must_match_utterance_count():
    with pytest.raises(ValueError, match="2 utterances and 1 speaker"):
        normalise_speakers(np.zeros((6, 2)), [0, 3, 6], ["ann"])
