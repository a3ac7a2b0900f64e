"""The data that heads are fitted on: each view's embeddings under every fold model and the final model."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np

from coview.runtime.lazy_value import LazyValue

T = TypeVar("T")


@dataclass
class FoldEmbeddings:
    """All rows as seen by a model fitted on `train_indices` and not on `validation_indices`.

    Folds may differ in the number and meaning of their columns. Folds with the same preprocessing should
    share the same arrays, so that features of those arrays are built once.
    """

    #: Per encoded view.
    embeddings: list[np.ndarray]
    #: Training rows that have every view.
    train_indices: np.ndarray
    validation_indices: np.ndarray
    #: Per view: the dense output of this fold's `preprocess_rows`. Regression inputs.
    columns: Sequence[np.ndarray] = ()
    #: Per view: the dense output of this fold's `scale_rows`. Regression targets; by default `columns`.
    target_columns: Sequence[np.ndarray] = ()
    #: Per view: the training rows that have this view and any other; by default `train_indices`.
    view_train_indices: Sequence[np.ndarray] = ()
    _cache: dict[Hashable, LazyValue[Any]] = field(default_factory=dict, init=False, repr=False)

    @property
    def validation_embeddings(self) -> list[np.ndarray]:
        return [embedding[self.validation_indices] for embedding in self.embeddings]

    def get_targets(self, view: int) -> np.ndarray:
        return (self.target_columns or self.columns)[view]

    def get_train_indices(self, view: int) -> np.ndarray:
        return self.view_train_indices[view] if self.view_train_indices else self.train_indices

    def get_cached(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `compute()`, which is called once per `key` even when heads are fitted in threads."""
        return self._cache.setdefault(key, LazyValue(compute))()


@dataclass
class OutOfFoldEmbeddings:
    """The final model's embeddings, and those of the fold models."""

    #: The embedding dimension of each base model. A base model's dimensions are canonical variates.
    widths: list[int]
    full_fit: FoldEmbeddings
    folds: list[FoldEmbeddings]


def widths_to_slices(widths: Sequence[int]) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(accumulate(widths, initial=0))]
