"""A model loaded for inference only, without scikit-learn, whose import takes longer than a small job."""

from typing import Any, Self

from coview.estimators.joint_inference import JointInferenceMixin
from coview.estimators.loadings import LoadingsMixin
from coview.estimators.registry import METHODS, make_model
from coview.fitting.state import FittedState


class InferenceModel(JointInferenceMixin, LoadingsMixin):
    """Has the inference methods of the fitted estimator of a built-in `method`, but no `fit`."""

    def __init__(self, method: str, params: dict[str, Any], fitted: FittedState) -> None:
        self.method_name = method
        self.fitted_ = fitted
        self._params: dict[str, Any] = {}
        self.set_params(**params)

    def get_params(self, deep: bool = False) -> dict[str, Any]:
        return dict(self._params)

    def set_params(self, **params: Any) -> Self:
        self._params = self._params | params
        vars(self).update(params)
        return self

    def __sklearn_clone__(self) -> Any:
        """Return the unfitted estimator."""
        return make_model(self.method_name, **self._params)

    @property
    def _estimator_name(self) -> str:
        return METHODS[self.method_name].title
