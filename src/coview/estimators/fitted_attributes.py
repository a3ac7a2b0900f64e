"""The public attributes of a fitted estimator."""

from typing import Any

import numpy as np

from coview.fitting.state import FittedState
from coview.preprocessing import Step


class FittedAttributesMixin:
    """The attributes that every fitted estimator has."""

    _state: FittedState

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    def _get_fitted_state(self) -> FittedState:
        if "_state" not in vars(self):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"This {self._estimator_name} is not fitted yet. Call fit(X, Y) first.")
        return self._state

    @property
    def fitted_(self) -> FittedState:
        """The complete fitted state."""
        return self._get_fitted_state()

    @fitted_.setter
    def fitted_(self, state: FittedState) -> None:
        self._state = state

    @property
    def correlations_(self) -> np.ndarray:
        """Pearson's r of each component on the training data, averaged over pairs of views."""
        if (correlations := self.fitted_.correlations) is None:
            raise AttributeError(
                f"{self._estimator_name} has no encoder for view 1, so it has no correlations."
            )
        return correlations

    @property
    def n_components_(self) -> int:
        """The number of components."""
        return self.fitted_.n_components

    @property
    def n_samples_(self) -> int:
        """The number of training pairs."""
        return self.fitted_.n_samples

    @property
    def n_views_(self) -> int:
        """The number of views."""
        return len(self.fitted_.views)

    @property
    def encoded_views_(self) -> tuple[int, ...]:
        """The views that `transform` accepts."""
        return tuple(range(len(self.fitted_.covariances)))

    @property
    def view_names_(self) -> list[list[str] | None]:
        """Each view's column names, if it had any."""
        return [view.columns for view in self.fitted_.views]

    @property
    def view_shapes_(self) -> list[tuple[int, ...]]:
        """The shape of one row of each view."""
        return [view.shape for view in self.fitted_.views]

    @property
    def preprocess_(self) -> list[list[Step]]:
        """Each view's fitted input steps."""
        return [view.input_steps for view in self.fitted_.views]

    @property
    def n_features_in_(self) -> int:
        """The number of values in a row of view 0."""
        return self.fitted_.views[0].input_width

    @property
    def feature_names_in_(self) -> np.ndarray:
        """View 0's column names, if it had any."""
        if (names := self.view_names_[0]) is None:
            raise AttributeError("View 0 had no column names.")
        return np.array(names, dtype=object)

    @property
    def notes_(self) -> dict[str, Any]:
        """In a loaded model, the `notes` that were passed to `save`."""
        return self.fitted_.notes

    @property
    def _estimator_name(self) -> str:
        return type(self).__name__

    @property
    def _n_features_out(self) -> int:
        return self.n_components_
