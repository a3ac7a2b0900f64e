"""Ridge CCA of fixed features: what the linear and kernel learners share."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.fitting.cca_problem import CCAProblem
from coview.fitting.cv_subsample import CVSubsample
from coview.fitting.fit_context import FitContext
from coview.fitting.head_training import Prediction
from coview.fitting.selection_rule import count_scored_components
from coview.fitting.state import FittedState
from coview.fitting.view_pipeline import ViewPipeline
from coview.learners.base import MAX_HEAD_VALUES, Candidate, FoldModel, Learner, Solution, resize_projection
from coview.linalg.moments import Moments
from coview.linalg.ridge import RidgeSearch
from coview.linalg.solve import Projection, compute_embedding_ridges
from coview.linalg.streaming import FoldMoments
from coview.runtime.limits import check_memory
from coview.runtime.parameters import UpperBound
from coview.runtime.threads import parallel_map

# Below this many operations, neither float32 nor several BLAS threads save time.
_LARGE_PROBLEM_FLOPS = 1e10
_SMALL_PROBLEM_FEATURES = 512


@dataclass(kw_only=True)
class ClosedFormLearner(Learner):
    """Subclasses define `build_problem`. `ridges` has one entry per view: a number, or `None` to search."""

    ridges: Sequence[float | None]

    @property
    def needs_validation(self) -> bool:
        return None in self.ridges

    @property
    def prediction(self) -> Prediction:
        return "nonlinear"

    def count_features(self, dataset: MultiViewDataset) -> list[int]:
        """An upper bound on each view's number of features."""
        return dataset.column_counts

    def tune(self, contexts: Sequence[FitContext], scalers: Sequence[list[ViewPipeline]]) -> Self:
        """A copy with every setting but the ridges chosen, given each context's `fit_scalers`."""
        return self

    def build_problem(self, context: FitContext, pipelines: list[ViewPipeline]) -> CCAProblem:
        """Give the scaling pipelines their feature maps."""
        raise NotImplementedError

    def complete_state(self, state: FittedState) -> None:
        """Record the settings that `tune` chose."""

    def fit(self, contexts: Sequence[FitContext]) -> Candidate:
        scalers = [self.fit_scalers(context) for context in contexts]
        learner = self.tune(contexts, scalers)
        problems = list(map(learner.build_problem, contexts, scalers))
        # With one context and nothing to search, a fold's moments are computed only if the heads need them.
        with_folds = None in self.ridges or any(len(context.held_out_indices) for context in contexts)
        moments = [
            problem.compute_moments(context, with_folds)
            for problem, context in zip(problems, contexts, strict=True)
        ]
        return ClosedFormCandidate(learner, contexts[0], problems, moments)

    def is_small(self, dataset: MultiViewDataset) -> bool:
        counts = self.count_features(dataset)
        flops = dataset.total_row_count * sum(counts) * (sum(counts) + sum(dataset.column_counts))
        return (
            max(counts) <= _SMALL_PROBLEM_FEATURES and flops < _LARGE_PROBLEM_FLOPS and len(dataset) <= 50_000
        )

    def can_use_float32(self, context: FitContext, flops: float, min_ridges: Sequence[float]) -> bool:
        """Whether the input is float32, the problem large, and each ridge above the rounding error."""
        return (
            flops > _LARGE_PROBLEM_FLOPS
            and all(summary.machine_epsilon > 1e-10 for summary in context.summaries)
            and all(
                ridge is None or ridge >= bound for ridge, bound in zip(self.ridges, min_ridges, strict=True)
            )
        )

    def check_memory(self, dataset: MultiViewDataset, job: str, remedy: str, uses_landmarks: bool) -> None:
        """Refuse a fit whose peak memory exceeds what is available."""
        row_count = dataset.total_row_count
        counts = self.count_features(dataset)
        joint = sum(counts) ** 2
        within_views = sum(count**2 for count in counts)
        widest = max(counts) ** 2
        # A factor of each view's covariance, and the cross-covariances; a search keeps those of every fold.
        factors = (within_views + joint) // 2
        fold_count, solving = 0, factors + 2 * widest
        if None in self.ridges:
            validation_count = min(self.get_validation_target(False), row_count)
            fold_count = int(np.ceil(validation_count / self.get_fold_size(row_count)))
            solving = fold_count * factors + joint + 3 * widest
        # The moments of columns are kept both raw and scaled.
        moments = (fold_count + 1) * joint * (1 if uses_landmarks else 2)
        landmarks = within_views + 3 * int(np.dot(counts, dataset.column_counts)) if uses_landmarks else 0
        subsample = min(row_count * sum(dataset.column_counts), MAX_HEAD_VALUES)
        check_memory(8 * (moments + solving + landmarks + subsample), job, remedy)


class ClosedFormCandidate(Candidate):
    """Searches the ridges, given each context's problem and unscaled moments."""

    def __init__(
        self,
        learner: ClosedFormLearner,
        context: FitContext,
        problems: list[CCAProblem],
        moments: list[FoldMoments],
    ) -> None:
        self.learner = learner
        self.prediction = learner.prediction
        self.problems = problems
        self.unscaled_moments = moments
        self._moments = list(map(CCAProblem.scale_moments, problems, moments))
        self._first_dataset = weakref.ref(context.dataset)
        self._outcome_weight = context.outcome_weight
        self._folds = [
            (problem, fold_moments, fold)
            for problem, fold_moments in zip(problems, self._moments, strict=True)
            for fold in range(len(fold_moments.validation_folds))
        ]
        self.ridges = self._select_ridges(context.n_components)

    def solve(self, context: FitContext) -> Solution:
        # A fold's confound regression lacks its validation rows, even where the dataset is shared.
        if context.dataset is self._first_dataset() and self.learner.confounds is None:
            problem, moments = self.problems[0], self._moments[0].total
        else:
            problem = self.learner.build_problem(context, self.learner.fit_scalers(context))
            moments = problem.scale_moments(problem.compute_moments(context)).total
        projections = problem.solve(problem.supervise(moments, context), self.ridges, context.n_components)
        return Solution(problem, moments, projections)

    def complete_state(self, state: FittedState, solution: Solution) -> None:
        state.ridges = self.ridges
        self.learner.complete_state(state)

    def fit_fold_models(self, sample: CVSubsample, n_components: int) -> list[FoldModel]:
        def fit_fold_model(fold: int) -> FoldModel:
            blocks = sample.fold_blocks[fold]
            train_indices = sample.get_train_indices(fold)
            if self._folds:
                problem, fold_moments, index = self._folds[sample.fold_numbers[fold]]
                moments = fold_moments.get_training_moments(index)
            else:
                problem, moments = self.problems[0], self._moments[0].total
                held_out = np.setdiff1d(sample.get_train_indices(None), train_indices)
                if len(held_out):
                    moments -= Moments.from_views(
                        problem.compute_features([block[held_out] for block in blocks])
                    )
            if sample.outcome is not None:
                features = problem.compute_features([block[train_indices] for block in blocks])
                moments = sample.supervise(moments, features, train_indices, self._outcome_weight)
            return FoldModel(problem.attach_projections(self._solve_fold(problem, moments, n_components)))

        return parallel_map(fit_fold_model, range(len(sample.splits)))

    def _solve_fold(self, problem: CCAProblem, moments: Moments, n_components: int) -> list[Projection]:
        """A fold has fewer rows, which may be too few for a ridge of 0, or for any component."""
        ridges = [
            ridge or tiny for ridge, tiny in zip(self.ridges, compute_embedding_ridges(moments), strict=True)
        ]
        try:
            projections = problem.solve(
                moments, ridges, UpperBound(min(n_components, *moments.column_counts))
            )
        except ValueError:
            projections = [Projection(np.empty((count, 0)), np.empty(0)) for count in moments.column_counts]
        return [resize_projection(projection, n_components) for projection in projections]

    def _select_ridges(self, n_components: int) -> list[float]:
        ridges = self.learner.ridges
        if None not in ridges:
            return [float(ridge or 0) for ridge in ridges]
        splits = (
            (moments.get_training_moments(fold), moments.validation_folds[fold], problem.penalties)
            for problem, moments, fold in self._folds
            if moments.validation_folds[fold].row_count
        )
        first = self.problems[0]
        count = count_scored_components(n_components, self._moments[0].total.row_count)
        min_ridge = max(first.min_ridge, 10 * first.tolerance)
        return RidgeSearch(ridges, splits, count, min_ridge=min_ridge).select_ridges()


def with_features(pipelines: Sequence[ViewPipeline], feature_maps: Sequence) -> list[ViewPipeline]:
    return [
        replace(pipeline, features=features)
        for pipeline, features in zip(pipelines, feature_maps, strict=True)
    ]
