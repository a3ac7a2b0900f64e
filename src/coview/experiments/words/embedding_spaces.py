"""A method's candidate embedding spaces, one of which is selected on the tuning data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from sklearn.decomposition import PCA

from coview.datasets.words import WordData
from coview.estimators import make_model

BASELINE_METHOD = "raw"
CONTROL_METHOD = "whitened"
_MAX_HELD_OUT_WORDS = 1500
_HELD_OUT_DIVISOR = 10
_MIN_SOURCE_WORDS = 30


@dataclass(frozen=True)
class WordSettings:
    """The hyperparameter grids that are searched on the tuning data.

    Attributes:
        candidates: Sets of estimator parameters.
        n_components: A model is fitted with each of these sizes, or the vectors' width if that is less.
        truncations: CCA-based models and the control are also truncated to this many components.
        correlation_powers: The values of `correlation_power` that CCA-based models try.
        seed: Fixes the held-out words, the estimator and the bootstrap.
    """

    candidates: tuple[Mapping[str, Any], ...] = ({},)
    n_components: tuple[int, ...] = (200,)
    truncations: tuple[int, ...] = (128,)
    correlation_powers: tuple[float, ...] = (0, 1, 2, 4)
    seed: int = 0


class DictionarySplit(NamedTuple):
    """Translation pairs; no source word is in more than one part."""

    train: np.ndarray
    tune: np.ndarray
    test: np.ndarray


class EmbeddingSpace(NamedTuple):
    """A transform of source vectors, its hyperparameters, and its coview model if it has one."""

    hyperparameters: dict[str, float]
    embed: Callable[[np.ndarray], np.ndarray]
    model: Any = None


def split_pairs(pairs: np.ndarray, seed: int) -> DictionarySplit:
    """Hold out 1,500 source words, at most a tenth, for tuning, and as many for testing."""
    words = np.random.default_rng(seed).permutation(np.unique(pairs[:, 0]))
    if len(words) < _MIN_SOURCE_WORDS:
        raise ValueError(
            f"The dictionary has {len(words)} usable source words; need at least {_MIN_SOURCE_WORDS}."
        )
    count = min(_MAX_HELD_OUT_WORDS, len(words) // _HELD_OUT_DIVISOR)
    tune, test, train = (pairs[np.isin(pairs[:, 0], part)] for part in np.split(words, [count, 2 * count]))
    return DictionarySplit(train, tune, test)


def fit_spaces(
    data: WordData, split: DictionarySplit, method: str, settings: WordSettings
) -> list[EmbeddingSpace]:
    """Fit on the training pairs."""
    if method == BASELINE_METHOD:
        return [EmbeddingSpace({}, np.asarray)]
    X = data.source.vectors[split.train[:, 0]]
    Y = data.target.vectors[split.train[:, 1]]
    max_size = min(X.shape[1], Y.shape[1], len(X) // _HELD_OUT_DIVISOR)
    sizes = sorted({min(size, max_size) for size in settings.n_components})
    if method == CONTROL_METHOD:
        whitening = PCA(sizes[-1], whiten=True, svd_solver="covariance_eigh").fit(X)
        counts = sorted({*sizes, *(count for count in settings.truncations if count < sizes[-1])})
        return [_make_whitened_space(whitening, count) for count in counts]
    spaces = []
    for size, (index, params) in product(sizes, enumerate(settings.candidates)):
        model = make_model(method, **{"n_components": size, "random_state": settings.seed, **params})
        spaces += _make_space_variants(model.fit(X, Y), index, settings)
    return spaces


def _make_whitened_space(whitening: PCA, count: int) -> EmbeddingSpace:
    return EmbeddingSpace({"kept": count}, lambda vectors: whitening.transform(vectors)[:, :count])


def _make_space_variants(model: Any, candidate: int, settings: WordSettings) -> list[EmbeddingSpace]:
    size = model.n_components_
    fitted = {"candidate": candidate, "n_components": size}
    if "correlation_power" not in model.get_params():
        return [EmbeddingSpace(fitted, model.transform, model)]
    spaces = []
    for count in [*(count for count in settings.truncations if count < size), size]:
        for power in settings.correlation_powers:
            variant = model.truncate(count).set_params(correlation_power=power)
            hyperparameters = {**fitted, "kept": count, "correlation_power": power}
            spaces.append(EmbeddingSpace(hyperparameters, variant.transform, variant))
    return spaces
