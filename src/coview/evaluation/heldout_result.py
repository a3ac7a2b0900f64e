"""A model's scores on held-out rows, with their permutation null."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import combinations, starmap
from typing import Any, Self

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.data.innovations import build_time_regressors, compute_innovations
from coview.data.standardization import standardize_columns
from coview.evaluation.conclusion import Conclusion
from coview.evaluation.resampling import (
    GroupLayout,
    ScorePair,
    compute_mean_correlations,
    compute_permuted_correlations,
)

_NULL_PERMUTATION_COUNT = 499

#: Some rows, and each view's scores of them.
ScoredRows = tuple[MultiViewDataset, list[np.ndarray]]


@dataclass(frozen=True)
class HeldOutResult:
    """A model's scores on pairs that it was not fitted on.

    Attributes:
        scores: Per view, (pairs, components), with mean 0 and variance 1 in each fold.
        row_indices: The index of each scored pair in the data that was passed in.
        layout: The fold and the group of each scored pair.
        n_training_pairs: The number of rows that each scored model was fitted on.
        n_folds: The number of fold models, or 0 if the model itself was scored on new pairs.
        from_predictions: The model has no encoder for view 1 (SplitAE), so the scores are the predicted
            and the true view 1 along the prediction's principal directions.
        null_inflation: The factor by which the null distribution widens because folds train on each other.
        seed: Seeds the permutations.
        is_time_series: The scores are innovations: what trend, seasons and earlier rows do not explain.
        is_supervised: An outcome set the order of the components, so a weak one may precede a strong one.
        notes: The findings of the data checks, and the conclusion unless the views are associated.
        conclusion: Associated, unrelated or ambiguous; `held_out` and `select_model` always set it.
    """

    scores: tuple[np.ndarray, ...] = field(repr=False)
    row_indices: np.ndarray = field(repr=False)
    layout: GroupLayout = field(repr=False)
    n_training_pairs: int
    n_folds: int
    from_predictions: bool
    null_inflation: float = field(repr=False)
    seed: int = field(repr=False)
    is_time_series: bool = False
    is_supervised: bool = False
    notes: tuple[str, ...] = ()
    conclusion: Conclusion | None = None
    #: The results of tests that have been run on these scores.
    p_value_cache: dict[Any, np.ndarray] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def from_scores(
        cls, dataset: MultiViewDataset, scores: list[np.ndarray], n_training_pairs: int, seed: int
    ) -> Self:
        """Wrap one model's scores of new pairs."""
        is_time_series = dataset.time_indices is not None
        if is_time_series:
            regressors = build_time_regressors(dataset)
            scores = [compute_innovations(view, regressors) for view in scores]
        return cls(
            *concatenate_folds([(dataset, scores)]), n_training_pairs, 0, False, 1.0, seed, is_time_series
        )

    @property
    def score_pairs(self) -> list[ScorePair]:
        """The scores of every pair of views."""
        return list(combinations(self.scores, 2))

    @property
    def by_pair(self) -> dict[tuple[int, int], Self]:
        """The same result for each pair of views alone."""
        view_pairs = combinations(range(len(self.scores)), 2)
        return {
            (i, j): replace(self, scores=(self.scores[i], self.scores[j]), conclusion=None)
            for i, j in view_pairs
        }

    @property
    def correlations(self) -> np.ndarray:
        """Pearson's r of each component; with more than two views, its mean over their pairs."""
        return compute_mean_correlations(self.score_pairs).clip(-1, 1)

    @property
    def chance(self) -> np.ndarray:
        """Per component, the 95th percentile of the permutation null."""
        return np.quantile(self._null_correlations, 0.95, axis=0).clip(0, 1)

    @property
    def chance_total(self) -> float:
        """The same for the sum of the correlations."""
        return float(np.quantile(self._null_correlations.sum(axis=1), 0.95))

    @property
    def total(self) -> float:
        """The sum of the correlations."""
        return float(self.correlations.sum())

    @property
    def n_pairs(self) -> int:
        """The number of pairs that were scored."""
        return len(self.row_indices)

    @cached_property
    def _null_correlations(self) -> np.ndarray:
        rng = np.random.default_rng(self.seed)
        return self.sample_null_correlations(self.score_pairs, _NULL_PERMUTATION_COUNT, rng)

    def sample_null_correlations(
        self, pairs: Sequence[ScorePair], n_draws: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draws from the permutation null of `pairs`, which are laid out like `scores`."""
        return self.null_inflation * compute_permuted_correlations(pairs, self.layout, n_draws, rng)

    def select_components(self, components: slice | np.ndarray) -> Self:
        """The same result for these components only."""
        return replace(self, scores=tuple(view[:, components] for view in self.scores))

    def to_dict(self) -> dict[str, Any]:
        """The metrics, ready for JSON."""
        record: dict[str, Any] = {"correlations": self.correlations.tolist(), "chance": self.chance.tolist()}
        if len(self.scores) > 2:
            record["by_pair"] = [
                {
                    "views": list(views),
                    "correlations": pair.correlations.tolist(),
                    "chance": pair.chance.tolist(),
                }
                for views, pair in self.by_pair.items()
            ]
        record["notes"] = list(self.notes)
        record["conclusion"] = self.conclusion and asdict(self.conclusion)
        scalars = ("total", "chance_total", "n_pairs", "n_training_pairs", "n_folds", "from_predictions")
        return record | {name: getattr(self, name) for name in scalars}


def concatenate_folds(folds: list[ScoredRows]) -> tuple[tuple[np.ndarray, ...], np.ndarray, GroupLayout]:
    """Stack the folds. Each is standardized alone, since every fold model has other offsets and scales."""
    if any(np.isnan(view[:, 0]).any() for _, views in folds for view in views):
        folds = [fold for fold in starmap(_select_two_observed_views, folds) if len(fold[0])]
        if not folds:
            raise ValueError("No held-out row has two views.")
    width = min(views[0].shape[1] for _, views in folds)
    scores, row_indices, fold_ids, group_ids = [], [], [], []
    first_group = 0
    for fold, (dataset, views) in enumerate(folds):
        groups = dataset.group_ids
        if groups is None or dataset.time_indices is not None:
            groups = np.arange(len(dataset))
        order = np.argsort(groups, kind="stable")
        scores.append([standardize_columns(view[:, :width])[order] for view in views])
        row_indices.append(np.asarray(dataset.row_indices)[order])
        fold_ids.append(np.full(len(dataset), fold))
        group_ids.append(first_group + groups[order])
        first_group = group_ids[-1][-1] + 1
    stacked = tuple(np.vstack(view) for view in zip(*scores, strict=True))
    return (
        stacked,
        np.concatenate(row_indices),
        GroupLayout(np.concatenate(fold_ids), np.concatenate(group_ids)),
    )


def _select_two_observed_views(dataset: MultiViewDataset, scores: list[np.ndarray]) -> ScoredRows:
    """Where too few rows have every view, each row is scored by the first two that it has."""
    observed = np.array([~np.isnan(view[:, 0]) for view in scores])
    rows = np.flatnonzero(observed.sum(axis=0) > 1)
    stack = np.array(
        [
            standardize_columns(view) * np.sqrt(mask.mean())
            for view, mask in zip(scores, observed, strict=True)
        ]
    )
    first_two = np.argsort(~observed[:, rows], axis=0, kind="stable")[:2]
    return dataset.select_rows(rows), list(stack[first_two, rows])
