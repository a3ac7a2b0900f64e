"""The sparse linear learner: each component uses at most a given number of columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coview.data.blocks import to_dense
from coview.data.dataset import MultiViewDataset
from coview.features.kernels import KernelFeatures
from coview.fitting.cca_problem import CCAProblem
from coview.fitting.cv_subsample import CVSubsample
from coview.fitting.fit_context import FitContext, encode_supervision
from coview.fitting.state import FittedState
from coview.fitting.view_pipeline import ViewPipeline
from coview.learners.base import MAX_HEAD_VALUES, Candidate, FoldModel, Learner, Solution, resize_projection
from coview.learners.closed_form import with_features
from coview.learners.sparsity_search import select_nonzero_counts
from coview.linalg.moments import Moments
from coview.linalg.solve import Projection, Whitener, sort_by_correlation, standardize_weights
from coview.linalg.sparse_weights import fit_sparse_weights
from coview.linalg.streaming import compute_fold_moments
from coview.runtime.limits import MAX_PAIRWISE_ROWS, check_memory
from coview.runtime.parameters import UpperBound, validate_n_components

# Past this many columns in all, the search works on the rows and not on their covariance.
_MAX_COVARIANCE_COLUMNS = 8000
# Models that are only scored need not converge.
_MAX_ITERATIONS, _MAX_SCORING_ITERATIONS = 100, 12


@dataclass(kw_only=True)
class SparseLearner(Learner):
    """Per view, `nonzero_counts` has a count, `None` (all) or 0 (search); `ridges` a number or `None`."""

    ridges: Sequence[float | None]
    nonzero_counts: Sequence[int | None]

    @property
    def needs_validation(self) -> bool:
        return 0 in self.nonzero_counts

    def fit_scalers(self, context: FitContext, clip_rare_columns: bool = True) -> list[ViewPipeline]:
        return super().fit_scalers(context, clip_rare_columns=None in self.ridges)

    def fit(self, contexts: Sequence[FitContext]) -> Candidate:
        first = contexts[0]
        scalers = [self.fit_scalers(context) for context in contexts]
        fold_scalers = [
            pipelines
            for pipelines, context in zip(scalers, contexts, strict=True)
            for _ in range(context.fold_count)
        ]
        # A ridge of a few times a column's variance lets correlated columns be selected together.
        ridges = [
            3 * pipeline.scaler.variance / pipeline.input_width if ridge is None else ridge
            for pipeline, ridge in zip(scalers[0], self.ridges, strict=True)
        ]
        counts = list(self.nonzero_counts)
        if self.needs_validation:
            sample = CVSubsample.from_contexts(contexts, MAX_PAIRWISE_ROWS, MAX_HEAD_VALUES // 2)
            counts = select_nonzero_counts(first, sample, fold_scalers, ridges, counts)
        return _SparseCandidate(self, fold_scalers, ridges, counts, first.outcome_weight)


@dataclass
class _SparseCandidate(Candidate):
    """Its features are the sparse components themselves."""

    learner: SparseLearner
    fold_scalers: list[list[ViewPipeline]]
    ridges: list[float]
    nonzero_counts: list[int | None]
    outcome_weight: float
    prediction = "components"

    def solve(self, context: FitContext) -> Solution:
        dataset = context.dataset
        pipelines = self.learner.fit_scalers(context)
        n_components = validate_n_components(
            context.n_components, min(dataset.column_counts), "a view has fewer columns"
        )
        targets = context.compute_supervision_targets()
        rows = _load_search_rows(dataset, CCAProblem(pipelines), allows_covariance=targets is None)
        if targets is not None:
            targets = np.vstack(dataset.processes.all_gather(targets))
        iterations = _MAX_SCORING_ITERATIONS if context.is_scoring_only else _MAX_ITERATIONS
        problem = self._fit_problem(pipelines, rows, n_components, targets, iterations)
        moments = problem.compute_moments(context).total
        return Solution(problem, moments, _standardize_components(moments, keeps_order=targets is not None))

    def complete_state(self, state: FittedState, solution: Solution) -> None:
        state.ridges = self.ridges
        state.nonzero_counts = self._resolve_counts(state.views)

    def fit_fold_models(self, sample: CVSubsample, n_components: int) -> list[FoldModel]:
        """The choice of columns follows the pairing, so each fold makes it again."""
        models = []
        for fold, blocks in enumerate(sample.fold_blocks):
            pipelines = self.fold_scalers[sample.fold_numbers[fold]]
            indices = sample.get_train_indices(fold)
            rows = [
                to_dense(pipeline.preprocess_rows(block[indices]))
                for pipeline, block in zip(pipelines, blocks, strict=True)
            ]
            targets = encode_supervision(
                None if sample.outcome is None else sample.outcome[indices], self.outcome_weight
            )
            centered = [view - view.mean(axis=0) for view in rows]
            problem = self._fit_problem(
                pipelines, centered, UpperBound(n_components), targets, _MAX_SCORING_ITERATIONS
            )
            moments = Moments.from_views(problem.compute_features([block[indices] for block in blocks]))
            projections = _standardize_components(moments, keeps_order=targets is not None)
            models.append(
                FoldModel(
                    problem.attach_projections([resize_projection(p, n_components) for p in projections])
                )
            )
        return models

    def _resolve_counts(self, pipelines: Sequence[ViewPipeline]) -> list[int]:
        return [
            count or pipeline.preprocessed_width
            for count, pipeline in zip(self.nonzero_counts, pipelines, strict=True)
        ]

    def _fit_problem(
        self,
        pipelines: list[ViewPipeline],
        rows: list[np.ndarray],
        n_components: int,
        targets: np.ndarray | None,
        iterations: int,
    ) -> CCAProblem:
        counts = self._resolve_counts(pipelines)
        weights = fit_sparse_weights(rows, counts, self.ridges, n_components, targets, iterations)
        return CCAProblem(with_features(pipelines, [KernelFeatures(view.T) for view in weights]))


def _standardize_components(moments: Moments, keeps_order: bool) -> list[Projection]:
    if keeps_order:
        return standardize_weights(moments, [np.eye(count) for count in moments.column_counts])
    return sort_by_correlation(moments)


def _load_search_rows(
    dataset: MultiViewDataset, scaling: CCAProblem, allows_covariance: bool
) -> list[np.ndarray]:
    column_count = sum(dataset.column_counts)
    if allows_covariance and column_count < min(dataset.total_row_count, _MAX_COVARIANCE_COLUMNS):
        # The search sees rows only through their covariance, so a few rows with the same covariance suffice.
        moments = compute_fold_moments(dataset, scaling.compute_features, dataset.column_counts).total
        root = np.pad(Whitener.from_matrix(moments.scatter).whiten_columns(moments.scatter), ((0, 1), (0, 0)))
        factor = np.sqrt((len(root) - 1) / (moments.row_count - 1))
        return [root[:, span] * factor for span in moments.view_slices]
    job = "A sparse fit of wide views, or with an outcome, holds all rows in memory, and this one"
    check_memory(32 * dataset.total_row_count * column_count, job, "Fit it on a sample of the rows.")
    return scaling.compute_features(dataset.gather_views())
