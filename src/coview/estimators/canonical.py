"""What the methods that end in a CCA share."""

from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from coview.estimators.base import MultiViewEstimator
from coview.runtime import parameters


@dataclass(eq=False, repr=False, kw_only=True)
class CanonicalEstimator(MultiViewEstimator):
    """A method whose features are canonical variates: centered, of unit variance, strongest first.

    Args:
        reg: The ridge on the covariance of the scaled features: a number, one per view, or "auto".
        correlation_power: `transform` multiplies each component by its correlation to this power, so that
            weak components count for less in distances. It may be changed after fitting. "auto" is 2 for
            `AutoCCA`, 1 under the deep methods' default solver, and otherwise 0.
    """

    reg: Any = "auto"
    correlation_power: float | str = "auto"

    @property
    def reg_(self) -> list[float]:
        """The ridge that each view was given."""
        return list(self.fitted_.ridges or ())

    def truncate(self, n_components: int) -> Self:
        """A copy of the fitted model with only its strongest components."""
        count = parameters.validate_int("n_components", n_components)
        parameters.validate_n_components(count, self.n_components_, "the model has no more")
        truncated = copy(self)
        truncated.n_components = n_components
        truncated.fitted_ = self.fitted_.select_leading_components(np.ones(n_components))
        return truncated
