"""Predicting an outcome from whichever views a row has, with calibrated class probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np
import scipy

from coview.data.outcomes import encode_outcome
from coview.data.splits import FOLD_COUNT
from coview.heads.infonce import compute_softmax
from coview.heads.out_of_fold import FoldEmbeddings, OutOfFoldEmbeddings
from coview.heads.regressor import BasisBuilder, CrossViewRegressor, get_bases, solve_nonnegative
from coview.heads.reliability import DEGREES_OF_FREEDOM
from coview.heads.view_patterns import iter_view_patterns
from coview.runtime.array_api import Array, convert_like, get_namespace
from coview.serialization.records import Serializable

_MIN_LABELED_ROWS = 8
# With more views, errors are estimated only for each view alone and for all together.
_MAX_VIEWS_FOR_ALL_SUBSETS = 4


@dataclass
class OutcomeModel(
    Serializable,
    record="outcome",
    fields="classes outcome_mean:centre regressors:predictors score_moments:scores "
    "cross_moments:truth errors inverse_temperatures",
):
    """One regressor per view, stacked and calibrated on out-of-fold scores."""

    #: `None` for a numeric outcome.
    classes: list[Any] | None
    #: The training mean of a numeric outcome, or the class frequencies.
    outcome_mean: np.ndarray
    #: Per encoded view. Their centred predictions are called scores.
    regressors: list[CrossViewRegressor]
    #: Out-of-fold second moments: of the views' scores, and of those with the encoded outcome.
    score_moments: np.ndarray
    cross_moments: np.ndarray
    #: By the views used, such as "0 2": the misclassification rate or the root mean squared error.
    errors: dict[str, float] = field(default_factory=dict)
    #: By the views used: the factor on the class log-likelihoods. Empty in files before format 5.
    inverse_temperatures: dict[str, float] = field(default_factory=dict)

    @classmethod
    def fit(
        cls, out_of_fold: OutOfFoldEmbeddings, build_bases: BasisBuilder, outcome: np.ndarray
    ) -> "OutcomeModel | None":
        """Return `None` if too few rows are labeled."""
        classes, targets = encode_outcome(outcome)
        labeled = ~np.isnan(targets[:, 0])
        folds = [_select_labeled_rows(fold, labeled) for fold in out_of_fold.folds]
        folds = [
            fold
            for fold in folds
            if len(fold.validation_indices) and min(map(len, fold.view_train_indices)) >= _MIN_LABELED_ROWS
        ]
        if sum(len(fold.validation_indices) for fold in folds) < _MIN_LABELED_ROWS:
            return None
        bases = {
            id(fold.columns[view]): get_bases(out_of_fold, fold, view, build_bases)
            for fold in (out_of_fold.full_fit, *out_of_fold.folds)
            for view in range(len(fold.embeddings))
        }

        def fit_stack(full_fit: FoldEmbeddings, inner_folds: list[FoldEmbeddings]) -> OutcomeModel:
            nested = OutOfFoldEmbeddings(out_of_fold.widths, full_fit, inner_folds)
            return cls._fit_stack(classes, targets, nested, lambda columns, _: bases[id(columns)])

        self = fit_stack(_select_labeled_rows(out_of_fold.full_fit, labeled), folds)
        # Ridges and stacking weights are chosen on the validation rows, so errors need nested folds.
        outer_folds, inner_folds = zip(*_iter_nested_folds(folds), strict=True)
        self._calibrate_and_evaluate(list(map(fit_stack, outer_folds, inner_folds)), outer_folds, targets)
        return self

    @classmethod
    def _fit_stack(
        cls,
        classes: list[Any] | None,
        targets: np.ndarray,
        out_of_fold: OutOfFoldEmbeddings,
        build_bases: BasisBuilder,
    ) -> "OutcomeModel":
        view_count = len(out_of_fold.full_fit.embeddings)
        mean = targets[np.unique(np.concatenate(out_of_fold.full_fit.view_train_indices))].mean(axis=0)
        centered = np.nan_to_num(targets - mean)
        regressors = []
        scores = []
        for view in range(view_count):
            full_fit, *folds = (
                replace(
                    fold, train_indices=fold.view_train_indices[view], target_columns=[centered] * view_count
                )
                for fold in (out_of_fold.full_fit, *out_of_fold.folds)
            )
            regressor, predictions = CrossViewRegressor.fit(
                OutOfFoldEmbeddings(out_of_fold.widths, full_fit, folds), None, (view, view), build_bases
            )
            regressor.intercept -= centered[full_fit.train_indices].mean(axis=0)
            regressors.append(regressor)
            # A fold's training mean is anticorrelated with its validation rows, and would look like signal.
            for fold, prediction in zip(folds, predictions, strict=True):
                prediction -= centered[fold.train_indices].mean(axis=0)
            scores.append(np.vstack(predictions))
        stacked = np.hstack(scores)
        expected = centered[np.concatenate([fold.validation_indices for fold in out_of_fold.folds])]
        return cls(
            classes, mean, regressors, stacked.T @ stacked / len(stacked), stacked.T @ expected / len(stacked)
        )

    def _calibrate_and_evaluate(
        self, models: list["OutcomeModel"], folds: Sequence[FoldEmbeddings], targets: np.ndarray
    ) -> None:
        """Set `inverse_temperatures` and `errors` from models that never saw their fold's validation rows."""
        scores = list(map(OutcomeModel._score_validation_rows, models, folds))
        expected = targets[np.concatenate([fold.validation_indices for fold in folds])]
        means = np.repeat(
            [model.outcome_mean for model in models], [len(fold.validation_indices) for fold in folds], axis=0
        )
        for views in _list_view_subsets(len(self.regressors)):
            key = _format_views(views)
            evidence = np.zeros_like(means)
            if views:
                evidence = np.vstack(
                    [
                        model._compute_evidence(views, parts)
                        for model, parts in zip(models, scores, strict=True)
                    ]
                )
            if self.classes is None:
                self.errors[key] = float(np.sqrt(np.mean((means + evidence - expected) ** 2)))
                continue
            log_priors = _compute_log_priors(means)
            self.inverse_temperatures[key] = _fit_inverse_temperature(log_priors, evidence, expected)
            predicted = np.argmax(log_priors + self.inverse_temperatures[key] * evidence, axis=1)
            self.errors[key] = float(np.mean(predicted != expected.argmax(axis=1)))

    def _score_validation_rows(self, fold: FoldEmbeddings) -> list[np.ndarray]:
        rows = fold.validation_indices
        return [
            regressor(fold.embeddings[view][rows], fold.columns[view][rows])
            for view, regressor in enumerate(self.regressors)
        ]

    def __call__(self, scores: Sequence[Array]) -> Array:
        """Return class probabilities, or a numeric outcome as one column. NaN marks a missing view."""
        xp = get_namespace(*scores)
        result = xp.full_like(scores[0], xp.nan, dtype=xp.float64)
        default = self.inverse_temperatures.get(_format_views(range(len(scores))), 1.0)
        for views, rows in iter_view_patterns(scores):
            evidence = self._compute_evidence(views, [convert_like(part[rows], result) for part in scores])
            if self.classes is None:
                result[rows] = evidence + convert_like(self.outcome_mean, evidence)
            else:
                log_priors = convert_like(_compute_log_priors(self.outcome_mean), evidence)
                inverse_temperature = self.inverse_temperatures.get(_format_views(views), default)
                result[rows] = compute_softmax(log_priors + inverse_temperature * evidence)[0]
        return result

    def _compute_evidence(self, views: Sequence[int], scores: Sequence[Array]) -> Array:
        """From the scores of `views`: a centred numeric prediction, or the class log-likelihoods."""
        views = list(views)
        width = len(self.outcome_mean)
        score_moments = self.score_moments.reshape(len(scores), width, -1, width)[views][:, :, views]
        cross_moments = self.cross_moments.reshape(-1, width, width)[views]
        gram = np.einsum("ucvc->uv", score_moments)
        gram = gram + (1e-6 * gram.trace() + 1e-30) * np.eye(len(gram))
        weights = solve_nonnegative(gram, np.einsum("vcc->v", cross_moments))
        score = sum(float(weight) * scores[view] for weight, view in zip(weights, views, strict=True))
        if self.classes is None:
            return score
        # Linear discriminant analysis: the largest score alone never selects a class between two others.
        priors = np.exp(_compute_log_priors(self.outcome_mean))
        class_means = (np.tensordot(weights, cross_moments, 1) / priors).T
        covariance = np.einsum("u,uavb,v->ab", weights, score_moments, weights)
        eigenvalues, eigenvectors = np.linalg.eigh(covariance - class_means.T * priors @ class_means)
        eigenvalues = eigenvalues.clip(0)
        eigenvalues += 0.05 * eigenvalues.mean() + 1e-3 * covariance.trace() / width + 1e-30
        whitening = eigenvectors / np.sqrt(eigenvalues)
        return _compute_t_log_likelihoods(score, whitening, class_means)


def _compute_t_log_likelihoods(scores: Array, whitening: np.ndarray, class_means: np.ndarray) -> Array:
    """Student's t, because normal class distributions are overconfident in their tails."""
    scores = scores @ convert_like(whitening, scores)
    means = convert_like(class_means @ whitening, scores)
    distances = (scores**2).sum(axis=1, keepdims=True) - 2 * scores @ means.T + (means**2).sum(axis=1)
    exponent = (DEGREES_OF_FREEDOM + len(class_means) - 1) / 2
    return -exponent * get_namespace(scores).log1p(distances.clip(min=0) / DEGREES_OF_FREEDOM)


def _compute_log_priors(frequencies: np.ndarray) -> np.ndarray:
    return np.log(frequencies.clip(1e-9))


def _fit_inverse_temperature(
    log_priors: np.ndarray, log_likelihoods: np.ndarray, indicators: np.ndarray
) -> float:
    """Temperature scaling. A log-normal prior keeps the result finite when the classes are separable."""

    def compute_loss(log_factor: float) -> float:
        logits = log_priors + np.exp(log_factor) * log_likelihoods
        return compute_softmax(logits)[1].sum() - np.vdot(logits, indicators) + log_factor**2 / 2

    return float(np.exp(scipy.optimize.minimize_scalar(compute_loss, bounds=(-10, 10)).x))


def _select_labeled_rows(fold: FoldEmbeddings, labeled: np.ndarray) -> FoldEmbeddings:
    train_indices = map(fold.get_train_indices, range(len(fold.embeddings)))
    return replace(
        fold,
        validation_indices=fold.validation_indices[labeled[fold.validation_indices]],
        view_train_indices=[indices[labeled[indices]] for indices in train_indices],
    )


def _iter_nested_folds(folds: list[FoldEmbeddings]) -> Iterator[tuple[FoldEmbeddings, list[FoldEmbeddings]]]:
    """Each outer fold with its inner folds. A single fold, as networks have, is divided."""
    if len(folds) > 1:
        for outer in folds:
            yield (
                outer,
                [_hold_out_rows(outer, fold.validation_indices) for fold in folds if fold is not outer],
            )
        return
    (fold,) = folds
    for rows in np.array_split(fold.validation_indices, FOLD_COUNT):
        other_rows = np.setdiff1d(fold.validation_indices, rows)
        yield replace(fold, validation_indices=rows), [replace(fold, validation_indices=other_rows)]


def _hold_out_rows(fold: FoldEmbeddings, rows: np.ndarray) -> FoldEmbeddings:
    train_indices = [np.setdiff1d(indices, rows) for indices in fold.view_train_indices]
    return replace(fold, validation_indices=rows, view_train_indices=train_indices)


def _list_view_subsets(view_count: int) -> list[tuple[int, ...]]:
    sizes = range(view_count + 1) if view_count <= _MAX_VIEWS_FOR_ALL_SUBSETS else (0, 1, view_count)
    return [subset for size in sizes for subset in combinations(range(view_count), size)]


def _format_views(views: Sequence[int]) -> str:
    return " ".join(map(str, views))
