"""An in-memory subsample of a fit's rows, on which fold models are scored and heads are fitted."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from coview.data.blocks import Block, get_observed_row_mask, stack_blocks, to_dense
from coview.data.splits import NO_ROWS, Splits
from coview.fitting.fit_context import FitContext, encode_supervision
from coview.fitting.view_pipeline import ViewPipeline
from coview.linalg.moments import Moments
from coview.linalg.supervision import supervise_moments
from coview.preprocessing import Step
from coview.runtime.limits import MAX_PAIRWISE_ROWS

_MIN_SAMPLE_ROWS = 500


@dataclass
class CVSubsample:
    """The same on every rank. Indices without a qualifier count the rows of the subsample.

    Attributes:
        dataset_indices: The rows of the dataset that come first in the subsample.
        external_indices: The rows of any separate validation data, which follow them.
        splits: The folds that have enough complete rows.
        fold_numbers: The position of each of these folds among all folds.
        fold_blocks: Per fold, each view's rows after that fold's input steps. Folds may share them.
        fold_steps: Per fold, those steps.
        observed: (views, rows): whether the row has the view.
        group_ids: Of the dataset's rows.
        outcome: Of each row, if there is one.
    """

    dataset_indices: np.ndarray
    external_indices: np.ndarray
    splits: Splits = field(default_factory=Splits)
    fold_numbers: list[int] = field(default_factory=list)
    fold_blocks: list[list[Block]] = field(default_factory=list)
    fold_steps: list[list[list[Step]]] = field(default_factory=list)
    observed: np.ndarray = field(default_factory=NO_ROWS.copy)
    group_ids: np.ndarray | None = None
    outcome: np.ndarray | None = None
    _column_cache: dict[tuple[int, int], tuple] = field(default_factory=dict)

    @classmethod
    def from_contexts(cls, contexts: Sequence[FitContext], max_rows: int, max_values: int) -> "CVSubsample":
        """Load at most `max_rows` rows, or `max_values` values. It has no folds if none is usable."""
        first = contexts[0]
        dataset = first.dataset
        max_rows = min(max_rows, max(max_values // sum(dataset.column_counts), _MIN_SAMPLE_ROWS))
        validation_sets = [rows for context in contexts for rows in context.splits.validation_indices]
        splits = Splits(validation_sets, first.splits.excluded_indices)
        max_validation_rows = min(max_rows, MAX_PAIRWISE_ROWS)
        indices = sample_indices(dataset.total_row_count, max_rows)
        if first.validation is not None:
            self = cls(indices, sample_indices(first.validation.total_row_count, max_validation_rows))
            splits = Splits([len(indices) + np.arange(len(self.external_indices))])
        else:
            validation = np.concatenate([NO_ROWS, *validation_sets])
            kept = validation[sample_indices(len(validation), max_validation_rows)]
            if len(indices) < dataset.total_row_count:
                indices = np.union1d(np.setdiff1d(indices, validation), kept)
            self = cls(indices, NO_ROWS)
            splits = splits.select_rows(indices)
        if dataset.group_ids is not None:
            self.group_ids = dataset.group_ids[indices]
        outcome = dataset.global_outcome
        if outcome is not None:
            unknown = np.full(len(self.external_indices), None if outcome.dtype == object else np.nan)
            self.outcome = np.append(outcome[indices], unknown)
        for context in contexts:
            self.fold_blocks += [self.read_blocks(context)] * context.fold_count
            self.fold_steps += [context.input_steps] * context.fold_count
        if self.fold_blocks:
            self._keep_usable_folds(splits)
        return self

    def read_blocks(self, context: FitContext) -> list[Block]:
        """Each view's rows as the context's input steps leave them."""
        blocks = context.dataset.select_rows(self.dataset_indices).gather_views(sparse=True)
        if context.validation is None:
            return blocks
        external = context.validation.select_rows(self.external_indices).gather_views(sparse=True)
        return [stack_blocks(parts) for parts in zip(blocks, external, strict=True)]

    def get_columns(self, pipeline: ViewPipeline, block: Block) -> np.ndarray:
        """A block's scaled columns. Folds that share the block and the scaler get the same array."""
        key = id(block), id(pipeline.scaler)
        if key not in self._column_cache:
            columns = to_dense(pipeline.preprocess_rows(block, np.float32))
            # Keeping the operands alive keeps their IDs unique.
            self._column_cache[key] = columns, block, pipeline.scaler
        return self._column_cache[key][0]

    def get_train_indices(self, fold: int | None, view: int | None = None) -> np.ndarray:
        """The rows that a fold model, or for `None` the final model, is fitted on.

        These are the complete rows or, given a `view`, those that have that view and another.
        """
        mask = (
            np.asarray(self.observed.all(axis=0))
            if view is None
            else self.observed[view] & (self.observed.sum(axis=0) > 1)
        )
        indices = np.flatnonzero(mask[: len(self.dataset_indices)])
        return indices if fold is None else np.setdiff1d(indices, self.splits.get_held_out_indices(fold))

    def get_validation_indices(self, fold: int) -> np.ndarray:
        """The complete rows that a fold model is scored on."""
        indices = self.splits.validation_indices[fold][:MAX_PAIRWISE_ROWS]
        return indices[self.observed[:, indices].all(axis=0)]

    @property
    def validation_groups(self) -> np.ndarray | None:
        """The group of each validation row, fold by fold."""
        if self.group_ids is None or len(self.external_indices):
            return None
        return self.group_ids[
            np.concatenate([self.get_validation_indices(fold) for fold in range(len(self.splits))])
        ]

    def supervise(
        self, moments: Moments, features: Sequence[np.ndarray], rows: np.ndarray, weight: float
    ) -> Moments:
        """The moments with extra weight on the covariance of `features` that the outcome explains."""
        targets = encode_supervision(None if self.outcome is None else self.outcome[rows], weight)
        if targets is None:
            return moments
        return supervise_moments(moments, np.hstack([to_dense(view) for view in features]).T @ targets)

    def _keep_usable_folds(self, splits: Splits) -> None:
        self.observed = np.array([get_observed_row_mask(block) for block in self.fold_blocks[0]])
        self.splits = splits
        self.fold_numbers = [
            fold
            for fold in range(len(splits))
            if len(self.get_train_indices(fold)) > 2 and len(self.get_validation_indices(fold)) >= 2
        ]
        self.splits = splits.select_folds(self.fold_numbers)
        self.fold_blocks = [self.fold_blocks[fold] for fold in self.fold_numbers]
        self.fold_steps = [self.fold_steps[fold] for fold in self.fold_numbers]


def sample_indices(row_count: int, max_count: int) -> np.ndarray:
    """At most `max_count` sorted random indices."""
    if row_count <= max_count:
        return np.arange(row_count)
    return np.sort(np.random.default_rng(0).choice(row_count, max_count, replace=False))
