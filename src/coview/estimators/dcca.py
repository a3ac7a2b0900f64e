"""Deep CCA, and deep canonically correlated autoencoders."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.data.sources import to_row_source
from coview.estimators.autoencoders import Autoencoder, list_self_decoding_targets
from coview.estimators.canonical import CanonicalEstimator
from coview.estimators.deep import DeepEstimator
from coview.fitting.cca_problem import EMBEDDING_RANK_TOLERANCE
from coview.fitting.cross_validation import CrossValidation
from coview.fitting.fit_context import FitContext
from coview.fitting.state import FittedState
from coview.fitting.view_pipeline import ViewPipeline
from coview.learners.base import Candidate
from coview.learners.linear import LinearLearner
from coview.linalg.moments import Moments
from coview.linalg.solve import (
    Projection,
    compute_embedding_ridges,
    solve_cca,
    sort_by_correlation,
    standardize_weights,
)
from coview.runtime import parameters

if TYPE_CHECKING:
    from coview.training.run import TrainingSpec

_SOLVERS = ("auto", "contrastive", "blend", "trace", "ey")
_TRACE_RIDGE = 1e-4
_INITIAL_INDEPENDENCE_WEIGHT = 0.3
# A smooth network under the contrastive loss repeats little anyway; a strong penalty distorts weak factors.
_SMOOTH_INDEPENDENCE_WEIGHT = 0.05
_PRIVATE_INDEPENDENCE_WEIGHT = 0.02


@dataclass(eq=False, repr=False, kw_only=True)
class DCCA(DeepEstimator, CanonicalEstimator):
    """Trains a network per view so that their embeddings agree, then ends in the embeddings' exact CCA.

    Unless the layers, the epochs or early stopping are set, dense networks must significantly beat their
    linear initialization on validation rows. If they do not, the model is linear CCA of all rows.

    Args:
        solver: "trace" is the sum of the canonical correlations on each batch, as in the paper. "ey" is the
            Eckart-Young loss, which has the same optimum and is stable on small batches. "contrastive"
            maximizes mutual information instead, and "blend" adds those two; under either, dense networks
            are initialized at linear CCA. "auto" is "blend", or "contrastive" with `independence`.
        independence: Also penalize components that are functions of the others: `False`, a weight, or `True`
            to adapt the weight. The components are then sorted and scaled, but not rotated.

    Examples:
        >>> import numpy, coview
        >>> X, Y = numpy.random.default_rng(0).normal(size=(2, 200, 5))
        >>> coview.DCCA(2, max_epochs=2).fit(X, Y).transform(X).shape
        (200, 2)
    """

    solver: str = "auto"
    independence: bool | float = False

    @property
    def _resolved_solver(self) -> str:
        solver = parameters.validate_choice("solver", self.solver, _SOLVERS)
        if solver != "auto":
            return solver
        return "contrastive" if self.independence else "blend"

    @property
    def _has_linear_init(self) -> bool:
        return self._resolved_solver in ("blend", "contrastive") and not self.independence

    def _should_compare_with_linear(self, context: FitContext) -> bool:
        names = ("hidden_layer_sizes", "max_epochs", "early_stopping", "encoder", "batch_norm", "activation")
        is_default = all(parameters.is_auto(getattr(self, name)) for name in names)
        is_tabular = all(len(schema.shape) == 1 for schema in context.dataset.schemas)
        return is_default and is_tabular and self._has_linear_init and context.validation is None

    def _build_training_spec(self, context: FitContext, pipelines: list[ViewPipeline]) -> "TrainingSpec":
        from coview.nn.losses import BlendedLoss, CCALoss, ContrastiveLoss, EYLoss
        from coview.nn.objectives import Objective
        from coview.training.config import Architecture
        from coview.training.run import TrainingSpec

        solver = self._resolved_solver
        default_ridge = _TRACE_RIDGE if solver == "trace" else 0.0
        ridges = [
            default_ridge if ridge is None else ridge
            for ridge in parameters.validate_ridges(self.reg, len(pipelines))
        ]
        regularized_losses = {"blend": BlendedLoss, "trace": CCALoss, "ey": EYLoss}
        loss = ContrastiveLoss() if solver == "contrastive" else regularized_losses[solver](ridges)
        is_adaptive = isinstance(self.independence, bool | np.bool_)
        if not is_adaptive:
            weight = parameters.validate_float("independence, if not True or False,", self.independence)
        elif not self.independence:
            weight = 0.0
        elif (
            solver == "contrastive"
            and Architecture.from_params(self.get_params(deep=False), context.dataset).near_linear
        ):
            weight = _SMOOTH_INDEPENDENCE_WEIGHT
        else:
            weight = _INITIAL_INDEPENDENCE_WEIGHT
        objective = Objective(loss, independence_weight=weight, adapt_independence_weight=is_adaptive)
        return TrainingSpec(objective, [[] for _ in pipelines], not weight, solver, self._has_linear_init)

    def _fit_candidate(self, folds: CrossValidation) -> Candidate:
        networks = super()._fit_candidate(folds)
        assert networks.training is not None
        settings = networks.training.settings
        if (
            settings["beats_linear"] is not False
            or settings["ending"] == "interrupted"
            or isinstance(self, Autoencoder)
        ):
            return networks
        learner = LinearLearner(
            **self._get_learner_settings(), ridges=[None] * len(folds.chains), clips_outliers=True
        )
        # Linear CCA has limits that networks lack, such as no more components than columns.
        with suppress(ValueError):
            linear = learner.cross_validate(folds)
            linear.solve(folds.full_context)
            linear.training = networks.training
            return linear
        return networks

    def _resolve_ridges(self, shared: Moments) -> list[float]:
        requested = parameters.validate_ridges(self.reg, len(shared.column_counts))
        return [
            tiny if ridge is None else ridge
            for ridge, tiny in zip(requested, compute_embedding_ridges(shared), strict=True)
        ]

    def _fit_output_projections(self, outputs: Moments, n_components: int) -> list[Projection]:
        private_count = getattr(self, "n_private", 0)
        shared = outputs.select_leading_columns(outputs.column_counts[0] - private_count)
        if self.independence:
            # Any rotation would mix the independent coordinates again.
            projections = sort_by_correlation(shared)
        else:
            projections = solve_cca(
                shared, self._resolve_ridges(shared), n_components, tolerance=EMBEDDING_RANK_TOLERANCE
            )
        return [replace(p, weights=np.pad(p.weights, ((0, private_count), (0, 0)))) for p in projections]

    def _complete_state(self, state: FittedState, outputs: Moments) -> None:
        state.ridges = self._resolve_ridges(outputs.select_leading_columns(state.n_components))


@dataclass(eq=False, repr=False, kw_only=True)
class DCCAE(DCCA, Autoencoder):
    """Minimizes DCCA's loss + lambda R: each embedding must also reconstruct its view.

    As in `DCCA`, default encoders must significantly beat their linear initialization. If they do not, they
    stay linear and only the decoders are trained. Setting `decoder`, `reconstruction_weight` or `n_private`
    also keeps the networks.

    Args:
        n_private: Further latent dimensions per view that feed only its decoder, and are penalized for
            depending on the shared ones. They capture what one view has and the others lack.

    Examples:
        >>> import numpy, coview
        >>> X, Y = numpy.random.default_rng(0).normal(size=(2, 200, 5))
        >>> coview.DCCAE(2, n_private=3, max_epochs=2).fit(X, Y).transform_private(X).shape
        (200, 3)
    """

    n_private: int = 0

    def transform_private(self, X: Any, view: int = 0, **metadata: Any) -> np.ndarray:
        """The private latent vector of one view's rows, standardized and shaped (rows, n_private)."""
        pipeline = replace(
            self.view_model(view).without_input_steps, projection=self._get_private_projection(view)
        )
        return self._apply_in_blocks(X, view, pipeline.transform, **metadata)

    def restyle(self, X: Any, private: Any, view: int = 0, **metadata: Any) -> np.ndarray:
        """Reconstruct rows from their shared latent vectors and the given private ones."""
        pipeline = self.view_model(view)
        assert pipeline.decoder is not None
        scaling = self._get_private_projection(view)
        latents = self._apply_in_blocks(X, view, pipeline.without_input_steps.compute_features, **metadata)
        shape = (len(latents), len(scaling.offset))
        if np.shape(private) != shape:
            raise ValueError(f"private must have shape {shape}; got {np.shape(private)}.")
        latents[:, -shape[1] :] = (np.asarray(private) + scaling.offset) / scaling.weights.sum(axis=0)
        covariates = MultiViewDataset([to_row_source(X)]).with_metadata(**metadata).covariates
        return pipeline.inverse_transform(pipeline.decoder(latents), covariates).reshape(-1, *pipeline.shape)

    def _get_private_projection(self, view: int) -> Projection:
        if self.fitted_.private_projections is None:
            raise ValueError("This model has no private latent vector. Fit it with n_private above 0.")
        return self.fitted_.private_projections[view]

    def _should_compare_with_linear(self, context: FitContext) -> bool:
        is_default = not self.n_private and all(
            map(parameters.is_auto, (self.reconstruction_weight, self.decoder))
        )
        return is_default and super()._should_compare_with_linear(context)

    def _build_training_spec(self, context: FitContext, pipelines: list[ViewPipeline]) -> "TrainingSpec":
        spec = super()._build_training_spec(context, pipelines)
        n_private = parameters.validate_int("n_private", self.n_private, minimum=0)
        objective = replace(
            spec.objective,
            reconstruction_weight=self._resolve_reconstruction_weight(pipelines, 0.1 * context.n_components),
            n_private=n_private,
            privacy_weight=_PRIVATE_INDEPENDENCE_WEIGHT if n_private else 0.0,
        )
        return replace(spec, objective=objective, decoded_views=list_self_decoding_targets(pipelines))

    def _complete_state(self, state: FittedState, outputs: Moments) -> None:
        super()._complete_state(state, outputs)
        if self.n_private:
            weights = [np.eye(width)[:, -self.n_private :] for width in outputs.column_counts]
            state.private_projections = standardize_weights(outputs, weights)
