"""The methods with decoders: SplitAE, CorrAE and DistAE. None ends in a CCA rotation."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from coview.estimators.deep import DeepEstimator
from coview.fitting.fit_context import FitContext
from coview.fitting.view_pipeline import ViewPipeline
from coview.linalg.moments import Moments
from coview.linalg.solve import Projection, standardize_weights
from coview.runtime import parameters

if TYPE_CHECKING:
    from coview.training.run import TrainingSpec


@dataclass(eq=False, repr=False, kw_only=True)
class Autoencoder(DeepEstimator):
    """A deep method that also reconstructs the views; R is the squared error of all views' scaled rows.

    Args:
        decoder: "auto", "mlp", "conv", "bounded" (an MLP that ends in a logistic over the training range,
            as suits pixels) or a `torch.nn.Module`. One, or one per view.
        reconstruction_weight: The weight of R, or "auto", which divides by the views' total variance.
        reconstruction_batch_size: If given, R is measured on a separate batch of so many rows in each step,
            which saves time where the agreement loss needs a large batch.
    """

    decoder: Any = "auto"
    reconstruction_weight: float | str = "auto"
    reconstruction_batch_size: int | None = None

    def reconstruct(self, X: Any, view: int = 0, **metadata: Any) -> np.ndarray:
        """One view's rows after its encoder and decoder, in their units; keywords as for `transform`."""
        pipeline = self.view_model(view)
        return self._apply_in_blocks(X, view, self._make_decode_function(view, view), pipeline, **metadata)

    def _resolve_reconstruction_weight(self, pipelines: list[ViewPipeline], baseline_loss: float) -> float:
        """Lambda. By default, decoders that always give the mean add `baseline_loss` to the loss."""
        default = baseline_loss / sum(pipeline.scaler.variance for pipeline in pipelines)
        return parameters.validate_float("reconstruction_weight", self.reconstruction_weight, auto=default)

    def _fit_output_projections(self, outputs: Moments, n_components: int) -> list[Projection]:
        return [Projection(np.eye(n_components), outputs.mean[span]) for span in outputs.view_slices]


class _ScoreUnavailableError(AttributeError, ValueError):
    pass


def list_self_decoding_targets(pipelines: list[ViewPipeline]) -> list[list[int]]:
    """Each view is reconstructed from its own embedding."""
    return [[view] for view in range(len(pipelines))]


@dataclass(eq=False, repr=False, kw_only=True)
class SplitAE(Autoencoder):
    """Minimizes mean(|x - p(f(x))|^2 + |y - q(f(x))|^2): every view is decoded from view 0's embedding.

    Only view 0 has an encoder, so there are no correlations; `predict` uses the other view's decoder.

    Examples:
        >>> import numpy, coview
        >>> X, Y = numpy.random.default_rng(0).normal(size=(2, 200, 5))
        >>> coview.SplitAE(2, max_epochs=2).fit(X, Y).predict(X).shape
        (200, 5)
    """

    @property
    def score(self) -> NoReturn:
        # Absent rather than failing, so that scikit-learn sees that it needs another `scoring`.
        raise _ScoreUnavailableError(
            "SplitAE has no encoder for view 1, so it has no score. Evaluate its predict instead."
        )

    def _build_training_spec(self, context: FitContext, pipelines: list[ViewPipeline]) -> "TrainingSpec":
        from coview.nn.objectives import Objective
        from coview.training.run import TrainingSpec

        weight = parameters.validate_float(
            "reconstruction_weight", self.reconstruction_weight, auto=1.0, positive=True
        )
        return TrainingSpec(Objective(None, weight), [list(range(len(pipelines)))])


@dataclass(eq=False, repr=False, kw_only=True)
class CorrAE(Autoencoder):
    """Minimizes -sum_j pearson(f_j, g_j) + lambda R. Features have unit variance but may be correlated.

    Examples:
        >>> import numpy, coview
        >>> X, Y = numpy.random.default_rng(0).normal(size=(2, 200, 5))
        >>> coview.CorrAE(2, max_epochs=2).fit(X, Y).transform(X).shape
        (200, 2)
    """

    def _build_training_spec(self, context: FitContext, pipelines: list[ViewPipeline]) -> "TrainingSpec":
        from coview.nn.losses import CorrelationLoss
        from coview.nn.objectives import Objective
        from coview.training.run import TrainingSpec

        weight = self._resolve_reconstruction_weight(pipelines, 10.0 * context.n_components)
        return TrainingSpec(Objective(CorrelationLoss(), weight), list_self_decoding_targets(pipelines))

    def _fit_output_projections(self, outputs: Moments, n_components: int) -> list[Projection]:
        return standardize_weights(outputs, [np.eye(width) for width in outputs.column_counts])


@dataclass(eq=False, repr=False, kw_only=True)
class DistAE(Autoencoder):
    """Minimizes mean(d(f(x), g(y))) + lambda R, on centered embeddings.

    Args:
        distance: "normalized" is |f - g|^2 / (|f|^2 + |g|^2). "plain" is |f - g|^2, which the encoders can
            lower by shrinking both embeddings while the decoders rescale them.

    Examples:
        >>> import numpy, coview
        >>> X, Y = numpy.random.default_rng(0).normal(size=(2, 200, 5))
        >>> coview.DistAE(2, max_epochs=2).fit(X, Y).reconstruct(X).shape
        (200, 5)
    """

    distance: str = "normalized"

    def _build_training_spec(self, context: FitContext, pipelines: list[ViewPipeline]) -> "TrainingSpec":
        from coview.nn.losses import DistanceLoss
        from coview.nn.objectives import Objective
        from coview.training.run import TrainingSpec

        distance = parameters.validate_choice("distance", self.distance, ("normalized", "plain"))
        objective = Objective(
            DistanceLoss(distance == "normalized"), self._resolve_reconstruction_weight(pipelines, 10.0)
        )
        return TrainingSpec(objective, list_self_decoding_targets(pipelines))
