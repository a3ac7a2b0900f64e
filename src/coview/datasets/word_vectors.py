"""Word vectors in the text format that word2vec, GloVe and fastText share."""

import gzip
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import numpy as np
import polars as pl

from coview.runtime.atomic import write_atomically

_BLOCK_WORDS = 20_000
_NOT_TEXT_MESSAGE = "is not a complete UTF-8 text file; binary formats are not read"


@dataclass(frozen=True)
class WordVectors:
    """A vocabulary and one row of `vectors` per word."""

    words: list[str]
    vectors: np.ndarray

    def find_indices(self, words: Sequence[str]) -> np.ndarray:
        """Return each word's row index, falling back to its lower case; -1 if it is out of vocabulary."""
        index = self._word_to_index
        return np.array([index.get(word, index.get(word.lower(), -1)) for word in words], np.intp)

    @cached_property
    def _word_to_index(self) -> dict[str, int]:
        # Reversed, so that a repeated word keeps its first, most frequent, row.
        return {word: row for row, word in reversed(list(enumerate(self.words)))}


def read_word_vectors(path: str | Path) -> WordVectors:
    """Read lines of a word and its numbers, with or without word2vec's header; `.gz` is decompressed.

    word2vec truncates long words at a byte limit, even inside a character, which then reads as U+FFFD.
    """
    lines = iter_numbered_lines(path, errors="replace")
    first = next(lines, (1, ""))
    fields = first[1].split(" ")
    if len(fields) == 2 and all(field.isdecimal() for field in fields):
        expected_count, width = int(fields[0]), int(fields[1])
    else:
        expected_count = None
        width = len(fields) - 1
        lines = chain([first], lines)
    words: list[str] = []
    blocks = []
    while width and (block := list(islice(lines, _BLOCK_WORDS))):
        names, numbers = zip(*(_split_line(path, *line, width) for line in block), strict=True)
        vectors = _parse_numbers(numbers, width)
        invalid = np.flatnonzero(~np.isfinite(vectors).all(axis=1))
        if len(invalid):
            raise ValueError(f"Line {block[invalid[0]][0]} of {path} must hold only finite numbers.")
        words += names
        blocks.append(vectors)
    if not words:
        raise ValueError(f"{path} holds no vectors; expected a word and space-separated numbers per line.")
    if sum("\ufffd" in word for word in words) > max(10, len(words) // 100):
        raise ValueError(f"{path} {_NOT_TEXT_MESSAGE}.")
    if expected_count not in (None, len(words)):
        raise ValueError(f"The header of {path} declares {expected_count} words, but {len(words)} follow.")
    return WordVectors(words, np.concatenate(blocks))


def write_word_vectors(
    path: str | Path, vocabulary: WordVectors, transform: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> None:
    """Write word2vec's text format, passing the vectors through `transform` a block at a time.

    The format cannot hold a word with a space or a line break, so these become underscores.
    """
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for start in range(0, len(vocabulary.words), _BLOCK_WORDS):
            rows = slice(start, start + _BLOCK_WORDS)
            table = pl.from_numpy(transform(vocabulary.vectors[rows]).astype(np.float32), orient="row")
            if not start:
                file.write(f"{len(vocabulary.words)} {table.width}\n".encode())
            table.insert_column(0, pl.Series("word", vocabulary.words[rows]).str.replace_all("[ \n]", "_"))
            file.write(table.write_csv(include_header=False, separator=" ", quote_style="never").encode())


def iter_numbered_lines(path: str | Path, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """Yield the non-empty lines of a UTF-8 file, without trailing spaces, numbered from 1."""
    opener = gzip.open if Path(path).suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors=errors, newline="\n") as file:
            for number, line in enumerate(file, start=1):
                if text := line.rstrip(" \t\r\n"):
                    yield number, text
    except (UnicodeDecodeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} {_NOT_TEXT_MESSAGE} ({error}).") from error


def _split_line(path: str | Path, number: int, line: str, width: int) -> tuple[str, str]:
    # Some of GloVe's words contain spaces, so the numbers are counted from the right.
    *word, numbers = line.split(" ", max(line.count(" ") - width + 1, 0))
    if "\ufffd" in numbers:
        raise ValueError(f"{path} {_NOT_TEXT_MESSAGE} (line {number}).")
    if not word or (len(word) > 1 and _is_decimal_fraction(word[-1])):
        raise ValueError(f"Line {number} of {path} has {line.count(' ')} numbers, not {width}.")
    return " ".join(word), numbers


def _is_decimal_fraction(text: str) -> bool:
    whole, _, fraction = text.removeprefix("-").partition(".")
    return whole.isdecimal() and fraction[:1].isdecimal()


def _parse_numbers(lines: Sequence[str], width: int) -> np.ndarray:
    """Unparsable fields become NaN."""
    schema = {str(column): pl.Float32 for column in range(width)}
    text = "\n".join(lines).encode()
    table = pl.read_csv(
        text, has_header=False, separator=" ", quote_char=None, schema=schema, ignore_errors=True
    )
    return table.to_numpy(order="c")
