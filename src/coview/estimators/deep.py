"""What the five deep methods share. PyTorch is imported only to fit, so applying a model need not load it."""

import warnings
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from sklearn.exceptions import ConvergenceWarning

from coview.estimators.base import MultiViewEstimator
from coview.estimators.registry import get_method
from coview.fitting.cross_validation import CrossValidation
from coview.fitting.fit_context import FitContext
from coview.fitting.state import FittedState, TrainingSummary
from coview.fitting.view_pipeline import ViewPipeline
from coview.learners.base import Candidate
from coview.linalg.moments import Moments
from coview.linalg.solve import Projection
from coview.runtime.limits import TrainingInterrupted

if TYPE_CHECKING:
    from coview.learners.deep import DeepLearner
    from coview.training.run import TrainingSpec


@dataclass(eq=False, repr=False, kw_only=True)
class DeepEstimator(MultiViewEstimator):
    """A network per view, trained by gradient descent. Every "auto" follows the size of the data.

    Args:
        encoder: "auto" ("conv" for images, else "mlp"), "mlp", "conv" or a `torch.nn.Module`, which is copied
            and gets scaled rows. One, or one per view.
        hidden_layer_sizes: The widths of the dense hidden layers; `()` makes an MLP linear.
        conv_channels: The channels of a convolutional encoder's first stage.
        activation: "auto", "relu", "gelu", "tanh", "logistic" or "identity".
        batch_norm: Normalize the hidden layers of the built-in networks: "auto", `True` or `False`.
        init: The initial weights: "auto", or "glorot" for Glorot's uniform rule, times 4 before a logistic.
        pretraining_epochs: If not 0, each hidden layer is first trained for so many epochs as a restricted
            Boltzmann machine. It needs dense logistic layers without batch normalization, and sets those.
        batch_size: The rows, over all ranks, that each step's loss sees; at most all of them.
        chunk_size: The most rows that pass through a network at once. Larger batches take two passes.
        max_epochs: The length of the schedule, in passes over the rows.
        optimizer: "adamw" or "sgd".
        momentum: That of SGD, or of AdamW's mean gradient.
        schedule: "triangular" raises the learning rate to its peak and lowers it to zero; or "constant".
        learning_rate: The peak of the schedule.
        weight_decay: AdamW's decoupled decay; for SGD, twice the factor of a penalty on the squared weights.
        input_noise: The standard deviation of noise on the scaled training rows. One, or one per view.
        input_dropout: The fraction of training values set to their mean. One, or one per view.
        max_shift: Training images move by up to this many pixels. One, or one per view.
        max_zoom: Their height and width each change by up to this fraction. One, or one per view.
        early_stopping: Keep the weights that score best on validation rows, and stop when they no longer
            improve. "auto" does so given enough rows. `DCCA` and `DCCAE` score by the InfoNCE estimate,
            or with "loss" by their objective, as the other methods do.
        validation_fraction: The fraction of rows to hold out when `fit` gets no `X_val`.
        precision: Of the hidden layers: "auto" (bfloat16 for large networks where the hardware has it),
            "bfloat16", "float32" or "float64". Embeddings and statistics are never below float32.
        time_budget: The most seconds to train for. The schedule is shortened to fit, so the result then
            depends on the machine.
        checkpoint_dir: A directory where the run is saved as it goes, and from which it resumes.
    """

    encoder: Any = "auto"
    hidden_layer_sizes: Any = "auto"
    conv_channels: int | str = "auto"
    activation: str = "auto"
    batch_norm: bool | str = "auto"
    init: str = "auto"
    pretraining_epochs: int = 0
    batch_size: int | str = "auto"
    chunk_size: int | str = "auto"
    max_epochs: int | str = "auto"
    optimizer: str = "adamw"
    momentum: float = 0.9
    schedule: str = "triangular"
    learning_rate: float | str = "auto"
    weight_decay: float | str = "auto"
    input_noise: Any = "auto"
    input_dropout: Any = "auto"
    max_shift: Any = "auto"
    max_zoom: Any = "auto"
    early_stopping: bool | str = "auto"
    validation_fraction: float | str = "auto"
    precision: str = "auto"
    time_budget: float | None = None
    checkpoint_dir: Any = None

    @property
    def history_(self) -> dict[str, list[float]]:
        """Lists with an entry per evaluation: "epoch", "seconds", "loss", its terms and any "val_score"."""
        return self._training_summary.history

    @property
    def settings_(self) -> dict[str, Any]:
        """The resolved "auto" settings, and why training stopped."""
        return self._training_summary.settings

    @property
    def _training_summary(self) -> TrainingSummary:
        assert self.fitted_.training is not None
        return self.fitted_.training

    def _build_training_spec(self, context: FitContext, pipelines: list[ViewPipeline]) -> "TrainingSpec":
        """The objective, which sets this method apart."""
        raise NotImplementedError

    def _fit_output_projections(self, outputs: Moments, n_components: int) -> list[Projection]:
        """From the moments of the encoders' outputs, the last map of each encoded view."""
        raise NotImplementedError

    def _complete_state(self, state: FittedState, outputs: Moments) -> None:
        """Record anything else that follows from the moments of the encoders' outputs."""

    def _should_compare_with_linear(self, context: FitContext) -> bool:
        return False

    def _make_learner(self, context: FitContext) -> "DeepLearner":
        from coview.learners.deep import DeepLearner

        return DeepLearner.for_row_count(
            context.dataset.total_row_count,
            context.n_components,
            **self._get_learner_settings(),
            # The heads are fitted later, and must not see a later `set_params`.
            method=copy(self),
            name=self._estimator_name,
            params=self.get_params(deep=False),
            is_canonical=get_method(self).canonical,
            compares_with_linear=self._should_compare_with_linear(context),
        )

    def _fit_folds(self, folds: CrossValidation, candidate: Candidate | None = None) -> Self:
        super()._fit_folds(folds, candidate)
        if self.settings_["ending"] == "interrupted":
            raise TrainingInterrupted(self)
        if self.settings_["ending"] == "diverged":
            message = f"Training diverged; epoch {self.settings_['best_epoch']:g} is kept."
            warnings.warn(f"{message} Lower learning_rate.", ConvergenceWarning, stacklevel=3)
        return self
