"""The ensemble learner behind `AutoCCA`: selected base models side by side, and one CCA of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.data.splits import FOLD_COUNT
from coview.fitting.cca_problem import MAX_REGRESSION_ROWS, CCAProblem
from coview.fitting.cross_validation import CrossValidation
from coview.fitting.cv_subsample import CVSubsample
from coview.fitting.ensemble_features import EnsembleFeatures
from coview.fitting.fit_context import FitContext, select_evenly
from coview.fitting.head_training import HeadTrainer, ModelOutputs
from coview.fitting.state import EnsembleSummary, FittedState
from coview.fitting.view_pipeline import ViewPipeline
from coview.learners.base import Candidate, Learner, Solution, prepend_input_steps, resize_projection
from coview.learners.closed_form import with_features
from coview.learners.ensemble_cca import select_component_count, solve_ensemble_cca
from coview.learners.ensemble_selection import (
    MAX_EMBEDDING_WIDTH,
    EnsembleSelector,
    Views,
    resize_pipelines,
    scale_views,
)
from coview.learners.linear import LinearLearner
from coview.linalg.moments import Moments
from coview.linalg.solve import Projection
from coview.preprocessing.scaling import ScalingMethod
from coview.runtime.device import resolve_device
from coview.runtime.distributed import ProcessGroup
from coview.runtime.lazy_value import LazyValue
from coview.runtime.limits import MAX_PAIRWISE_ROWS
from coview.runtime.parameters import UpperBound

if TYPE_CHECKING:
    from coview.learners.deep import DeepLearner

T = TypeVar("T")

MAX_SUBSAMPLE_ROWS, _MAX_SUBSAMPLE_VALUES = 60_000, 90_000_000
# Below this many rows the solves are small, and BLAS threads cost more than they save.
_MIN_ROWS_FOR_THREADS = 1500


@dataclass(kw_only=True)
class EnsembleLearner(Learner):
    """Selects among base models on a subsample.

    Attributes:
        names: The base models to try.
        ridges: Of the linear base model.
        deep: The learner of the "deep" base model, if that is tried.
        selects_count: Whether the number of components is chosen on the validation rows.
    """

    names: Sequence[str]
    ridges: Sequence[float | None]
    deep: "DeepLearner | None"
    selects_count: bool

    @property
    def max_folds(self) -> int:
        # Networks are trained once, so all base models are compared on that fold.
        return FOLD_COUNT if self.deep is None else 1

    def get_validation_target(self, is_scoring_only: bool) -> int:
        return 70 if is_scoring_only else 600

    def get_fold_size(self, row_count: int) -> float:
        return min(row_count / FOLD_COUNT, MAX_PAIRWISE_ROWS)

    def is_small(self, dataset: MultiViewDataset) -> bool:
        return dataset.total_row_count < _MIN_ROWS_FOR_THREADS

    def get_scaling_methods(self, context: FitContext) -> list[ScalingMethod]:
        return ["channel" if is_image_shape(schema.shape) else "robust" for schema in context.dataset.schemas]

    def fit(self, contexts: Sequence[FitContext]) -> "EnsembleCandidate":
        first = contexts[0]
        sample = CVSubsample.from_contexts(contexts, MAX_SUBSAMPLE_ROWS, _MAX_SUBSAMPLE_VALUES)
        if not sample.fold_numbers:
            raise ValueError(
                f"AutoCCA cannot hold any of these {first.dataset.total_row_count} rows out. Use LinearCCA."
            )
        scalers = [
            pipelines
            for context in contexts
            for pipelines in [self.fit_scalers(context)] * context.fold_count
        ]
        scalers = [scalers[fold] for fold in sample.fold_numbers]
        candidate = EnsembleCandidate(self, first, sample, scalers)

        def select_models() -> tuple[EnsembleSummary, bool]:
            columns = [
                list(map(sample.get_columns, *fold)) for fold in zip(scalers, sample.fold_blocks, strict=True)
            ]
            shapes = [p.shape if is_image_shape(p.shape) else (-1,) for p in scalers[0]]
            min_width = 1 if self.selects_count else first.n_components
            selector = candidate.selector = EnsembleSelector(first, sample, columns, shapes, min_width)
            linear = LinearLearner(scale=False, device=self.device, ridges=self.ridges)
            selector.select_models(self.names, linear, self.deep)
            return EnsembleSummary(
                selector.weights, selector.trials, selector.information
            ), selector.beats_linear

        candidate.summary, beats_linear = _run_on_first_rank(first.dataset.processes, select_models)
        candidate.has_networks = "deep" in candidate.summary.weights
        is_nonlinear = candidate.summary.weights.keys() != {"linear"}
        candidate.prediction = "nonlinear" if is_nonlinear else "linear"
        candidate.beats_linear = beats_linear and is_nonlinear
        return candidate


@dataclass
class _RefittedEnsemble:
    """Per fold model and, last, the final model: each view's feature map and subsample embedding."""

    features: list[list[EnsembleFeatures]]
    embeddings: list[Views]
    dimension_weights: np.ndarray
    ridges: list[float]


class EnsembleCandidate(Candidate):
    """The selected base models. Unlike other candidates, it must be refitted while its rows are at hand."""

    #: On rank 0 only.
    selector: EnsembleSelector
    summary: EnsembleSummary
    #: Whether the nonlinear base models add enough to give up plain linear CCA.
    beats_linear: bool

    def __init__(
        self,
        learner: EnsembleLearner,
        context: FitContext,
        sample: CVSubsample,
        scalers: list[list[ViewPipeline]],
    ) -> None:
        self._learner = learner
        self._first_context = context
        self._sample = sample
        self._scalers = scalers

    def solve(self, context: FitContext) -> Solution:
        sample, dataset = self._sample, context.dataset
        scalers, self._blocks = self._scalers[0], sample.fold_blocks[0]
        if dataset is not self._first_context.dataset or self._learner.confounds is not None:
            self._blocks = sample.read_blocks(context)
            # Networks depend on the scale of their input.
            scalers = scalers if self.has_networks else self._learner.fit_scalers(context)
        columns = list(map(sample.get_columns, scalers, self._blocks))
        self._ensemble = ensemble = _run_on_first_rank(dataset.processes, lambda: self._refit_models(columns))
        pipelines = with_features(scalers, ensemble.features[-1])
        flops = dataset.total_row_count * sum(pipeline.flops_per_row for pipeline in pipelines)
        problem = CCAProblem(pipelines, device=resolve_device(self._learner.device, flops))
        indices = sample.get_train_indices(None)
        if len(indices) == dataset.total_row_count:
            moments = Moments.from_rows(ensemble.embeddings[-1], indices)
        else:
            moments = problem.compute_moments(context).total
        n_components = self._select_component_count() if self._learner.selects_count else context.n_components
        projections = solve_ensemble_cca(
            problem.supervise(moments, context), ensemble.dimension_weights, n_components
        )
        return Solution(problem, moments, projections)

    def complete_state(self, state: FittedState, solution: Solution) -> None:
        state.ensemble = self.summary
        state.ridges = self._ensemble.ridges

    def plan_heads(self, state: FittedState, folds: CrossValidation, context: FitContext) -> None:
        sample, ensemble = self._sample, self._ensemble
        pipelines = [
            *(self._build_fold_pipelines(fold, state.n_components) for fold in range(len(sample.splits))),
            state.views,
        ]
        outputs = []
        for views, blocks, embeddings in zip(
            pipelines, [*sample.fold_blocks, self._blocks], ensemble.embeddings, strict=True
        ):
            components = [
                view.projection(rows) for view, rows in zip(views, embeddings, strict=True) if view.projection
            ]
            outputs.append(ModelOutputs(views, blocks, embeddings, components))
        trainer = HeadTrainer(
            sample, folds.raw, LazyValue(lambda: outputs), ensemble.features[-1][0].widths, self.prediction
        )
        state.heads = trainer.plan_heads([None] * len(state.views), with_factors=True)
        state.heads.fit_pending()

    def build_fold_state(self, folds: CrossValidation, state: FittedState) -> FittedState:
        """After `build_state`, fold 0's model, which has seen no test row. Use it only to transform rows."""
        context = replace(self._first_context, input_steps=self._sample.fold_steps[0])
        pipelines = prepend_input_steps(self._build_fold_pipelines(0, state.n_components), context, folds.raw)
        return replace(state, views=pipelines, heads=None, n_samples=len(self._sample.get_train_indices(0)))

    def _refit_models(self, columns: Views) -> _RefittedEnsemble:
        selector = self.selector
        is_shared = columns[0] is selector.fold_columns[0][0]
        context = selector.contexts[0] if is_shared else selector.make_context(columns, selector.shapes)
        inputs = [*selector.fold_columns, columns]
        pipelines: list[list[list[ViewPipeline]]] = []
        embeddings: list[list[Views]] = []
        for model in selector.models.values():
            model_context, model_inputs = context, inputs
            if model.stacking_scales is not None:
                model_inputs = [scale_views(views, model.stacking_scales) for views in embeddings[0]]
                model_context = selector.make_context(model_inputs[-1])
            final = model.fold_pipelines[0]
            if not model.candidate.has_networks:
                solution = model.candidate.solve(replace(model_context, n_components=UpperBound(model.width)))
                final = resize_pipelines(solution.pipelines, model.width)
            pipelines.append([*model.fold_pipelines, final])
            by_view = [
                _embed_together([fold[view] for fold in pipelines[-1]], [fold[view] for fold in model_inputs])
                for view in range(len(columns))
            ]
            embeddings.append(list(map(list, zip(*by_view, strict=True))))
        scales = [model.stacking_scales for model in selector.models.values()]
        return _RefittedEnsemble(
            [
                [EnsembleFeatures(list(view), scales) for view in zip(*fold, strict=True)]
                for fold in zip(*pipelines, strict=True)
            ],
            [[np.hstack(view) for view in zip(*fold, strict=True)] for fold in zip(*embeddings, strict=True)],
            selector.dimension_weights,
            selector.linear_candidate.ridges,
        )

    def _compute_fold_moments(self, fold: int) -> tuple[Moments, np.ndarray]:
        indices = select_evenly(self._sample.get_train_indices(fold), MAX_REGRESSION_ROWS)
        return Moments.from_rows(self._ensemble.embeddings[fold], indices), indices

    def _select_component_count(self) -> int:
        sample, ensemble = self._sample, self._ensemble
        folds = [
            (
                self._compute_fold_moments(fold)[0],
                [rows[sample.get_validation_indices(fold)] for rows in views],
            )
            for fold, views in enumerate(ensemble.embeddings[:-1])
        ]
        max_count = min(
            MAX_EMBEDDING_WIDTH,
            max(ensemble.features[-1][0].widths),
            len(sample.get_train_indices(None)) // 5,
        )
        return select_component_count(
            folds, ensemble.dimension_weights, max(max_count, 1), sample.validation_groups
        )

    def _build_fold_pipelines(self, fold: int, n_components: int) -> list[ViewPipeline]:
        ensemble = self._ensemble
        moments, indices = self._compute_fold_moments(fold)
        if self._sample.outcome is not None:
            features = [rows[indices] for rows in ensemble.embeddings[fold]]
            moments = self._sample.supervise(moments, features, indices, self._first_context.outcome_weight)
        projections = solve_ensemble_cca(moments, ensemble.dimension_weights, UpperBound(n_components))
        problem = CCAProblem(with_features(self._scalers[fold], ensemble.features[fold]))
        return problem.attach_projections([resize_projection(p, n_components) for p in projections])


def is_image_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) in (2, 3) and min(shape[-2:]) > 1


def _embed_together(pipelines: Sequence[ViewPipeline], inputs: Views) -> Views:
    """Each pipeline's output on its input. Features that several pipelines share are computed once."""
    groups: dict[tuple[int, int, int], list[int]] = {}
    for index, (pipeline, rows) in enumerate(zip(pipelines, inputs, strict=True)):
        groups.setdefault((id(pipeline.scaler), id(pipeline.features), id(rows)), []).append(index)
    outputs: dict[int, np.ndarray] = {}
    for indices in groups.values():
        projections: list[Any] = [pipelines[index].projection for index in indices]
        joined = Projection(
            np.hstack([p.weights for p in projections]), np.concatenate([p.offset for p in projections])
        )
        embedding = replace(pipelines[indices[0]], projection=joined).transform_in_blocks(inputs[indices[0]])
        outputs.update(zip(indices, np.hsplit(embedding, len(indices)), strict=True))
    return [outputs[index] for index in range(len(pipelines))]


def _run_on_first_rank(processes: ProcessGroup, function: Callable[[], T]) -> T:
    """Every rank gets rank 0's result, or its error."""
    result: Any = None
    with processes.propagate_errors():
        if processes.rank == 0:
            result = function()
    return processes.all_gather(result)[0]
