"""Fitting the candidates of `select_model`, and scoring them on test rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import ceil
from time import perf_counter
from typing import Any

import numpy as np

from coview.checks.runner import DataChecks
from coview.data.dataset import MultiViewDataset
from coview.data.splits import NO_ROWS, split_holdout
from coview.estimators import METHODS, make_model
from coview.estimators.base import FitOptions
from coview.evaluation.heldout_result import HeldOutResult
from coview.evaluation.outer_folds import OuterFolds
from coview.evaluation.p_values import ALPHA, compute_held_out_p_values
from coview.fitting.cross_validation import CrossValidation
from coview.preprocessing.step import parse_preprocess
from coview.runtime.parameters import UpperBound

# These counts are tested in turn while all components are significant. Only linear CCA can afford the last.
COMPONENT_COUNTS, LINEAR_COMPONENT_COUNTS = (12, 32), (12, 48, 256)
_ROWS_PER_COMPONENT = 10
# Where the test rows also chose the ensemble, this stricter level keeps the false positives from doubling.
_ENSEMBLE_ALPHA = 0.002

ProgressCallback = Callable[[str], object]


@dataclass(frozen=True)
class Trial:
    """A method that was tried: its held-out sum of correlations if it was scored, its cost and its status."""

    method: str
    score: float | None
    seconds: float
    verdict: str


@dataclass
class ModelSelector:
    """Fits the selected model on the training dataset, and scores it on the outer folds."""

    checks: DataChecks
    dataset: MultiViewDataset
    outer_folds: OuterFolds | None
    n_components: int | None
    params: dict[str, Any]
    report_progress: ProgressCallback
    trials: dict[str, Trial] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: The inner folds with their input steps, once they are chosen. Every candidate is fitted on them.
    folds: CrossValidation | None = None

    def fit_ensemble(self, is_optional: bool) -> tuple[Any, HeldOutResult | None] | None:
        """An `AutoCCA` and its scores; or None if it `is_optional` and linear CCA does as well."""
        start = perf_counter()
        model = self._make_model("autocca", self.n_components)
        outer = self.outer_folds and _halve_test_rows(self.outer_folds)
        test_rows = self._get_test_rows(outer)
        folds = self._get_folds(model, test_rows)
        try:
            self.report_progress("Cross-validating the base models")
            candidate = model._fit_candidate(folds)
            if is_optional and not candidate.beats_linear:
                is_linear = candidate.prediction == "linear"
                reason = (
                    "no base model is better than cca"
                    if is_linear
                    else "within noise of cca, which is simpler"
                )
                self._record_trial("autocca", None, start, reason)
                return None
            self._fit_final_model("autocca", model, folds, candidate)
            heldout = None if outer is None else self._score_ensemble(model, candidate, folds, outer)
        except ValueError as error:
            if not is_optional:
                raise
            self._record_trial("autocca", None, start, f"failed: {error}")
            return None
        if is_optional and heldout is not None and not len(test_rows):
            p_values = compute_held_out_p_values(heldout.select_components(slice(COMPONENT_COUNTS[0])), 4999)
            if p_values.min() > _ENSEMBLE_ALPHA:
                self._record_trial("autocca", heldout, start, "its components are not significant")
                return None
        self._record_trial("autocca", heldout, start, "chosen: " + ", ".join(model.members_))
        return model, heldout

    def fit_method(self, method: str) -> tuple[Any, HeldOutResult | None]:
        """A model of one method, and the scores of at least as many components as it has."""
        start = perf_counter()
        heldout, count, status = None, self.n_components or 1, "chosen"
        if self.outer_folds is not None:
            self.report_progress(f"Cross-validating {method}")
            try:
                heldout, count = self._score_method(method, self.outer_folds)
            except ValueError as error:
                status = f"failed: {error}"
        self._record_trial(method, heldout and heldout.select_components(slice(count)), start, status)
        model = self._make_model(method, count if self.n_components else UpperBound(count))
        folds = self._get_folds(model, NO_ROWS)
        self._fit_final_model(
            method, model, folds.with_n_components(model._resolve_n_components(len(folds.raw.dataset)))
        )
        return model.set_params(n_components=int(model.n_components_)), heldout

    def score_methods(self, methods: list[str]) -> HeldOutResult | None:
        """The scores of the simplest of these methods that has a significant component, if any has."""
        if self.outer_folds is None:
            return None
        if methods[0] != "autocca":
            heldout, _ = self._score_method(methods[0], self.outer_folds)
            if count_significant_components(heldout):
                return heldout
        selected = self.fit_ensemble(is_optional=len(methods) > 1) if "autocca" in methods else None
        return selected[1] if selected else None

    def _make_model(self, method: str, n_components: int | None) -> Any:
        chains = parse_preprocess(self.params["preprocess"], len(self.dataset.sources))
        params = self.params | {"preprocess": self.checks.build_preprocess_param(chains)}
        return make_model(method, n_components=n_components, **filter_supported_params(method, params))

    def _get_folds(self, model: Any, test_rows: np.ndarray) -> CrossValidation:
        if self.folds is None:
            self.folds = model._split_rows(self.dataset, FitOptions(is_checked=True, test_rows=test_rows))
            self.notes += self.folds.notes
        return self.folds

    def _get_test_rows(self, outer: OuterFolds | None) -> np.ndarray:
        """On large data, one test fold is withheld from the choices, so that no second search is needed."""
        if outer is None or not len(outer.selection_indices):
            return NO_ROWS
        test = outer.dataset.select_rows(outer.splits.validation_indices[0])
        if test.groups is None or self.dataset.groups is None:
            return np.asarray(test.row_indices)
        return np.asarray(self.dataset.row_indices)[np.isin(self.dataset.groups, test.groups)]

    def _fit_final_model(
        self, method: str, model: Any, folds: CrossValidation, candidate: Any = None
    ) -> None:
        self.report_progress(f"Fitting {method} on {len(folds.raw.dataset):,} pairs")
        model.set_params(preprocess=folds.chains if any(folds.chains) else None)
        model._fit_folds(folds, candidate)

    def _score_ensemble(
        self, model: Any, candidate: Any, folds: CrossValidation, outer: OuterFolds
    ) -> HeldOutResult:
        if len(outer.selection_indices):
            fold_model = self._make_model("autocca", None)
            fold_model.fitted_ = candidate.build_fold_state(folds, model.fitted_)
            return outer.score_model(fold_model, outer.splits.validation_indices[0])
        self.report_progress("Cross-validating autocca")
        # Each fold chooses its steps and base models again. Only rejected networks cost too much to retry.
        names = [name for name in model.trials_ if name != "deep" or name in model.members_]
        params = filter_supported_params("autocca", self.params) | {"members": names}
        return outer.cross_validate(
            make_model("autocca", n_components=UpperBound(model.n_components_), **params)
        )[0]

    def _score_method(self, method: str, outer: OuterFolds) -> tuple[HeldOutResult, int]:
        """The held-out scores, and the number of components to keep."""
        count = self.n_components
        if count is None and (counting_method := METHODS[method].counted_by):
            count = self._score_method(counting_method, outer)[1]
        if count is not None:
            return self._cross_validate(method, count, outer)[0], count
        is_linear = METHODS[method].linear
        max_count = max(1, len(outer.dataset) // _ROWS_PER_COMPONENT)
        if not any(self.folds.chains if self.folds else self.params["preprocess"] or ()):
            max_count = min(max_count, *outer.dataset.column_counts)
        counts = LINEAR_COMPONENT_COUNTS if is_linear else COMPONENT_COUNTS
        for tested_count in counts:
            # Linear components do not depend on their number, so one fit serves every count.
            if tested_count == counts[0] or not is_linear:
                bound = UpperBound(min(counts[-1] if is_linear else tested_count, max_count))
                heldout, clones = self._cross_validate(method, bound, outer)
                selection = (
                    outer.score_model(clones[0], outer.selection_indices)
                    if len(outer.selection_indices)
                    else heldout
                )
            count = count_significant_components(selection.select_components(slice(tested_count)))
            if count < tested_count:
                break
        return heldout.select_components(slice(tested_count)), max(count or 0, 1)

    def _cross_validate(
        self, method: str, n_components: int, outer: OuterFolds
    ) -> tuple[HeldOutResult, list[Any]]:
        params = filter_supported_params(method, self.params)
        if len(outer.splits) > 1 and n_components <= COMPONENT_COUNTS[-1]:
            params = {**METHODS[method].quick, **params}
        return outer.cross_validate(make_model(method, n_components=n_components, **params))

    def _record_trial(self, method: str, heldout: HeldOutResult | None, start: float, status: str) -> None:
        self.trials[method] = Trial(
            method, None if heldout is None else heldout.total, perf_counter() - start, status
        )


def _halve_test_rows(outer: OuterFolds) -> OuterFolds:
    """Outer folds for an ensemble, which pays for each test row with a training row or with a refit."""
    splits, dataset = outer.splits, outer.dataset
    if len(outer.selection_indices):
        test = splits.validation_indices[0]
        groups = None if dataset.group_ids is None else dataset.group_ids[test]
        half = split_holdout(len(test), 0.5, np.random.default_rng(outer.seed), groups)[1]
        return replace(outer, splits=replace(splits, validation_indices=[test[half]]))
    tests_every_row = (splits.get_fold_ids(np.arange(len(dataset))) < len(splits)).all()
    return (
        outer if tests_every_row else replace(outer, splits=splits.select_folds(range(ceil(len(splits) / 2))))
    )


def count_significant_components(heldout: HeldOutResult) -> int:
    """The number of components up to the last significant one."""
    return int(np.flatnonzero(compute_held_out_p_values(heldout) <= ALPHA).max(initial=-1)) + 1


def filter_supported_params(method: str, params: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `params` that `method` has a parameter for."""
    supported = make_model(method).get_params(deep=False)
    return {name: value for name, value in params.items() if name in supported}
