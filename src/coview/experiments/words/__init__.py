"""Word vectors of one language, improved with their translations in another."""

from coview.experiments.words.embedding_spaces import WordSettings
from coview.experiments.words.evaluate import evaluate_word_method
from coview.experiments.words.presets import PAPER_SCORES
from coview.experiments.words.run import ROW_TITLES, WordResults, run_words

__all__ = ["PAPER_SCORES", "ROW_TITLES", "WordResults", "WordSettings", "evaluate_word_method", "run_words"]
