"""The deep learner: networks that are trained once, on fold 0, and a projection of their outputs."""

import hashlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from coview.data.dataset import MultiViewDataset
from coview.data.splits import NO_ROWS
from coview.fitting.cca_problem import EMBEDDING_RANK_TOLERANCE, CCAProblem
from coview.fitting.cv_subsample import CVSubsample
from coview.fitting.fit_context import FitContext
from coview.fitting.state import FittedState, TrainingSummary
from coview.fitting.view_pipeline import ViewPipeline
from coview.learners.base import Candidate, FoldModel, Learner, Solution, resize_projection
from coview.linalg.moments import Moments
from coview.linalg.solve import Projection, compute_embedding_ridges, solve_cca
from coview.preprocessing.scaling import ScalingMethod
from coview.runtime.device import disable_tf32, resolve_device
from coview.runtime.limits import MAX_SCORED_ROWS, MIN_ROWS_TO_SELECT
from coview.runtime.parameters import UpperBound, is_auto
from coview.training.checkpoint import Checkpoint
from coview.training.config import Architecture, compute_validation_size
from coview.training.gradients import seed_global_generators
from coview.training.run import TrainingSpec, train_networks

_CHECKPOINT_IGNORED_PARAMS = ("checkpoint_dir", "verbose", "device", "correlation_power", "outcome_weight")


class DeepMethod(Protocol):
    """What sets one deep method apart from the others."""

    def _build_training_spec(self, context: FitContext, pipelines: list[ViewPipeline]) -> TrainingSpec: ...

    def _fit_output_projections(self, outputs: Moments, n_components: int) -> list[Projection]: ...

    def _complete_state(self, state: FittedState, outputs: Moments) -> None: ...


@dataclass(kw_only=True)
class DeepLearner(Learner):
    """Trains the networks of a deep method.

    Attributes:
        method: The objective and the final projection.
        name: The method's name in messages and checkpoints.
        params: The estimator's parameters.
        validation_size: The number of rows to hold out for early stopping, or 0.
        is_canonical: Whether the method ends in a CCA, which an outcome can supervise.
        compares_with_linear: Whether the networks must beat their linear initialization.
    """

    method: DeepMethod
    name: str
    params: Mapping[str, Any]
    validation_size: int
    is_canonical: bool
    compares_with_linear: bool

    @classmethod
    def for_row_count(cls, row_count: int, n_components: int, **fields: Any) -> "DeepLearner":
        size = compute_validation_size(fields["params"], row_count, n_components)
        if fields["compares_with_linear"] and not size and row_count >= MIN_ROWS_TO_SELECT:
            size = row_count // 4
        return cls(validation_size=size if fields["params"]["early_stopping"] else 0, **fields)

    @property
    def max_folds(self) -> int:
        return min(self.validation_size, 1)

    def get_fold_size(self, row_count: int) -> float:
        return self.validation_size or super().get_fold_size(row_count)

    def get_scaling_methods(self, context: FitContext) -> list[ScalingMethod]:
        is_image_view = Architecture.from_params(self.params, context.dataset).is_image_view
        return ["channel" if is_image else "robust" for is_image in is_image_view]

    def fit(self, contexts: Sequence[FitContext]) -> Candidate:
        context = contexts[0]
        device = torch.device(resolve_device(self.device))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        pipelines = self.fit_scalers(context)
        training, validation = self._split_rows(context)
        checkpoint = None
        if self.params["checkpoint_dir"] is not None:
            fingerprint = self._compute_checkpoint_fingerprint(context)
            checkpoint = Checkpoint(self.params["checkpoint_dir"], fingerprint, context.dataset.processes)
            if checkpoint.saved_state is not None:
                context = replace(context, seed=checkpoint.saved_state[0]["seed"])
        spec = self.method._build_training_spec(context, pipelines)
        spec = replace(spec, compare_with_linear=self.compares_with_linear)
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.enable_grad(), disable_tf32(device):
            seed_global_generators(context.seed, device)
            problem, summary = train_networks(
                self.name, self.params, context, training, validation, pipelines, spec, device, checkpoint
            )
        return _DeepCandidate(self, context, training, problem, summary)

    def _split_rows(self, context: FitContext) -> tuple[MultiViewDataset, MultiViewDataset | None]:
        if not (self.params["early_stopping"] and context.fold_count):
            return context.training_dataset, None
        training, validation = context.split_fold(0)
        min_rows = max(context.n_components, 2)
        if min(training.total_row_count, validation.total_row_count) > min_rows:
            return training, validation
        is_default = is_auto(self.params["early_stopping"]) and is_auto(self.params["validation_fraction"])
        if is_default and context.validation is None:
            return context.training_dataset, None
        raise ValueError(
            f"The validation split has {validation.total_row_count} pairs and leaves "
            f"{training.total_row_count} for training, but each needs more than {min_rows} for "
            f"n_components={context.n_components}. Change it, or use early_stopping=False."
        )

    def _compute_checkpoint_fingerprint(self, context: FitContext) -> dict[str, str]:
        """What a checkpoint must share with this fit."""
        dataset = context.dataset
        fingerprint = {"method": self.name, "number of rows per process": repr(dataset.row_counts_by_rank)}
        for name, value in self.params.items():
            items = value if isinstance(value, list | tuple) else [value]
            modules = [str(item) for item in items if isinstance(item, torch.nn.Module)]
            if isinstance(value, np.random.RandomState | np.random.Generator):
                fingerprint[name] = "a generator"
            elif name not in _CHECKPOINT_IGNORED_PARAMS:
                fingerprint[name] = repr(modules or value)
        digest = hashlib.sha256(repr([tuple(schema) for schema in dataset.schemas]).encode())
        arrays = [array for summary in context.summaries for array in (summary.mean, summary.sketch)]
        if context.validation is not None:
            arrays += context.validation.subsample_rows(MAX_SCORED_ROWS).gather_views()
        for array in arrays:
            digest.update(array.tobytes())
        split = np.concatenate([NO_ROWS, *context.splits.validation_indices, context.splits.excluded_indices])
        return fingerprint | {
            "data": digest.hexdigest(),
            "validation rows": hashlib.sha256(split.tobytes()).hexdigest(),
        }


class _DeepCandidate(Candidate):
    has_networks = True

    def __init__(
        self,
        learner: DeepLearner,
        context: FitContext,
        training: MultiViewDataset,
        problem: CCAProblem,
        summary: TrainingSummary,
    ) -> None:
        self.training = summary
        self.max_folds = min(summary.settings["held_out_pairs"], 1)
        self._learner = learner
        self._problem = problem
        self._dataset = weakref.ref(context.dataset)
        self._outcome_weight = context.outcome_weight if learner.is_canonical else 0.0
        self._held_out_indices = context.held_out_indices
        if self.max_folds and len(context.splits):
            self._held_out_indices = context.splits.get_held_out_indices(0)
        self._training_moments = moments = problem.compute_moments(replace(context, dataset=training)).total
        varies = all(moments.scatter[span, span].any() for span in moments.view_slices)
        if not (np.isfinite(moments.scatter).all() and varies):
            raise ValueError("Training collapsed: a view's embedding does not vary. Lower learning_rate.")
        if problem.encoder_count == 1:
            self.prediction = "decoder"
        else:
            # Networks fit their training rows so closely that a CCA of all rows would adapt to the others.
            width = UpperBound(moments.column_counts[0])
            ridges = compute_embedding_ridges(moments)
            self.encoders = problem.attach_projections(
                solve_cca(moments, ridges, width, tolerance=EMBEDDING_RANK_TOLERANCE)
            )

    def solve(self, context: FitContext) -> Solution:
        problem, moments = self._problem, self._training_moments
        if context.dataset is not self._dataset() or (
            context.has_missing_views and len(self._held_out_indices)
        ):
            moments = problem.compute_moments(context).total
        elif len(self._held_out_indices):
            moments += problem.compute_moments(
                replace(context, dataset=context.dataset.select_rows(self._held_out_indices))
            ).total
        supervised = problem.supervise(moments, replace(context, outcome_weight=self._outcome_weight))
        return Solution(
            problem, moments, self._learner.method._fit_output_projections(supervised, context.n_components)
        )

    def complete_state(self, state: FittedState, solution: Solution) -> None:
        self._learner.method._complete_state(state, solution.moments)

    def fit_fold_models(self, sample: CVSubsample, n_components: int) -> list[FoldModel]:
        moments = self._training_moments
        if sample.outcome is not None and self._outcome_weight:
            indices = sample.get_train_indices(0)
            features = self._problem.compute_features([block[indices] for block in sample.fold_blocks[0]])
            moments = sample.supervise(moments, features, indices, self._outcome_weight)
        projections = self._learner.method._fit_output_projections(moments, UpperBound(n_components))
        projections = [resize_projection(projection, n_components) for projection in projections]
        return [FoldModel(self._problem.attach_projections(projections), self.encoders)]
