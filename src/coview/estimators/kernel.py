"""Kernel CCA: exact, Nystrom and random Fourier."""

from dataclasses import dataclass
from typing import Any

from coview.estimators.canonical import CanonicalEstimator
from coview.features.kernels import GAMMA_EXPONENTS, KERNELS
from coview.fitting.fit_context import FitContext
from coview.learners.kernel import KernelLearner
from coview.runtime.parameters import (
    broadcast_per_view,
    validate_choice,
    validate_float,
    validate_int,
    validate_ridges,
)

_APPROXIMATIONS = ("auto", "exact", "nystroem", "centroids", "fourier")


@dataclass(eq=False, repr=False, kw_only=True)
class KernelCCA(CanonicalEstimator):
    """CCA between functions in the views' kernel spaces; the ridge penalizes their norms there.

    Args:
        kernel: With d the distance between scaled rows: "rbf", exp(-gamma d^2); "exponential",
            exp(-sqrt(gamma) d); "poly", (gamma <x, x'> + 1)^degree; or "linear". One, or one per view.
        gamma: The inverse squared bandwidth: a number, one per view, or "auto" to cross-validate from about
            1 over the total variance of the scaled view.
        degree: Of the polynomial kernel.
        approximation: "exact" uses every row as a landmark and "nystroem" `rank` random rows. Two kinds leave
            no training row in the model: "centroids" uses means of similar rows, and "fourier" the sines and
            cosines of random projections. "auto" is "centroids" where there are five rows for each, and
            otherwise Nystrom, which is exact up to `rank` rows.
        rank: Features per view: a number, one per view, or "auto": 1,000, and from 20,000 rows up to
            2,000. From 150,000 rows it is 250 or 500 if twice as many do no better on validation rows.

    Examples:
        >>> import numpy, coview
        >>> X = numpy.linspace(-2, 2, 200)[:, None]
        >>> coview.KernelCCA(1).fit(X, X**2).correlations_.round(1)
        array([1.])
    """

    kernel: Any = "rbf"
    gamma: Any = "auto"
    degree: int = 3
    approximation: str = "auto"
    rank: Any = "auto"

    @property
    def gamma_(self) -> list[float]:
        """Each view's gamma."""
        return list(self.fitted_.gammas or ())

    def _make_learner(self, context: FitContext) -> KernelLearner:
        view_count = len(context.dataset.sources)
        kernels, gammas, ranks = (
            broadcast_per_view(name, getattr(self, name), view_count) for name in ("kernel", "gamma", "rank")
        )
        approximation = validate_choice("approximation", self.approximation, _APPROXIMATIONS)
        for kernel in kernels:
            if (
                validate_choice("kernel", kernel, KERNELS) not in GAMMA_EXPONENTS
                and approximation == "fourier"
            ):
                raise ValueError(
                    f"The {kernel} kernel has no Fourier features. Use approximation='nystroem'."
                )
        return KernelLearner(
            **self._get_learner_settings(),
            ridges=validate_ridges(self.reg, view_count),
            kernels=kernels,
            gammas=[validate_float("gamma", gamma, auto=None, positive=True) for gamma in gammas],
            ranks=[validate_int("rank", rank, auto=None) for rank in ranks],
            degree=validate_int("degree", self.degree),
            approximation=approximation,
        )
