"""`preprocess="auto"`: cross-validating candidate input steps with a quick linear CCA."""

from typing import Any

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.data.innovations import find_max_significant_lag
from coview.data.sources import RowSource
from coview.fitting.fit_context import FitContext
from coview.fitting.selection_rule import (
    MODEL_Z_SCORE,
    count_scored_components,
    is_significant_gain,
    score_features,
)
from coview.preprocessing import Categories, Lags, Reduce, Step
from coview.preprocessing.candidates import propose_pipelines
from coview.preprocessing.step import apply_steps, fit_steps
from coview.runtime.limits import MIN_ROWS_TO_SELECT, SMALL_SAMPLE_ROWS
from coview.runtime.parameters import UpperBound, is_auto
from coview.runtime.threads import limit_blas_threads, parallel_map

MAX_LAG = 24
_MAX_VALUES = 6_000_000
_TARGET_VALIDATION_ROWS = 500
# A wide view's leading directions rank its candidates as well as all do. Lags need more of them.
_MAX_DIMENSIONS, _MAX_LAGGED_DIMENSIONS, _REDUCE_DIMENSIONS = 120, 400, 60

Chains = list[list[Step]]


def select_preprocessing_steps(context: FitContext, chains: list[list[Any]]) -> tuple[Chains, list[str]]:
    """The chains with steps in place of each "auto", and a sentence for each view that got any."""
    auto_views = [view for view, chain in enumerate(chains) if any(map(is_auto, chain))]
    if not auto_views:
        return chains, []
    dataset = context.training_dataset
    fixed = [[step for step in chain if not is_auto(step)] for chain in chains]
    for view in auto_views:
        has_encoder = any(isinstance(step, Categories) for step in fixed[view])
        if dataset.sources[view].category_labels and not has_encoder:
            fixed[view].append(Categories())
    evaluator = _ChainEvaluator(context, fixed)
    sample = evaluator.load_sample(dataset, evaluator.max_rows)
    sample = fit_steps(sample, fixed)[1]
    proposals = {view: propose_pipelines(sample, view, context.n_components) for view in auto_views}
    best = [proposals[view][1][0] if view in proposals else [] for view in range(len(chains))]
    if len(sample) >= MIN_ROWS_TO_SELECT:
        # Narrow views come first: they are cheap, and a wide view's reduction depends on them.
        for view in sorted(auto_views, key=dataset.column_counts.__getitem__):
            for chain in proposals[view][1][1:]:
                best = evaluator.select_better(best, view, chain)
        # Lags make a row's features depend on its neighbors, so they need declared sequences.
        if dataset.sequences is not None and not any(step.reach for chain in fixed for step in chain):
            best = _select_lags(evaluator, sample, best, auto_views)
    selected = [first + second for first, second in zip(fixed, best, strict=True)]
    notes = []
    for view in auto_views:
        added = [repr(step) for step in selected[view] if not any(step is given for given in chains[view])]
        if added:
            notes.append(
                f"Steps for {dataset.get_view_name(view)} ({proposals[view][0]}): {', '.join(added)}."
            )
    return selected, notes


def _select_lags(
    evaluator: "_ChainEvaluator", sample: MultiViewDataset, chains: Chains, views: list[int]
) -> Chains:
    # Trends and seasons would favor any lag, so only a delay that they do not explain is tried.
    delay = find_max_significant_lag(sample, MAX_LAG)
    for view in views if delay else ():
        reduced_widths = [step.n_components for step in chains[view] if isinstance(step, Reduce)]
        width = min(reduced_widths, default=sample.column_counts[view])
        window = min(delay + 1, (_MAX_LAGGED_DIMENSIONS // width - 1) // 2)
        if window > 0:
            chains = evaluator.select_better(chains, view, [*chains[view], Lags(window, window)])
    return chains


class _ChainEvaluator:
    """Scores chains of steps on subsamples of the context's folds, refitting the steps in each."""

    def __init__(self, context: FitContext, fixed: Chains) -> None:
        self._context = context
        self._fixed = fixed
        self._folds: list[tuple[MultiViewDataset, MultiViewDataset]] | None = None
        self._feature_cache: dict[tuple[int, str], list[tuple[np.ndarray, np.ndarray]]] = {}
        self._score_cache: dict[str, np.ndarray] = {}
        row_values = sum(source.stored_values_per_row for source in context.dataset.sources)
        row_values = max(context.dataset.processes.all_gather(row_values))
        self.max_rows = int(np.clip(_MAX_VALUES // row_values, SMALL_SAMPLE_ROWS // 4, SMALL_SAMPLE_ROWS))

    @staticmethod
    def load_sample(dataset: MultiViewDataset, max_rows: int) -> MultiViewDataset:
        return dataset.subsample_segments(max_rows, np.random.default_rng(0)).gather_dataset()

    def select_better(self, chains: Chains, view: int, chain: list[Step]) -> Chains:
        """`chains` with `chain` for one view if that scores significantly better, and else as they are."""
        folds = self._get_folds()
        if not folds:
            return chains
        candidate = [*chains[:view], chain, *chains[view + 1 :]]
        scores = self._score_chains(candidate)
        groups = None
        if self._context.dataset.groups is not None and self._context.validation is None:
            groups = np.concatenate([np.asarray(validation.groups) for _, validation in folds])
        is_better = is_significant_gain(scores - self._score_chains(chains), groups, MODEL_Z_SCORE)
        # Without an association, any difference between chains is noise.
        return candidate if is_better and is_significant_gain(scores, groups, MODEL_Z_SCORE) else chains

    def _get_folds(self) -> list[tuple[MultiViewDataset, MultiViewDataset]]:
        if self._folds is None:
            self._folds = []
            target_count = _TARGET_VALIDATION_ROWS // (5 if self._context.is_scoring_only else 1)
            for fold in range(self._context.fold_count):
                if sum(len(validation) for _, validation in self._folds) >= target_count:
                    break
                train, validation = self._context.split_fold(fold)
                steps, train = fit_steps(self.load_sample(train, self.max_rows), self._fixed)
                validation = apply_steps(self.load_sample(validation, self.max_rows // 3), steps)
                if min(len(train), len(validation)) >= 3:
                    self._folds.append((train, validation))
        return self._folds

    def _score_chains(self, chains: Chains) -> np.ndarray:
        key = repr(chains)
        if key not in self._score_cache:
            by_view = [self._compute_features(view, chains) for view in range(len(chains))]
            folds: list[Any] = [tuple(zip(*views, strict=True)) for views in zip(*by_view, strict=True)]
            if not all(rows.any() for train, _ in folds for rows in train):
                return np.zeros(sum(len(validation[0]) for _, validation in folds))
            min_width = min(rows.shape[1] for train, _ in folds for rows in train)
            count = count_scored_components(UpperBound(min_width), len(folds[0][0][0]))
            # Steps change one view's spectrum, so a ridge shared by the views would favor some chains.
            with limit_blas_threads(1):
                self._score_cache[key] = score_features(folds, count, [None] * len(chains), per_view=True)
        return self._score_cache[key]

    def _compute_features(self, view: int, chains: Chains) -> list[tuple[np.ndarray, np.ndarray]]:
        key = (view, repr(chains[view]))
        if key not in self._feature_cache:
            # A step looks at the other views only as they are before their reduction and lags.
            needed = [[step for step in chain if not (step.sets_scale or step.reach)] for chain in chains]
            needed[view] = chains[view]
            if not any(step.reach for step in chains[view]):
                needed[view] = [
                    Reduce(_REDUCE_DIMENSIONS) if isinstance(s, Reduce) else s for s in chains[view]
                ]

            def compute_fold_features(
                fold: tuple[MultiViewDataset, MultiViewDataset],
            ) -> tuple[np.ndarray, np.ndarray]:
                steps, train = fit_steps(fold[0], needed)
                return _standardize_and_reduce(train.sources[view], apply_steps(fold[1], steps).sources[view])

            self._feature_cache[key] = parallel_map(compute_fold_features, self._get_folds())
        return self._feature_cache[key]


def _standardize_and_reduce(train_source: RowSource, source: RowSource) -> tuple[np.ndarray, np.ndarray]:
    """Scaled training and validation rows; wide ones in the training rows' leading principal subspace."""
    train = train_source.read_dense().astype(np.float64)
    validation = source.read_dense().astype(np.float64)
    mean = np.nansum(train, axis=0) / np.sum(train == train, axis=0).clip(1)
    for rows in (train, validation):
        rows -= mean
        rows[np.isnan(rows)] = 0
    stds = np.sqrt(np.einsum("ij,ij->j", train, train) / len(train))
    has_common_scale = train_source.steps and train_source.steps[-1].sets_scale
    stds = np.where(stds > 1e-12 * np.abs(mean), stds.mean() if has_common_scale else stds, np.inf)
    train /= stds
    validation /= stds
    max_dimensions = (
        _MAX_LAGGED_DIMENSIONS if any(step.reach for step in train_source.steps) else _MAX_DIMENSIONS
    )
    if train.shape[1] <= min(max_dimensions, len(train)) or not train.any():
        return train[:, :max_dimensions], validation[:, :max_dimensions]
    basis = train
    if len(train) > max_dimensions:
        sketch = np.random.default_rng(0).standard_normal((len(train), max_dimensions))
        basis = np.linalg.qr(train @ (train.T @ sketch))[0].T @ train
    # A QR decomposition of so many columns would take ten times as long as their Gram matrix does.
    eigenvalues, eigenvectors = np.linalg.eigh(basis @ basis.T)
    kept = eigenvalues > 1e-12 * eigenvalues[-1]
    whitening = eigenvectors[:, kept] / np.sqrt(eigenvalues[kept])
    return train @ basis.T @ whitening, validation @ basis.T @ whitening
