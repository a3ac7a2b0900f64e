"""The outer level of nested cross-validation: test rows that take no part in a model's choices."""

from dataclasses import dataclass, field
from math import sqrt
from typing import Any, Self

import numpy as np

from coview.data.autocorrelation import MAX_DENSE_COLUMNS, select_autocorrelated_columns
from coview.data.dataset import MultiViewDataset
from coview.data.innovations import build_time_regressors, compute_innovations
from coview.data.splits import FOLD_COUNT, NO_ROWS, Splits, make_splits
from coview.data.standardization import standardize_columns
from coview.estimators import get_method
from coview.evaluation.heldout_result import HeldOutResult, ScoredRows, concatenate_folds
from coview.evaluation.model_utils import (
    compute_paired_scores,
    fit_clone,
    get_component_order,
    is_deep_model,
    with_imputation,
)
from coview.runtime.progress import track_progress
from coview.runtime.threads import parallel_map

MIN_PAIRS, MIN_FOLD_SIZE = 15, 3
# With this many independent test rows, a correlation is known to 0.04 and more folds add little.
_TARGET_TEST_COUNT = 600
# Two folds that train on each other share one chance correlation, which therefore counts twice. In
# simulations, the other folds add a fifth to that.
_FOLD_OVERLAP_VARIANCE = 1.2


@dataclass(frozen=True)
class OuterFolds:
    """Test folds of a checked, in-memory sample. Large data needs only one.

    Attributes:
        null_inflation: As in `HeldOutResult`.
        time_regressors: The trend and seasonal regressors of a time series.
        selection_indices: Further held-out rows, on which the number of components is chosen.
    """

    dataset: MultiViewDataset
    splits: Splits
    null_inflation: float
    seed: int
    time_regressors: np.ndarray
    selection_indices: np.ndarray = field(default_factory=NO_ROWS.copy)

    @classmethod
    def from_dataset(
        cls, dataset: MultiViewDataset, rng: np.random.Generator, for_selection: bool = False
    ) -> Self:
        if reason := get_split_failure_reason(dataset):
            raise ValueError(reason)
        row_count = len(dataset)
        # Few groups differ too much for one of them to represent the rest.
        unit_count = row_count if dataset.time_indices is not None else dataset.group_count
        if dataset.sequences is not None and unit_count >= MIN_PAIRS:
            # Long sequences are mostly permuted by circular shifts within them.
            unit_count = max(unit_count, row_count // 8)
        fold_size = row_count / FOLD_COUNT
        target_count = _TARGET_TEST_COUNT * row_count / unit_count
        has_selection_fold = for_selection and target_count <= fold_size
        if has_selection_fold:
            # Networks cannot train on the test rows, so the fold is no larger than it needs to be.
            fold_size = max(target_count, fold_size / 2)
            target_count = 2 * fold_size
        splits = make_splits(dataset, fold_size, target_count, row_order=rng.permutation(row_count), rng=rng)
        selection_indices = NO_ROWS
        if has_selection_fold and len(splits) == 2:
            selection_indices = splits.validation_indices[1]
            splits = Splits(
                splits.validation_indices[:1], np.union1d(splits.excluded_indices, selection_indices)
            )
        splits = splits.select_folds(
            fold for fold, rows in enumerate(splits.validation_indices) if len(rows) >= MIN_FOLD_SIZE
        )
        overlap = _FOLD_OVERLAP_VARIANCE * (len(splits) - 1) / (min(FOLD_COUNT, dataset.group_count) - 1 or 1)
        regressors = np.empty(0)
        if dataset.time_indices is not None:
            # Fold models learn from the levels and are scored on the innovations, which share less by chance.
            regressors = build_time_regressors(dataset)
            views = map(select_autocorrelated_columns, dataset.select_columns(MAX_DENSE_COLUMNS).read_rows())
            overlap *= float(
                np.mean([compute_innovations(view, regressors).var(axis=0).mean() for view in views])
            )
            # Fitting the trend takes a degree of freedom from each fold.
            overlap += len(splits) / max(sum(map(len, splits.validation_indices)), 1)
        return cls(
            dataset, splits, sqrt(1 + overlap), int(rng.integers(2**31)), regressors, selection_indices
        )

    def cross_validate(self, model: Any) -> tuple[HeldOutResult, list[Any]]:
        """Fit a clone of `model` without each fold and score it there. Also return the clones."""

        def fit_and_score(fold: int) -> tuple[Any, ScoredRows]:
            train_indices = np.delete(np.arange(len(self.dataset)), self.splits.get_held_out_indices(fold))
            clone = fit_clone(model, self.dataset.select_rows(train_indices), self.seed)
            scored_rows = self._score_rows(clone, self.splits.validation_indices[fold], model)
            advance(1)
            return clone, scored_rows

        # Networks have their own threads and seed PyTorch's one generator; file readers are not thread-safe.
        is_parallel = not is_deep_model(model, self.dataset) and all(
            s.is_in_memory for s in self.dataset.sources
        )
        with track_progress(f"Cross-validating {get_method(model).title}", len(self.splits)) as advance:
            results = (parallel_map if is_parallel else map)(fit_and_score, range(len(self.splits)))
            clones, folds = map(list, zip(*results, strict=True))
        return self._build_result(clones, folds), clones

    def score_model(self, model: Any, indices: np.ndarray) -> HeldOutResult:
        """The result of one fitted model on rows that it has not seen."""
        return self._build_result([model], [self._score_rows(model, indices)])

    def _score_rows(self, model: Any, indices: np.ndarray, reference: Any = None) -> ScoredRows:
        rows = self.dataset.select_rows(indices)
        if self.dataset.time_indices is None:
            return rows, _compute_aligned_scores(model, reference, rows)
        # Innovations need the preceding rows.
        scores = _compute_aligned_scores(model, reference, self.dataset)
        return rows, [compute_innovations(view, self.time_regressors, indices) for view in scores]

    def _build_result(self, models: list[Any], folds: list[ScoredRows]) -> HeldOutResult:
        return HeldOutResult(
            *concatenate_folds(folds),
            n_training_pairs=round(np.mean([model.n_samples_ for model in models])),
            n_folds=len(folds),
            from_predictions=get_method(models[0]).one_sided,
            null_inflation=self.null_inflation,
            seed=self.seed,
            is_time_series=self.dataset.time_indices is not None,
            is_supervised=models[0].fitted_.is_supervised,
        )


def get_split_failure_reason(dataset: MultiViewDataset) -> str | None:
    """Why no rows can be held out of the dataset, if none can."""
    if len(dataset) < MIN_PAIRS:
        return f"Holding pairs out needs at least {MIN_PAIRS} of them; there are {len(dataset)}."
    remaining = len(dataset) - (1 if dataset.group_ids is None else np.bincount(dataset.group_ids).max())
    if remaining < (FOLD_COUNT - 1) * MIN_FOLD_SIZE:
        return f"No group can be held out: all but {remaining} of the rows are in the same one."
    return None


def _compute_aligned_scores(clone: Any, reference: Any, dataset: MultiViewDataset) -> list[np.ndarray]:
    """A clone's scores, with the order and the signs of `reference` if that is fitted."""
    scores = [view[:, get_component_order(clone)] for view in compute_paired_scores(clone, dataset)]
    if getattr(reference, "n_components_", None) != clone.n_components_:
        return scores
    scores = [view[:, np.argsort(get_component_order(reference))] for view in scores]
    # Flipping a sign in all views changes no correlation, but lets the folds share a plot.
    reference_scores = np.nan_to_num(compute_paired_scores(with_imputation(reference), dataset)[0])
    is_flipped = np.sum(standardize_columns(scores[0]) * reference_scores, axis=0) < 0
    return [np.where(is_flipped, -view, view) for view in scores]
