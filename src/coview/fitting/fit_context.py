"""What a learner is given: rows that have passed the input steps, and the folds to validate on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.data.outcomes import encode_outcome
from coview.data.splits import EXCLUDED, NO_ROWS, Splits
from coview.data.summary import ColumnSummary
from coview.fitting.view_pipeline import ViewPipeline
from coview.linalg.supervision import compute_supervision_targets
from coview.preprocessing import Adjust, Lags, Step
from coview.preprocessing.confounds import ConfoundRegression
from coview.preprocessing.outliers import fit_robust_scaler
from coview.preprocessing.scaling import Scaler, ScalingMethod


@dataclass(frozen=True)
class FitContext:
    """All rows of a fit, as one set of fitted input steps leaves them.

    Attributes:
        dataset: The rows. Every context of a fit indexes them alike.
        summaries: The statistics of each view's columns.
        n_components: The number of components, or an `UpperBound` on it.
        splits: The folds that may be validated with this context: its steps have not seen their rows.
        validation: Separate validation rows, which replace `splits` as a single fold.
        input_steps: Each view's fitted steps.
        held_out_indices: The rows that whatever is fitted in this context, the CCA apart, must not see.
        row_ranks: Each row's rank by distance from the mean, which makes subsamples independent of row order.
        deadline: When training should end, by `time.monotonic`.
        is_scoring_only: Whether only the components will be used, so that no heads are needed.
    """

    dataset: MultiViewDataset
    summaries: list[ColumnSummary]
    n_components: int
    seed: int = 0
    splits: Splits = field(default_factory=Splits)
    validation: MultiViewDataset | None = None
    input_steps: list[list[Step]] = field(default_factory=list)
    held_out_indices: np.ndarray = field(default_factory=NO_ROWS.copy)
    row_ranks: np.ndarray | None = None
    outcome_weight: float = 0.0
    deadline: float = math.inf
    is_scoring_only: bool = False

    @property
    def fold_count(self) -> int:
        return len(self.splits) if self.validation is None else 1

    @property
    def has_missing_views(self) -> bool:
        return any(summary.missing_row_count for summary in self.summaries)

    @property
    def training_dataset(self) -> MultiViewDataset:
        """The rows that landmarks and confound regressions may be fitted on."""
        return self.dataset.drop_rows(self.held_out_indices) if len(self.held_out_indices) else self.dataset

    def split_fold(self, fold: int) -> tuple[MultiViewDataset, MultiViewDataset]:
        """A fold's training and validation rows, unread."""
        if self.validation is not None:
            return self.dataset, self.validation
        training = self.dataset.drop_rows(self.splits.get_held_out_indices(fold))
        return training, self.dataset.select_rows(self.splits.validation_indices[fold])

    def subsample_fold(self, fold: int, max_rows: int) -> tuple[np.ndarray, MultiViewDataset]:
        """The indices of at most `max_rows` training rows in a canonical order, and some validation rows."""
        row_count = self.dataset.total_row_count
        if self.row_ranks is None:
            indices = np.random.default_rng(0).choice(row_count, min(row_count, 2 * max_rows), replace=False)
        else:
            indices = np.argsort(self.row_ranks)
        if self.validation is not None:
            return select_evenly(indices, max_rows), self.validation.subsample_rows(max_rows // 3)
        fold_ids = self.splits.get_fold_ids(indices)
        training = indices[(fold_ids != fold) & (fold_ids != EXCLUDED)]
        validation = (
            self.splits.validation_indices[fold] if self.row_ranks is None else indices[fold_ids == fold]
        )
        validation = np.sort(select_evenly(validation, max_rows // 3))
        return select_evenly(training, max_rows), self.dataset.select_rows(validation)

    def compute_supervision_targets(self) -> np.ndarray | None:
        """The supervision targets of this rank's rows, if an outcome supervises the components."""
        targets = encode_supervision(self.dataset.global_outcome, self.outcome_weight)
        start = self.dataset.row_offset
        return None if targets is None else targets[start : start + len(self.dataset)]

    def fit_scalers(
        self, methods: Sequence[ScalingMethod], confounds: Any = None, *, clip_rare_columns: bool = True
    ) -> list[ViewPipeline]:
        """Each view's pipeline up to its feature map: a scaler, then any confound regression."""
        pipelines = []
        for view, (source, summary) in enumerate(zip(self.dataset.sources, self.summaries, strict=True)):
            steps = [step for step in source.steps if not isinstance(step, Adjust | Lags)]
            shape = source.schema.shape
            if steps and steps[-1].sets_scale:
                scaler = Scaler.from_summary(summary, "common")
            elif methods[view] == "robust":
                scaler = fit_robust_scaler(self.dataset.select_views(view), summary)
            else:
                channel_count = shape[0] if len(shape) == 3 else 1
                scaler = Scaler.from_summary(
                    summary, methods[view], channel_count, clip_rare_columns=clip_rare_columns
                )
            pipeline = ViewPipeline(*source.schema, [scaler])
            if confounds is not None:
                pipeline.steps.append(
                    ConfoundRegression.from_dataset(self.training_dataset, view, scaler, confounds)
                )
            pipelines.append(pipeline)
        return pipelines

    def with_folds(self, folds: Sequence[int]) -> "FitContext":
        return replace(self, splits=self.splits.select_folds(folds))


def encode_supervision(outcome: np.ndarray | None, weight: float) -> np.ndarray | None:
    if outcome is None or not weight:
        return None
    return compute_supervision_targets(encode_outcome(outcome)[1], weight)


def select_evenly(indices: np.ndarray, max_count: int) -> np.ndarray:
    """At most `max_count` evenly spaced entries."""
    count = min(len(indices), max_count)
    return indices[(2 * np.arange(count) + 1) * len(indices) // (2 * max(count, 1))]


def check_views_vary(summaries: Sequence[ColumnSummary]) -> None:
    for view, summary in enumerate(summaries):
        if not summary.nonconstant_mask.any():
            raise ValueError(
                f"View {view} is constant: none of its columns varies, so there is nothing to learn."
            )
