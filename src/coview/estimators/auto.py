"""AutoCCA: an ensemble of linear, kernel and deep base models, selected on validation rows."""

import time
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from coview.data.dataset import MultiViewDataset
from coview.estimators.base import FitOptions
from coview.estimators.canonical import CanonicalEstimator
from coview.estimators.dcca import DCCA
from coview.fitting.cross_validation import CrossValidation
from coview.fitting.fit_context import FitContext
from coview.fitting.state import EnsembleSummary
from coview.learners.ensemble import EnsembleLearner, is_image_shape
from coview.learners.ensemble_selection import BASE_MODEL_NAMES
from coview.runtime import parameters
from coview.runtime.limits import MIN_ROWS_TO_SELECT

_MIN_ROWS_BY_MODEL = {"kernel": MIN_ROWS_TO_SELECT, "stacked": MIN_ROWS_TO_SELECT, "deep": 3000}
_MIN_IMAGES_FOR_DEEP_MODEL = 500
# The fraction of a time budget that the base models get; the final CCA and the heads need the rest.
_BASE_MODEL_TIME_FRACTION = 0.65


@dataclass(eq=False, repr=False, kw_only=True)
class AutoCCA(CanonicalEstimator):
    """Fits linear, kernel and deep base models, and ends in one CCA of those that improve retrieval.

    Unlike the other estimators, it chooses its input steps, imputes missing values, chooses the number of
    components unless `n_components` is given, and has a `correlation_power` of 2. Its `reg` is that of the
    linear base model. It stores no training row.

    Args:
        members: The base models to try: "auto" for all that the row count supports, or a list of "linear",
            "kernel", "stacked" (a kernel on the linear embedding) and "deep". The linear one is always tried.
        time_budget: Seconds for the fit. Base models are skipped and networks stopped early to meet it, so
            the result then depends on the machine. The input steps and the linear base model always finish.

    Examples:
        >>> import numpy, coview
        >>> X = numpy.random.default_rng(0).uniform(-2, 2, size=(300, 1))
        >>> "kernel" in coview.AutoCCA(random_state=0).fit(X, X**2).members_
        True
    """

    preprocess: Any = "auto"
    missing: str = "auto"
    members: Any = "auto"
    time_budget: float | None = None

    @property
    def members_(self) -> dict[str, float]:
        """The base models that were kept, each with its weight."""
        return self._ensemble_summary.weights

    @property
    def trials_(self) -> dict[str, dict[str, Any]]:
        """Per base model tried: the validation "bits" with those before it, "seconds" and "verdict"."""
        return self._ensemble_summary.trials

    @property
    def information_(self) -> float:
        """The ensemble's InfoNCE estimate in bits on the rows that selected it, so slightly optimistic."""
        return self._ensemble_summary.information

    @property
    def _ensemble_summary(self) -> EnsembleSummary:
        assert self.fitted_.ensemble is not None
        return self.fitted_.ensemble

    def tried_on(self, dataset: MultiViewDataset) -> list[str]:
        """The base models that a fit to this dataset would try."""
        if not parameters.is_auto(self.members):
            names = self.members if isinstance(self.members, list | tuple) else [self.members]
            return [
                parameters.validate_choice("Each of members, if not 'auto',", name, BASE_MODEL_NAMES)
                for name in names
            ]
        min_rows = dict(_MIN_ROWS_BY_MODEL)
        if any(is_image_shape(schema.shape) for schema in dataset.schemas):
            min_rows["deep"] = _MIN_IMAGES_FOR_DEEP_MODEL
        return [name for name in BASE_MODEL_NAMES if dataset.total_row_count >= min_rows.get(name, 0)]

    def _make_learner(self, context: FitContext) -> EnsembleLearner:
        names = self.tried_on(context.dataset)
        deep = None
        if "deep" in names:
            # The ensemble scales the rows, sets the epochs, and makes the comparison with linear CCA.
            networks = DCCA(scale=False, max_epochs=1, device=self.device, verbose=self.verbose)
            deep = networks._make_learner(context)
        return EnsembleLearner(
            **self._get_learner_settings(),
            names=names,
            ridges=parameters.validate_ridges(self.reg, len(context.dataset.sources)),
            deep=deep,
            selects_count=self.n_components is None,
        )

    def _split_rows(
        self, dataset: MultiViewDataset, options: FitOptions, validation: MultiViewDataset | None = None
    ) -> CrossValidation:
        budget = inf
        if self.time_budget is not None:
            budget = parameters.validate_float("time_budget", self.time_budget, positive=True)
        deadline = time.monotonic() + _BASE_MODEL_TIME_FRACTION * budget
        folds = super()._split_rows(dataset, options, validation)
        return replace(folds, raw=replace(folds.raw, deadline=deadline))
