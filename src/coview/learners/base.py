"""A learner cross-validates one kind of model. The resulting candidate is refitted only if it is selected."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from coview.data.blocks import Block
from coview.data.dataset import MultiViewDataset
from coview.data.splits import FOLD_COUNT, MAX_FOLD_COUNT
from coview.fitting.cca_problem import CCAProblem
from coview.fitting.cross_validation import CrossValidation
from coview.fitting.cv_subsample import CVSubsample
from coview.fitting.fit_context import FitContext
from coview.fitting.head_training import HeadTrainer, ModelOutputs, Prediction
from coview.fitting.state import FittedState, TrainingSummary
from coview.fitting.view_pipeline import ViewPipeline
from coview.linalg.moments import Moments
from coview.linalg.solve import Projection
from coview.preprocessing.scaling import ScalingMethod
from coview.runtime.lazy_value import LazyValue
from coview.runtime.limits import LARGE_SAMPLE_ROWS, MAX_SCORED_ROWS
from coview.runtime.threads import limit_blas_threads

#: The most rows and values that a model copies to fit its heads.
MAX_HEAD_VALUES = 2**24


@dataclass(kw_only=True)
class Learner:
    """`scale`, `confounds` and `device` are as the estimators' parameters."""

    scale: bool = True
    confounds: Any = None
    device: str = "auto"

    @property
    def max_folds(self) -> int:
        return MAX_FOLD_COUNT

    @property
    def needs_validation(self) -> bool:
        """Whether validation rows decide a setting, and do not only serve the heads."""
        return True

    def get_validation_target(self, is_scoring_only: bool) -> int:
        """Folds are added, up to `max_folds`, until they hold this many validation rows."""
        return 300 if is_scoring_only else 1000

    def get_fold_size(self, row_count: int) -> float:
        # With so few rows, a fold model must see nearly all of them to resemble the final model.
        fold_count = MAX_FOLD_COUNT if row_count <= 100 else FOLD_COUNT
        return min(row_count / fold_count, MAX_SCORED_ROWS)

    def check_size(self, dataset: MultiViewDataset) -> None:
        """Refuse a problem that is too large, before any row is read."""

    def is_small(self, dataset: MultiViewDataset) -> bool:
        return False

    def get_scaling_methods(self, context: FitContext) -> list[ScalingMethod]:
        return ["standard"] * len(context.summaries)

    def fit_scalers(self, context: FitContext, clip_rare_columns: bool = True) -> list[ViewPipeline]:
        methods = self.get_scaling_methods(context)
        if not self.scale:
            methods = ["none"] * len(methods)
        return context.fit_scalers(methods, self.confounds, clip_rare_columns=clip_rare_columns)

    def cross_validate(self, folds: CrossValidation) -> "Candidate":
        uses_folds = self.needs_validation or not folds.raw.is_scoring_only
        contexts = folds.get_fold_contexts(self.max_folds if uses_folds else 0)
        self.check_size(contexts[0].dataset)
        is_small = self.is_small(contexts[0].dataset)
        with _limit_threads(is_small):
            candidate = self.fit(contexts)
        candidate.is_small = is_small
        return candidate

    def fit(self, contexts: Sequence[FitContext]) -> "Candidate":
        """Choose the settings on the folds of `CrossValidation.get_fold_contexts`."""
        raise NotImplementedError


@dataclass
class Solution:
    """A model of all rows of a context: its features, their scaled moments, and its projections."""

    problem: CCAProblem
    moments: Moments
    projections: list[Projection]

    @property
    def pipelines(self) -> list[ViewPipeline]:
        return self.problem.attach_projections(self.projections)


@dataclass
class FoldModel:
    """Pipelines that end in the components, and in the heads' embedding where that differs."""

    pipelines: list[ViewPipeline]
    encoders: list[ViewPipeline] | None = None

    def compute_outputs(self, blocks: list[Block]) -> ModelOutputs:
        encoded = [pipeline for pipeline in self.pipelines if pipeline.projection]
        components = list(map(ViewPipeline.transform_in_blocks, encoded, blocks))
        if self.encoders is None:
            return ModelOutputs(self.pipelines, blocks, components, components)
        embeddings = list(map(ViewPipeline.transform_in_blocks, self.encoders, blocks))
        return ModelOutputs(self.pipelines, blocks, embeddings, components)


class Candidate:
    """A model with its settings chosen. It keeps none of the user's rows alive."""

    #: Whether it is trained once, on fold 0, and then keeps its features.
    has_networks = False
    is_small = False
    prediction: Prediction = "nonlinear"
    max_folds = MAX_FOLD_COUNT
    ridges: list[float]
    training: TrainingSummary | None = None
    #: If the heads read something other than the components: the final model's pipelines to that.
    encoders: list[ViewPipeline] | None = None

    def solve(self, context: FitContext) -> Solution:
        """Fit the model on all rows of the context."""
        raise NotImplementedError

    def fit_fold_models(self, sample: CVSubsample, n_components: int) -> list[FoldModel]:
        """For each fold of the subsample, the model without that fold's held-out rows."""
        raise NotImplementedError

    def complete_state(self, state: FittedState, solution: Solution) -> None:
        """Record what is particular to the kind of model."""

    def build_state(self, folds: CrossValidation) -> FittedState:
        """Refit on all rows, and plan the heads."""
        context = folds.get_final_context(self.has_networks)
        with _limit_threads(self.is_small):
            solution = self.solve(context)
            state = solution.problem.build_state(context, solution.moments, solution.projections)
        state.training = self.training
        state.is_supervised = context.dataset.outcome is not None and bool(context.outcome_weight)
        self.complete_state(state, solution)
        if not context.is_scoring_only:
            self.plan_heads(state, folds, context)
        return replace(state, views=prepend_input_steps(state.views, context, folds.raw))

    def plan_heads(self, state: FittedState, folds: CrossValidation, context: FitContext) -> None:
        contexts = folds.get_fold_contexts(self.max_folds)
        sample = CVSubsample.from_contexts(contexts, LARGE_SAMPLE_ROWS, MAX_HEAD_VALUES)
        if not (sample.fold_numbers and self.max_folds):
            return
        blocks = (
            sample.fold_blocks[0] if context.dataset is contexts[0].dataset else sample.read_blocks(context)
        )
        final_model = FoldModel(state.views, self.encoders)
        outputs = LazyValue(partial(self._compute_outputs, sample, final_model, blocks, state.n_components))
        projections = [view.projection for view in self.encoders or state.views if view.projection]
        trainer = HeadTrainer(sample, folds.raw, outputs, [len(projections[0].offset)], self.prediction)
        state.heads = trainer.plan_heads(list(projections), with_factors=self.prediction == "linear")

    def _compute_outputs(
        self, sample: CVSubsample, final_model: FoldModel, blocks: list[Block], n_components: int
    ) -> list[ModelOutputs]:
        models = [*self.fit_fold_models(sample, n_components), final_model]
        return list(map(FoldModel.compute_outputs, models, [*sample.fold_blocks, blocks]))


def _limit_threads(is_small: bool) -> AbstractContextManager:
    """NumPy and SciPy each have BLAS threads that spin between calls, which slows small solves."""
    return limit_blas_threads(1) if is_small else nullcontext()


def prepend_input_steps(
    pipelines: list[ViewPipeline], context: FitContext, raw: FitContext
) -> list[ViewPipeline]:
    """Pipelines that start from the user's columns."""
    return [
        replace(pipeline, shape=schema.shape, columns=schema.columns, steps=[*steps, *pipeline.steps])
        for pipeline, schema, steps in zip(pipelines, raw.dataset.schemas, context.input_steps, strict=True)
    ]


def resize_projection(projection: Projection, width: int) -> Projection:
    """The first `width` outputs, padded with zeros: fewer rows may support fewer components."""
    padding = max(width - len(projection.offset), 0)
    weights = np.pad(projection.weights[:, :width], ((0, 0), (0, padding)))
    return Projection(weights, np.pad(projection.offset[:width], (0, padding)))
