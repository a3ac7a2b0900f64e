"""Splitting a fit's rows once, and refitting the input steps inside each fold to prevent leakage."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from coview.data.blocks import Block, compute_squared_row_norms, stack_blocks
from coview.data.dataset import MultiViewDataset, compute_max_sample_rows
from coview.data.sources import LazyArray, RowIndexer, RowSource
from coview.data.splits import MAX_FOLD_COUNT, NO_ROWS, make_splits
from coview.data.summary import summarize_columns
from coview.data.validation import reject_text_columns
from coview.fitting.fit_context import FitContext, check_views_vary
from coview.preprocessing import Adjust, Step
from coview.preprocessing.scaling import Scaler
from coview.preprocessing.step import apply_steps, fit_steps
from coview.runtime.threads import parallel_map

_MAX_RANKED_ROWS = 200_000

Chains = list[list[Step]]


def split_context(
    context: FitContext, fold_size: float, target_row_count: int, rank_rows: bool
) -> FitContext:
    """The context with its splits.

    With `rank_rows`, rows are assigned to folds by their distance from the mean. The folds, and so the
    model, then depend on no seed and on neither the order nor the units of rows and columns.
    """
    row_order = None
    if rank_rows and context.dataset.total_row_count <= _MAX_RANKED_ROWS:
        row_order = _argsort_by_distance(context)
        context = replace(context, row_ranks=np.argsort(row_order))
    if context.validation is not None:
        return context
    splits = make_splits(
        context.dataset,
        fold_size,
        target_row_count,
        row_order=row_order,
        test_indices=context.held_out_indices,
    )
    row_count = context.dataset.total_row_count
    trainable = [
        fold for fold in range(len(splits)) if len(splits.get_held_out_indices(fold)) <= row_count - 2
    ]
    return replace(context, splits=splits).with_folds(trainable)


@dataclass
class CrossValidation:
    """The contexts of one fit: those of its folds, and that of the final model.

    Attributes:
        raw: The rows before any step, with all folds. Its `held_out_indices` are the test rows.
        chains: Each view's unfitted input steps. Covariate adjustment follows them.
        has_confounds: Whether the learner fits a confound regression, which must not see validation rows.
        notes: Sentences on the steps that were selected.
    """

    raw: FitContext
    chains: Chains
    has_confounds: bool = False
    notes: list[str] = field(default_factory=list)
    _fold_contexts: dict[int, tuple[FitContext, FitContext]] = field(default_factory=dict)
    _full_context: FitContext | None = None

    @property
    def refits_per_fold(self) -> bool:
        """Without steps that learn from rows, all folds share one context and one pass over the rows."""
        has_fitted_steps = any(type(step).fit is not Step.fit for chain in self.chains for step in chain)
        learns = has_fitted_steps or self.has_confounds or self.raw.dataset.covariates is not None
        return learns and len(self.raw.splits) > 0

    def with_n_components(self, n_components: int) -> "CrossValidation":
        """The same folds and fitted steps, for a model with another number of components."""
        return replace(self, raw=replace(self.raw, n_components=n_components))

    def get_fold_contexts(self, max_folds: int = MAX_FOLD_COUNT) -> list[FitContext]:
        """Contexts whose folds, taken in order, are the first `max_folds` folds. There is at least one."""
        folds = range(min(len(self.raw.splits), max_folds))
        if not (self.refits_per_fold and folds):
            shared = replace(self.full_context, held_out_indices=self.raw.held_out_indices)
            return [replace(shared, splits=self.raw.splits.select_folds(folds))]
        missing = [fold for fold in folds if fold not in self._fold_contexts]
        dataset = self.raw.dataset
        # Collectives and file readers are not thread-safe.
        is_parallel = dataset.processes.world_size == 1 and all(
            source.is_in_memory for source in dataset.sources
        )
        contexts = (parallel_map if is_parallel else map)(self._fit_fold_context, missing)
        self._fold_contexts.update(zip(missing, contexts, strict=True))
        return [replace(self._fold_contexts[fold][1], n_components=self.raw.n_components) for fold in folds]

    @property
    def full_context(self) -> FitContext:
        """With every step fitted on all rows."""
        if self._full_context is None:
            context = replace(self.raw.with_folds([]), held_out_indices=NO_ROWS)
            self._full_context = self._finish_context(self._fit_chains(context, self.chains))
        return replace(self._full_context, n_components=self.raw.n_components)

    def get_final_context(self, has_networks: bool) -> FitContext:
        """The context in which the selected model is refitted on all rows.

        Networks are trained once, on fold 0, and depend on the basis that its steps define. So they keep
        those steps. Only the covariate adjustment, which keeps the columns' meaning, is fitted again.
        """
        if not (has_networks and self._fold_contexts):
            return self.full_context
        unadjusted, adjusted = self._fold_contexts[0]
        if self.raw.dataset.covariates is None:
            return adjusted
        return self._finish_context(replace(unadjusted.with_folds([]), held_out_indices=NO_ROWS))

    def _fit_fold_context(self, fold: int) -> tuple[FitContext, FitContext]:
        """A fold's context before and after covariate adjustment."""
        context = replace(
            self.raw.with_folds([fold]), held_out_indices=self.raw.splits.get_held_out_indices(fold)
        )
        unadjusted = self._fit_chains(context, self.chains)
        return unadjusted, self._finish_context(unadjusted)

    def _finish_context(self, context: FitContext) -> FitContext:
        if context.dataset.covariates is not None:
            context = self._fit_chains(context, [[Adjust()] for _ in self.chains])
        for view, source in enumerate(context.dataset.sources):
            reject_text_columns(source, view)
        if any(context.input_steps):
            context = replace(context, summaries=summarize_columns(context.dataset, allow_missing=True))
        if not len(context.splits):
            check_views_vary(context.summaries)
        return context

    def _fit_chains(self, context: FitContext, chains: Chains) -> FitContext:
        steps, dataset = fit_steps_without(context.dataset, chains, context.held_out_indices)
        row_values = [source.stored_values_per_row for source in dataset.sources]
        if any(steps) and len(dataset) * max(len(self.raw.splits), 1) <= compute_max_sample_rows(row_values):
            dataset = dataset.load_rows()
        earlier_steps = context.input_steps or [[] for _ in steps]
        return replace(
            context,
            dataset=dataset,
            validation=context.validation and apply_steps(context.validation, steps),
            input_steps=[earlier + later for earlier, later in zip(earlier_steps, steps, strict=True)],
        )


def fit_steps_without(
    dataset: MultiViewDataset, chains: Sequence[Sequence[Step]], held_out_indices: np.ndarray
) -> tuple[Chains, MultiViewDataset]:
    """Steps that are fitted without some rows, and all rows as those steps leave them."""
    if not (any(chains) and len(held_out_indices)):
        return fit_steps(dataset, chains)
    train_indices = np.delete(np.arange(dataset.total_row_count), held_out_indices)
    steps, training = fit_steps(dataset.select_rows(train_indices), chains)
    # A level that only the held-out rows have is not new to the user, so it must raise no warning.
    subsets = [replace(source, is_subset=True) for source in dataset.sources]
    transformed = apply_steps(replace(dataset, sources=subsets), steps)
    is_training = ~np.isin(dataset.row_offset + np.arange(len(dataset)), held_out_indices)
    positions = np.where(is_training, np.cumsum(is_training) - 1, -1)
    sources = []
    for chain, source, train_source in zip(steps, transformed.sources, training.sources, strict=True):
        if chain:
            read_rows = partial(_read_merged_rows, source, train_source, positions)
            shape = (len(source), *source.schema.shape)
            source = replace(source, values=LazyArray(shape, train_source.dtype, read_rows))
        sources.append(source)
    return steps, replace(transformed, sources=sources)


def _read_merged_rows(
    source: RowSource, training: RowSource, positions: np.ndarray, rows: RowIndexer
) -> Block:
    """A step may map its training rows differently from new ones, as `Reduce` does."""
    indices = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
    is_held_out = positions[indices] < 0
    if is_held_out.all():
        return source.read_block(rows)
    blocks = [training.read_block(positions[indices[~is_held_out]])]
    if is_held_out.any():
        blocks.append(source.read_block(indices[is_held_out]))
    return stack_blocks(blocks)[np.argsort(np.argsort(is_held_out, kind="stable"))]


def _argsort_by_distance(context: FitContext) -> np.ndarray:
    """The indices of all ranks' rows, from the nearest to the mean to the farthest in standardized units."""
    scalers = [Scaler.from_summary(summary, "standard") for summary in context.summaries]
    distances = [np.empty(0)]
    for _, blocks in context.dataset.iter_blocks(sparse=True):
        scaled = [scaler(block, block.dtype.type) for scaler, block in zip(scalers, blocks, strict=True)]
        distances.append(np.sum([compute_squared_row_norms(rows) for rows in scaled], axis=0))
    gathered = context.dataset.processes.all_gather(np.concatenate(distances))
    return np.argsort(np.concatenate(gathered), kind="stable")
