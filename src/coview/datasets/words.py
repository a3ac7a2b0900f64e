"""Word vectors of two languages, a dictionary between them, and human ratings of similarity."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coview.datasets.archives import (
    find_unique_file,
    read_arrays,
    resolve_data_directory,
    validate_finite_matrix,
)
from coview.datasets.word_vectors import WordVectors, iter_numbered_lines, read_word_vectors

PHRASE_FILE = "phrase_similarities.txt"
PHRASE_TYPES = {"AN": "adjectivenouns", "VN": "verbobjects"}
SIMILARITY_FILES = {"SimLex-999": "EN-SIMLEX-999.txt", "WordSim-353": "EN-WS-353-ALL.txt"}
_MIN_COVERAGE = 0.5


class Ratings(NamedTuple):
    """Human similarity ratings of pairs of phrases or words.

    Attributes:
        word_indices: Vocabulary indices, shaped (pairs, 2 sides, words per side).
        group_ids: Per pair, the group of pairs that the same participants rated.
        pair_indices: Per rating, the index of the rated pair.
        rating_values: Per rating, its value.
    """

    word_indices: np.ndarray
    group_ids: np.ndarray
    pair_indices: np.ndarray
    rating_values: np.ndarray


class RatingRecord(NamedTuple):
    """One rating of the first half of `words` against the second half."""

    words: tuple[str, ...]
    rating: float
    group: str = ""


@dataclass(frozen=True)
class WordData:
    """Everything that the word experiment reads.

    Attributes:
        source: The language whose vectors are improved and rated.
        target: The other language.
        pairs: Translations, as a row of `source` and a row of `target` each.
        ratings: Those of "AN", "VN", "SimLex-999" and "WordSim-353" that are present and of which the
            source vocabulary covers at least half the pairs.
        missing_words: The out-of-vocabulary words of each input list. Their pairs are excluded.
    """

    source: WordVectors
    target: WordVectors
    pairs: np.ndarray
    ratings: dict[str, Ratings]
    missing_words: dict[str, list[str]]

    @property
    def unused_ratings(self) -> list[str]:
        """The rating sets that were skipped for insufficient vocabulary coverage."""
        names = (*PHRASE_TYPES, *SIMILARITY_FILES)
        return [name for name in names if name in self.missing_words and name not in self.ratings]


def read_words(
    data_dir: str | Path | None = None,
    *,
    source: str | Path | None = None,
    target: str | Path | None = None,
    dictionary: str | Path | None = None,
) -> WordData:
    """Read vectors and translations from three text files or from a directory's `.npz` file.

    Args:
        data_dir: A directory, or the parent of one called `words`, with any of the rating files. Without
            the three text files it must also hold one `.npz` file of `en_words`, `en_vectors`,
            `de_words`, `de_vectors` and `pairs`.
        source: Text vectors of the language to improve.
        target: Text vectors of the other language.
        dictionary: A source word and a target word on each line.
    """
    directory = None if data_dir is None else resolve_data_directory(data_dir, "words")
    rating_sets = {} if directory is None else _read_rating_files(directory)
    missing: dict[str, list[str]] = {}
    if source is not None and target is not None and dictionary is not None:
        entries = [fields for _, fields in _read_records(dictionary, 2, "a word and its translation")]
        languages = read_word_vectors(source), read_word_vectors(target)
        columns = []
        for side, name in enumerate(("source", "target")):
            words = [entry[side] for entry in entries]
            rows, missing[f"dictionary ({name})"] = _look_up_words(languages[side], words)
            columns.append(rows)
        pairs = np.column_stack(columns)
        pairs = pairs[(pairs >= 0).all(axis=1)]
        if not len(pairs):
            raise ValueError(f"No pair of {dictionary} has vectors; its columns must be source, then target.")
    elif directory is not None and source is None and target is None and dictionary is None:
        languages, pairs = _read_archive(directory)
    else:
        raise ValueError("Give --data-dir, or all three of --source, --target and --dictionary.")
    ratings = {}
    for name, records in rating_sets.items():
        covered, missing[name] = index_ratings(records, languages[0])
        if len(covered.rating_values) >= _MIN_COVERAGE * len(records):
            ratings[name] = covered
    missing = {name: words for name, words in missing.items() if words}
    return WordData(*languages, np.unique(pairs, axis=0), ratings, missing)


def read_phrase_ratings(path: str | Path, phrase_type: str) -> list[RatingRecord]:
    """Read the ratings of one type, such as "verbobjects", in the file of Mitchell and Lapata (2010)."""
    records = _read_records(path, 8, "participant, type, group, four words and a rating")
    return [
        RatingRecord(tuple(fields[3:7]), _parse_rating(path, number, fields[7]), fields[2])
        for number, fields in records
        if fields[1] == phrase_type
    ]


def read_word_ratings(path: str | Path) -> list[RatingRecord]:
    """Read a file with two words and a number on each line."""
    records = _read_records(path, 3, "two words and a rating")
    return [
        RatingRecord(tuple(fields[:2]), _parse_rating(path, number, fields[2])) for number, fields in records
    ]


def index_ratings(records: Sequence[RatingRecord], vocabulary: WordVectors) -> tuple[Ratings, list[str]]:
    """Return the ratings whose words all have vectors, and the out-of-vocabulary words."""
    rows, missing = _look_up_words(vocabulary, [word for record in records for word in record.words])
    rows = rows.reshape(len(records), -1)
    groups = np.unique([record.group for record in records], return_inverse=True)[1]
    mask = (rows >= 0).all(axis=1)
    pairs, pair_indices = np.unique(np.c_[groups, rows][mask], axis=0, return_inverse=True)
    word_indices = pairs[:, 1:].reshape(len(pairs), 2, rows.shape[1] // 2)
    values = np.array([record.rating for record in records])[mask]
    return Ratings(word_indices, pairs[:, 0], pair_indices.ravel(), values), missing


def _read_rating_files(directory: Path) -> dict[str, list[RatingRecord]]:
    ratings = {}
    if (directory / PHRASE_FILE).is_file():
        ratings = {
            name: read_phrase_ratings(directory / PHRASE_FILE, kind) for name, kind in PHRASE_TYPES.items()
        }
    for name, file in SIMILARITY_FILES.items():
        if (directory / file).is_file():
            ratings[name] = read_word_ratings(directory / file)
    return {name: records for name, records in ratings.items() if records}


def _read_archive(directory: Path) -> tuple[tuple[WordVectors, WordVectors], np.ndarray]:
    path = find_unique_file(directory, "*.npz")
    if path is None:
        raise FileNotFoundError(
            f"{directory} holds no .npz file; pass text files as --source, --target and --dictionary."
        )
    arrays = read_arrays(path, ("en_words", "en_vectors", "de_words", "de_vectors", "pairs"))
    languages = []
    for language in ("en", "de"):
        words = arrays[f"{language}_words"]
        vectors = validate_finite_matrix(path, f"{language}_vectors", arrays[f"{language}_vectors"])
        if words.shape != (len(vectors),):
            raise ValueError(f"{path} has {words.size} {language}_words for {len(vectors)} vectors.")
        languages.append(WordVectors(words.astype(str).tolist(), vectors))
    pairs = arrays["pairs"]
    sizes = [len(vocabulary.words) for vocabulary in languages]
    if pairs.shape[1:] != (2,) or pairs.dtype.kind not in "iu" or np.any((pairs < 0) | (pairs >= sizes)):
        raise ValueError(f"pairs in {path} must be two columns of indices, below {sizes[0]} and {sizes[1]}.")
    return (languages[0], languages[1]), pairs.astype(np.intp)


def _look_up_words(vocabulary: WordVectors, words: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    rows = vocabulary.find_indices(words)
    return rows, sorted({word for word, row in zip(words, rows, strict=True) if row < 0})


def _read_records(path: str | Path, n_fields: int, expected: str) -> list[tuple[int, list[str]]]:
    records = []
    for number, line in iter_numbered_lines(path):
        fields = [field.strip(" ") for field in line.split("\t" if "\t" in line else " ") if field]
        if len(fields) != n_fields:
            raise ValueError(f"Line {number} of {path} must hold {expected}, with tabs or spaces between.")
        records.append((number, fields))
    return records


def _parse_rating(path: str | Path, number: int, text: str) -> float:
    try:
        rating = float(text)
    except ValueError:
        rating = np.nan
    if not np.isfinite(rating):
        raise ValueError(f"Line {number} of {path} must end with a rating, not {text!r}.")
    return rating
