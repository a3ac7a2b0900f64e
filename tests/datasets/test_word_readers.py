import gzip

import numpy as np
import pytest

from coview.datasets.word_vectors import WordVectors, read_word_vectors, write_word_vectors
from coview.datasets.words import read_words

LAYOUTS = {
    "word2vec.txt": '3 2\nfür 1 -2.5\n"a 3e-2 4\nnull 5 6\n',
    "glove.txt": 'für 1 -2.5\n"a 3e-2 4\nnull 5 6',
    "fasttext.vec": '3 2\nfür 1 -2.5 \n"a 3e-2 4 \nnull 5 6 \n',
    "windows.txt": '\ufeff3 2\r\nfür 1 -2.5\r\n"a 3e-2 4\r\nnull 5 6\r\n\r\n',
    "packed.vec.gz": '3 2\nfür 1 -2.5\n"a 3e-2 4\nnull 5 6\n',
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_text_vectors(tmp_path, name):
    contents = LAYOUTS[name].encode()
    (tmp_path / name).write_bytes(gzip.compress(contents) if name.endswith("gz") else contents)
    vocabulary = read_word_vectors(tmp_path / name)
    assert vocabulary.words == ["für", '"a', "null"]
    np.testing.assert_array_equal(vocabulary.vectors, np.float32([[1, -2.5], [0.03, 4], [5, 6]]))


def test_words_with_spaces_case_and_repeats(tmp_path):
    (tmp_path / "v.txt").write_text("a 1 2\n. . . 3 4\n\xa0 5 6\nA 7 8\na 9 0\nb 1 1\n", "utf-8")
    vocabulary = read_word_vectors(tmp_path / "v.txt")
    assert vocabulary.find_indices([". . .", "\xa0", "A", "a", "B", "c"]).tolist() == [1, 2, 3, 0, 5, -1]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "holds no vectors"),
        (b"a 1 2\nb 1\n", "Line 2 .* has 1 numbers, not 2"),
        (b"a 1 2\nb 0.5 1 2\n", "Line 2 .* has 3 numbers, not 2"),
        (b"a 1 2\n\nb 1 x\n", "Line 3 .* finite numbers"),
        (b"a 1 nan\n", "Line 1 .* finite numbers"),
        (b"5 2\na 1 2\n", "declares 5 words, but 1"),
        (b"1 2\na \x00\x00\x80\xbf\x00\x00\x80\xbf", "binary formats"),
    ],
)
def test_invalid_vectors_are_rejected(tmp_path, contents, message):
    (tmp_path / "v.txt").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        read_word_vectors(tmp_path / "v.txt")


def test_written_vectors_are_exact_across_blocks(tmp_path):
    words = ["new york", '"', *map(str, range(20_001))]
    vectors = np.random.default_rng(0).normal(size=(len(words), 3)).astype(np.float32)
    write_word_vectors(tmp_path / "v.txt", WordVectors(words, vectors), lambda block: block[:, :2] * 1e-8)
    header, *lines = (line.split(" ") for line in (tmp_path / "v.txt").read_text().splitlines())
    assert header == ["20003", "2"]
    assert [line[0] for line in lines] == ["new_york", *words[1:]]
    np.testing.assert_array_equal(np.float32([line[1:] for line in lines]), vectors[:, :2] * 1e-8)
    np.testing.assert_array_equal(read_word_vectors(tmp_path / "v.txt").vectors, vectors[:, :2] * 1e-8)


@pytest.fixture
def files(tmp_path):
    paths = {name: tmp_path / f"{name}.txt" for name in ("source", "target", "dictionary")}
    paths["source"].write_text("cat 1 0\ndog 0 1\nold 1 1\n")
    paths["target"].write_text("chien 1 2 3\nchat 3 2 1\n")
    paths["dictionary"].write_text("cat chat\nDog\tchien\ncat  chat\nbird\tun oiseau\nold vieux\n")
    return paths


def test_out_of_vocabulary_words_are_reported(tmp_path, files):
    (tmp_path / "EN-SIMLEX-999.txt").write_text("Cat\tdog\t4.5\r\nold\tnew\t1\r\n")
    (tmp_path / "EN-WS-353-ALL.txt").write_text("sun\tmoon\t4\n")
    (tmp_path / "phrase_similarities.txt").write_text(
        "participant type ver a b c d rating\n"
        "p1 adjectivenouns 2 old cat old dog 5\np2 adjectivenouns 2 old cat old dog 3\n"
        "p3 adjectivenouns 0 old dog cat cat 1\np1 compoundnouns 0 cat food dog food 7\n"
    )
    data = read_words(tmp_path, **files)
    assert data.pairs.tolist() == [[0, 1], [1, 0]]
    assert data.missing_words == {
        "dictionary (source)": ["bird"],
        "dictionary (target)": ["un oiseau", "vieux"],
        "SimLex-999": ["new"],
        "WordSim-353": ["moon", "sun"],
    }
    assert list(data.ratings) == ["AN", "SimLex-999"]
    assert data.unused_ratings == ["WordSim-353"]
    ratings = data.ratings["AN"]
    assert ratings.word_indices[ratings.pair_indices].tolist() == [[[2, 0], [2, 1]]] * 2 + [[[2, 1], [0, 0]]]
    assert ratings.group_ids[ratings.pair_indices].tolist() == [1, 1, 0]
    assert ratings.rating_values.tolist() == [5, 3, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [("chat cat\n", "source, then target"), ("", "No pair"), ("cat chat\na b c\n", "Line 2")],
)
def test_invalid_dictionary_is_rejected(files, text, message):
    files["dictionary"].write_text(text)
    with pytest.raises(ValueError, match=message):
        read_words(**files)


def test_npz_layout(tmp_path):
    with pytest.raises(FileNotFoundError, match="--source"):
        read_words(tmp_path)
    with pytest.raises(ValueError, match="all three"):
        read_words(tmp_path, source="en.vec")
    arrays = {
        "en_words": ["a", "b"],
        "en_vectors": np.eye(2),
        "de_words": ["x"],
        "de_vectors": np.ones((1, 3)),
    }
    np.savez(tmp_path / "words.npz", **arrays, pairs=[[1, 0]])
    data = read_words(tmp_path)
    assert (data.source.words, data.target.words, data.pairs.tolist()) == (["a", "b"], ["x"], [[1, 0]])
    np.savez(tmp_path / "words.npz", **arrays, pairs=[[0, 1]])
    with pytest.raises(ValueError, match="below 2 and 1"):
        read_words(tmp_path)


def test_truncated_utf8_word_does_not_affect_other_words(tmp_path):
    path = tmp_path / "v.txt"
    path.write_bytes("süß 1 2\n".encode() + b"caf\xc3 3 4\n")
    vocabulary = read_word_vectors(path)
    assert (vocabulary.words, vocabulary.vectors.tolist()) == (["süß", "caf\ufffd"], [[1, 2], [3, 4]])
    path.write_bytes("süß 1 2\n".encode("cp1252") * 20)
    with pytest.raises(ValueError, match="UTF-8"):
        read_word_vectors(path)
