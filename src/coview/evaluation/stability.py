"""Stability selection of the columns behind each component."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from scipy.special import stdtr
from scipy.stats import false_discovery_control
from sklearn.base import clone
from sklearn.utils.validation import check_is_fitted

from coview.checks.runner import DataChecks
from coview.data.dataset import MultiViewDataset, compute_max_sample_rows
from coview.data.innovations import build_time_regressors, compute_innovations
from coview.data.standardization import standardize_columns
from coview.estimators import get_method
from coview.evaluation.model_utils import (
    align_columns_to_model,
    fit_clone,
    is_deep_model,
    require_outcome,
    transform_view,
    with_imputation,
)
from coview.preprocessing import Adjust
from coview.preprocessing.step import apply_steps, fit_steps
from coview.runtime import parameters
from coview.runtime.parameters import UpperBound
from coview.runtime.progress import track_progress
from coview.runtime.threads import parallel_map

#: A column is stable if its frequency is at least this.
MIN_STABLE_FREQUENCY = 0.6
_MIN_ROWS, _MAX_ROWS, _MAX_COMPONENTS = 20, 2000, 20
_FALSE_DISCOVERY_RATE = 0.1
# A linear model gets as many splits as fit this budget of values read.
_MIN_SPLITS, _MAX_SPLITS, _ELEMENT_BUDGET = 5, 20, 20 * 2**21


@dataclass(frozen=True)
class Stability:
    """How often a model, refitted on halves of the rows, selects each column for each component.

    Attributes:
        frequencies: Per view, (columns, components), from 0 to 1.
        likeness: Per component, its mean held-out correlation with the matching component of a refit.
        names: Per view, the columns' names.
        n_copies: The number of refits.
    """

    frequencies: list[np.ndarray]
    likeness: np.ndarray
    names: list[list[str]]
    n_copies: int

    @property
    def stable(self) -> list[np.ndarray]:
        """Per view, (columns, components): whether the frequency is at least 0.6."""
        return [view >= MIN_STABLE_FREQUENCY for view in self.frequencies]

    def stable_columns(self, view: int = 0, component: int = 0) -> list[str]:
        """The names of the stable columns, the most frequent first. Components count from 0."""
        frequencies = self.frequencies[view][:, component]
        order = np.argsort(-frequencies, kind="stable")
        return [self.names[view][column] for column in order if frequencies[column] >= MIN_STABLE_FREQUENCY]


def stability(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    n_splits: int | str = "auto",
    groups: ArrayLike | None = None,
    sequences: ArrayLike | None = None,
    covariates: Any = None,
    outcome: Any = None,
    allow: Collection[str] = (),
    random_state: int | None = 0,
) -> Stability:
    """Stability selection: refit on each half of random splits, and count how often a column is selected.

    A refit's components are matched to the model's first 20 by their correlation. A sparse refit selects the
    columns with nonzero weight, if its component is significant in the other half. Any other selects the
    columns that, in the other half and given the covariates, correlate with the other views' component at a
    false discovery rate of 10%. Selections with opposite signs cancel.

    Args:
        model: A fitted estimator with an encoder for every view; it is not changed.
        X: View 0, of which at most 2,000 rows are used.
        y: View 1, or `coview.Views` of the other views.
        n_splits: Each makes two refits. "auto" is 20, or down to 5 for nonlinear models and wide views.
        groups: A label per row. A group stays in one half.
        sequences: As in an estimator's `fit`.
        covariates: As in an estimator's `fit`.
        outcome: As in `held_out`.
        allow: As in `held_out`.
        random_state: Seeds the splits.
    """
    check_is_fitted(model)
    model.view_model(1)
    dataset = MultiViewDataset.from_inputs(
        X, y, groups, sequences=sequences, covariates=covariates, outcome=outcome
    )
    dataset = replace(align_columns_to_model(dataset, model), original_row_count=model.n_samples_)
    require_outcome(model, dataset)
    rng = np.random.default_rng(random_state)
    max_rows = min(_MAX_ROWS, compute_max_sample_rows(dataset.column_counts))
    sample = DataChecks.from_dataset(dataset, max_rows, rng, model.get_params(deep=False), allow).sample
    if len(sample) < _MIN_ROWS or sample.group_count < 4:
        raise ValueError(f"Stability needs at least {_MIN_ROWS} pairs, and 4 groups if there are groups.")
    affordable_count = (
        _ELEMENT_BUDGET // (len(sample) * sum(sample.column_counts)) if get_method(model).linear else 0
    )
    n_splits = parameters.validate_int(
        "n_splits", n_splits, auto=min(max(affordable_count, _MIN_SPLITS), _MAX_SPLITS)
    )
    group_ids = np.arange(len(sample)) if sample.group_ids is None else sample.group_ids
    halves = [rng.permutation(sample.group_count)[group_ids] % 2 == 0 for _ in range(n_splits)]
    halves += [~half for half in halves]
    evaluator = _SplitHalfEvaluator(with_imputation(model), sample, group_ids, int(rng.integers(2**31)))

    def evaluate_half(half: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        result = evaluator.select_columns(half)
        advance(1)
        return result

    with track_progress("Refitting on halves", len(halves)) as advance:
        results = (map if is_deep_model(model, sample) else parallel_map)(evaluate_half, halves)
        similarities, signs = zip(*results, strict=True)
    frequencies = [np.abs(np.mean(view, axis=0)) for view in zip(*signs, strict=True)]
    names = [columns.names for columns in evaluator.columns]
    return Stability(frequencies, np.mean(similarities, axis=0), names, len(halves))


class _SplitHalfEvaluator:
    """Refits a model on half of the rows, and tests its columns on the other half."""

    def __init__(self, model: Any, sample: MultiViewDataset, group_ids: np.ndarray, seed: int) -> None:
        self.sample = sample
        self.seed = seed
        self.time_regressors = None if sample.time_indices is None else build_time_regressors(sample)
        # A subject's rows count as one observation; the innovations of a series are independent.
        self.observation_ids = group_ids if sample.time_indices is None else np.arange(len(sample))
        views = range(model.n_views_)
        component_count = min(model.n_components_, _MAX_COMPONENTS)
        self.columns = [model.named_columns(view) for view in views]
        self.reference_scores = self._compute_scores(model)[:, :, :component_count]
        self.unfitted_model = clone(model).set_params(n_components=UpperBound(component_count))
        self.has_sparse_weights = [False] * model.n_views_
        if (nonzero_counts := model.fitted_.nonzero_counts or getattr(model, "n_nonzero", None)) is not None:
            self.unfitted_model.set_params(n_nonzero=nonzero_counts)
            self.has_sparse_weights = [not model.column_weights(view).all(axis=0).any() for view in views]
        if hasattr(model, "members_"):
            self.unfitted_model.set_params(members=list(model.members_))
        prepared = apply_steps(
            sample, [model.preprocess_[view][: self.columns[view].n_steps] for view in views]
        )
        if sample.covariates is not None:
            _, prepared = fit_steps(prepared, [[Adjust()] for _ in views])
        self.column_values = [self._standardize(table).astype(np.float32) for table in prepared.read_rows()]

    def select_columns(self, half: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each component's correlation with its match, and per view the sign of each selected column."""
        refitted = fit_clone(self.unfitted_model, self.sample.select_rows(np.flatnonzero(half)), self.seed)
        reference, scores = (
            np.array([standardize_columns(view[~half]) for view in all_rows])
            for all_rows in (self.reference_scores, self._compute_scores(refitted))
        )
        correlations = np.einsum("vna,vnb->ab", reference, scores) / np.prod(reference.shape[:2])
        components, matches = linear_sum_assignment(-np.abs(correlations))
        # (refitted components, reference components): the sign of each match.
        alignment = np.zeros(correlations.T.shape)
        alignment[matches, components] = np.sign(correlations[components, matches])
        observation_count = len(np.unique(self.observation_ids[~half]))
        selections = []
        for view, values in enumerate(self.column_values):
            other_scores = scores.sum(axis=0) - scores[view]
            weights = refitted.column_weights(view) if self.has_sparse_weights[view] else None
            if weights is not None and len(weights) == values.shape[1]:
                is_significant = (
                    _test_correlations(scores[view], other_scores, observation_count).diagonal() > 0
                )
                signs = np.sign(weights) * is_significant
            else:
                signs = _test_correlations(values[~half], other_scores, observation_count)
            selections.append((signs @ alignment).astype(np.int8))
        return np.diagonal(correlations @ alignment), selections

    def _compute_scores(self, model: Any) -> np.ndarray:
        return np.array(
            [self._standardize(transform_view(model, self.sample, v)) for v in range(model.n_views_)]
        )

    def _standardize(self, values: np.ndarray) -> np.ndarray:
        values = standardize_columns(values)
        return values if self.time_regressors is None else compute_innovations(values, self.time_regressors)


def _test_correlations(columns: np.ndarray, scores: np.ndarray, observation_count: int) -> np.ndarray:
    """(columns, scores): the sign of each correlation that is significant by a t-test, or 0."""
    correlations = standardize_columns(columns).T @ standardize_columns(scores) / len(scores)
    degrees_of_freedom = max(observation_count - 2, 1)
    t_values = np.abs(correlations) * np.sqrt(degrees_of_freedom / (1 - correlations**2).clip(1e-9))
    p_values = (2 * stdtr(degrees_of_freedom, -t_values)).clip(0, 1)
    return np.sign(correlations) * (false_discovery_control(p_values, axis=0) <= _FALSE_DISCOVERY_RATE)
