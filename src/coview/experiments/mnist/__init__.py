"""Noisy MNIST: features of rotated digits, learned with noisy digits of the same class."""

from coview.experiments.mnist.presets import PAPER_ERRORS
from coview.experiments.mnist.run import run_mnist

__all__ = ["PAPER_ERRORS", "run_mnist"]
