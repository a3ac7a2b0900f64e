"""Acoustic features learned with articulation, evaluated with a tandem phone recogniser."""

from coview.experiments.speech.presets import PAPER_ERRORS
from coview.experiments.speech.recogniser import Recogniser, Weights, count_errors
from coview.experiments.speech.run import ROW_TITLES, run_speech
from coview.experiments.speech.tandem import SpeechSettings, speech_row

__all__ = [
    "PAPER_ERRORS",
    "ROW_TITLES",
    "Recogniser",
    "SpeechSettings",
    "Weights",
    "count_errors",
    "run_speech",
    "speech_row",
]
