import numpy as np
import pytest
from references import iter_corrupted_archives
from scipy.io import savemat

from coview.datasets.speech import make_speaker_folds, read_speech


def make_frame_arrays(**overrides):
    arrays = {
        "mfcc": np.arange(24, dtype=np.float16).reshape(12, 2),
        "ema": np.arange(36.0).reshape(12, 3),
        "phone": np.array([*"aabb", *"bbbb", *"ccaa"]),
        "segment": np.array([0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1]),
        "offsets": np.array([0, 4, 8, 12]),
        "speaker": np.array(["x", "y", "z"]),
    }
    return {name: values for name, values in (arrays | overrides).items() if values is not None}


@pytest.mark.parametrize(("overrides", "expected_middle"), [({}, [1, 1]), ({"segment": None}, [1])])
def test_transcripts_follow_segments_or_runs(tmp_path, overrides, expected_middle):
    (tmp_path / "speech").mkdir()
    np.savez(tmp_path / "speech" / "corpus.npz", **make_frame_arrays(**overrides))
    corpus = read_speech(tmp_path)
    assert [t.tolist() for t in corpus.labels.transcripts()] == [[0, 1], expected_middle, [2, 0]]
    part = corpus.select_speakers(("z", "x"))
    np.testing.assert_array_equal(part.articulation, np.arange(36).reshape(12, 3)[np.r_[0:4, 8:12]])
    assert [t.tolist() for t in part.labels.transcripts()] == [[0, 1], [2, 0]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ema": None}, "lacks ema"),
        ({"ema": np.zeros((11, 3))}, "ema in .* has 11 frames"),
        ({"ema": np.r_[np.zeros((11, 3)), [[0, np.nan, 0]]]}, "first in row 11"),
        ({"mfcc": np.zeros(12)}, "table of numbers"),
        ({"offsets": np.array([0, 4, 8, 11])}, "offsets"),
        ({"offsets": np.array(list("abcd"))}, "offsets in .*corpus.npz"),
        ({"phone": np.zeros(12, complex)}, "numbers or names"),
        ({"speaker": np.array(["x", "y"])}, "each of the 3 utterances"),
        ({"speaker": np.array(["x", "y", "y"])}, "corpus.npz has 2"),
        ({"speaker": np.array(["x", "y", "z"], object)}, "number and string arrays"),
    ],
)
def test_invalid_corpus_is_rejected(tmp_path, overrides, message):
    np.savez(tmp_path / "corpus.npz", **make_frame_arrays(**overrides))
    with pytest.raises(ValueError, match=message):
        read_speech(tmp_path)


@pytest.mark.parametrize("name", ["corpus.npz", "XRMB_SEQ.mat"])
def test_missing_and_unrecognized_files_are_rejected(tmp_path, name):
    with pytest.raises(FileNotFoundError, match="holds neither"):
        read_speech(tmp_path)
    (tmp_path / name).write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match=name):
        read_speech(tmp_path)


@pytest.mark.parametrize("name", ["corpus.npz", "XRMB_SEQ.mat"])
def test_corrupt_corpus_error_names_the_file(tmp_path, monkeypatch, name):
    # A process for each of hundreds of files would be slow.
    monkeypatch.setattr(
        "coview.datasets.speech.run_in_subprocess", lambda read, *args, **kwargs: read(*args, **kwargs)
    )
    for _ in iter_corrupted_archives(tmp_path / name, make_frame_arrays() | {"MFCCS": np.eye(9)}):
        try:
            read_speech(tmp_path)
        except ValueError as error:
            assert name in str(error)


def test_scipy_crash_becomes_value_error(tmp_path):
    path = tmp_path / "XRMB_SEQ.mat"
    savemat(path, {"MFCCS": np.eye(9)})
    content = bytearray(path.read_bytes())
    content[184] = 0  # The type of the matrix's numbers.
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"XRMB_SEQ.mat is not a MATLAB file.*crashed"):
        read_speech(tmp_path)


@pytest.mark.parametrize("n_speakers", [3, 6, 20])
def test_each_speaker_is_held_out_once(n_speakers):
    folds = make_speaker_folds(np.arange(n_speakers).astype(str))
    test_speakers = [int(name) for fold in folds for name in fold.test.decoded_speakers]
    assert sorted(test_speakers) == list(range(n_speakers))
    for tuning, test in folds:
        used_speakers = {*test.feature_speakers, *test.recognizer_speakers, *sum(tuning, ())}
        assert not set(test.decoded_speakers) & used_speakers
        assert not set(tuning.decoded_speakers) & {*tuning.feature_speakers, *tuning.recognizer_speakers}


def test_xrmb_layout_and_folds(tmp_path):
    lengths = 2 + np.arange(2357) % 3
    utterance = np.repeat(np.arange(2357.0), lengths)[:, None]
    arrays = {"MFCCS": utterance * np.ones(39), "ARTICS": -utterance * np.ones(16), "LABELS": utterance % 39}
    savemat(tmp_path / "XRMB_SEQ.mat", arrays | {"LENGTHS": lengths[:, None].astype(np.uint16)})
    corpus = read_speech(tmp_path)

    def get_utterance_indices(speakers):
        return np.unique(corpus.select_speakers(speakers).audio).tolist()

    blocks = [list(range(start, min(start + 104, 2357))) for start in range(1736, 2357, 104)]
    assert len(corpus.folds) == 6
    for index, (tuning, test) in enumerate(corpus.folds):
        assert get_utterance_indices(test.feature_speakers) == list(range(1500))
        assert get_utterance_indices(test.validation_speakers) == list(range(1500, 1736))
        test_block, tuning_block = blocks[index], blocks[(index + 1) % 6]
        assert get_utterance_indices(test.decoded_speakers) == test_block
        assert get_utterance_indices(tuning.decoded_speakers) == tuning_block
        training_blocks = get_utterance_indices(test.recognizer_speakers)
        assert sorted(training_blocks + test_block + tuning_block) == list(range(1736, 2357))
    assert [t.tolist() for t in corpus.labels.transcripts()] == [[n % 39] for n in range(2357)]

    savemat(tmp_path / "XRMB_SEQ.mat", arrays | {"LENGTHS": lengths[:9, None]})
    with pytest.raises(ValueError, match="9 utterances"):
        read_speech(tmp_path)
