"""Factor analysis of the preprocessed columns, initialised from a model's components.

CCA learns each view's weights from the other views alone. Where a view's columns are nearly independent given
the shared factors, they also inform each other's weights, which gives less noisy factors.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from coview.heads.out_of_fold import FoldEmbeddings, OutOfFoldEmbeddings
from coview.heads.pair_scorer import compute_held_out_bits
from coview.heads.reliability import compute_posterior_means
from coview.heads.view_patterns import iter_view_patterns
from coview.linalg.solve import Projection
from coview.runtime.array_api import Array, convert_like, get_namespace
from coview.runtime.limits import SMALL_SAMPLE_ROWS
from coview.serialization.records import Serializable

_MAX_FACTORS = 32
_ITERATION_COUNT = 3


class _TrainingView(NamedTuple):
    indices: np.ndarray
    centered: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def from_fold(cls, fold: FoldEmbeddings, view: int) -> "_TrainingView":
        indices = fold.get_train_indices(view)
        rows = fold.columns[view][indices]
        mean = rows.mean(axis=0, dtype=np.float64)
        centered = rows - mean
        return cls(indices, centered, mean, np.einsum("ij,ij->j", centered, centered) / len(rows))


@dataclass
class FactorModel(Serializable, record="factors", fields="evidence_projections:evidence precisions"):
    """Per view: the map from preprocessed columns to precision-weighted factor scores, and the precision."""

    evidence_projections: list[Projection]
    precisions: np.ndarray

    @staticmethod
    def is_applicable(components: OutOfFoldEmbeddings) -> bool:
        """With many rows, the CCA weights are already accurate."""
        (count,) = components.widths
        same_count = all(fold.embeddings[0].shape[1] == count for fold in components.folds)
        return (
            same_count
            and count <= _MAX_FACTORS
            and len(components.full_fit.train_indices) <= SMALL_SAMPLE_ROWS
        )

    @classmethod
    def fit_if_better(
        cls, components: OutOfFoldEmbeddings, reliabilities: np.ndarray
    ) -> "FactorModel | None":
        """Return the model if its factors have a higher held-out InfoNCE estimate than the components."""
        factors = [
            cls._fit_fold(fold, reliabilities)._transform_validation_rows(fold) for fold in components.folds
        ]
        baseline = [fold.validation_embeddings for fold in components.folds]
        if compute_held_out_bits(factors).mean() > compute_held_out_bits(baseline).mean():
            return cls._fit_fold(components.full_fit, reliabilities)
        return None

    @classmethod
    def _fit_fold(cls, fold: FoldEmbeddings, reliabilities: np.ndarray) -> "FactorModel":
        views = [_TrainingView.from_fold(fold, view) for view in range(len(fold.embeddings))]
        # Per view, NaN outside its training rows: first the standardised components, then the evidence.
        scores = {view: np.full(embedding.shape, np.nan) for view, embedding in enumerate(fold.embeddings)}
        for view, train in enumerate(views):
            embedding = fold.embeddings[view][train.indices]
            scores[view][train.indices] = embedding / (embedding.std(axis=0) + 1e-12)
        self = cls._fit_loadings(compute_posterior_means(scores, reliabilities), views)
        for _ in range(_ITERATION_COUNT - 1):
            for view, train in enumerate(views):
                scores[view][train.indices] = train.centered @ self.evidence_projections[view].weights
            self = cls._fit_loadings(self(scores), views)
        return self

    @classmethod
    def _fit_loadings(cls, factors: np.ndarray, views: Sequence[_TrainingView]) -> "FactorModel":
        projections = []
        precisions = []
        for indices, centered, mean, variance in views:
            scores = factors[indices] - factors[indices].mean(axis=0)
            scores /= scores.std(axis=0) + 1e-12
            loadings = np.linalg.pinv(scores, rtol=1e-12) @ centered
            explained = np.sum(loadings * (scores.T @ scores / len(scores) @ loadings), axis=0)
            noise_variance = (variance - explained).clip(0) + 1e-3 * variance + 1e-12
            weights = loadings / noise_variance
            projections.append(Projection(weights.T, weights @ mean))
            precisions.append(weights @ loadings.T)
        return cls(projections, np.array(precisions))

    def _transform_validation_rows(self, fold: FoldEmbeddings) -> list[np.ndarray]:
        return [
            self({view: projection(fold.columns[view][fold.validation_indices])})
            for view, projection in enumerate(self.evidence_projections)
        ]

    def __call__(self, evidence: Mapping[int, Array]) -> Array:
        """Return the factors' posterior means from evidence by view. NaN marks a missing view."""
        parts = list(evidence.values())
        xp = get_namespace(*parts)
        total = xp.astype(xp.nansum(xp.stack(parts), axis=0), xp.float64)
        precisions = self.precisions[list(evidence)]
        means = xp.full_like(total, xp.nan)
        for views, rows in iter_view_patterns(parts):
            covariance = np.linalg.inv(np.eye(total.shape[1]) + precisions[views].sum(axis=0))
            means[rows] = total[rows] @ convert_like(covariance, total)
        return means
