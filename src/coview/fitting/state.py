"""Everything that a fit learns."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from coview.fitting.covariances import ColumnCovariances
from coview.fitting.model_heads import ModelHeads
from coview.fitting.view_pipeline import ViewPipeline
from coview.linalg.solve import Projection
from coview.serialization.records import Serializable


@dataclass
class EnsembleSummary(Serializable, record="ensemble_summary", fields="weights trials information"):
    """The values of `AutoCCA`'s `members_`, `trials_` and `information_`."""

    weights: dict[str, float]
    trials: dict[str, dict[str, Any]]
    information: float


@dataclass
class TrainingSummary(Serializable, record="training_summary", fields="history settings"):
    """The values of a deep estimator's `history_` and `settings_`."""

    history: dict[str, list[float]]
    settings: dict[str, Any]


@dataclass
class FittedState(
    Serializable,
    record="fitted",
    fields="views covariances n_samples correlations heads:readout column_stds ridges gammas nonzero_counts "
    "private_projections is_supervised ensemble training",
):
    """The whole learned state of an estimator, which is what a model file holds.

    Attributes:
        covariances: One for each view that has an encoder.
        heads: `None` after `partial_fit`, with very few rows, and in files of formats 1 and 2.
        column_stds: Of each view's scaled columns; `None` in some files of formats 1 and 2.
        private_projections: From the outputs of `DCCAE`'s encoders to their standardized private part.
        is_supervised: Whether an outcome influenced the components.
        notes: What was passed to `save`, in a loaded model. The file's summary holds them.
    """

    views: list[ViewPipeline]
    covariances: list[ColumnCovariances]
    n_samples: int
    correlations: np.ndarray | None
    heads: ModelHeads | None = None
    column_stds: list[np.ndarray] | None = None
    ridges: list[float] | None = None
    gammas: list[float] | None = None
    nonzero_counts: list[int] | None = None
    private_projections: list[Projection] | None = None
    is_supervised: bool = False
    ensemble: EnsembleSummary | None = None
    training: TrainingSummary | None = None
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def n_components(self) -> int:
        return self.covariances[0].component_moments.column_counts[0]

    @property
    def solver(self) -> str | None:
        return self.training.settings.get("solver") if self.training else None

    @property
    def is_linear_fallback(self) -> bool:
        """Whether a nonlinear method returned a linear model."""
        if self.ensemble:
            return self.ensemble.weights.keys() == {"linear"}
        return self.training is not None and self.training.settings.get("beats_linear") is False

    def select_leading_components(self, signs: np.ndarray) -> "FittedState":
        """The first `len(signs)` components, each times its sign."""
        leading = slice(len(signs))
        views = [
            replace(view, projection=view.projection and view.projection.select_components(leading, signs))
            for view in self.views
        ]
        return replace(
            self,
            views=views,
            covariances=[covariances.select_components(leading, signs) for covariances in self.covariances],
            correlations=None if self.correlations is None else self.correlations[leading],
        )
