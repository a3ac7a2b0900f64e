"""Linear CCA, in closed form."""

from dataclasses import dataclass, replace
from operator import add
from typing import Any, NamedTuple, Self

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.data.sources import Schema, with_column_names
from coview.data.splits import FOLD_COUNT, make_stream_splits
from coview.data.summary import ColumnSummary, summarize_columns
from coview.data.validation import reject_text_columns
from coview.estimators.canonical import CanonicalEstimator
from coview.fitting.cca_problem import CCAProblem
from coview.fitting.cross_validation import CrossValidation
from coview.fitting.fit_context import FitContext, check_views_vary
from coview.fitting.state import FittedState
from coview.learners.base import Candidate, Learner
from coview.learners.closed_form import ClosedFormCandidate
from coview.learners.linear import LinearLearner
from coview.learners.sparse import SparseLearner
from coview.linalg.streaming import FoldMoments, compute_fold_moments
from coview.preprocessing import Adjust, Lags
from coview.preprocessing.confounds import ConfoundRegression
from coview.runtime import parameters
from coview.runtime.distributed import ProcessGroup
from coview.runtime.limits import MAX_FEATURES


class _PartialFitState(NamedTuple):
    """The sufficient statistics of the rows so far: enough to solve now, or to add more rows."""

    schemas: list[Schema]
    summaries: list[ColumnSummary]
    raw_moments: FoldMoments
    dtype: type


@dataclass(eq=False, repr=False, kw_only=True)
class LinearCCA(CanonicalEstimator):
    """The linear projections of the views that are most correlated.

    The canonical correlations are the singular values of (C_xx + r_x I)^(-1/2) C_xy (C_yy + r_y I)^(-1/2).
    `reg=0` is textbook CCA; `reg="auto"` chooses the ridges by cross-validation.

    Args:
        n_nonzero: Give each component at most this many columns: a number, "auto" for the fewest that do as
            well on validation rows as any number, or one of those (or `None`) per view. Sparse components are
            only roughly uncorrelated, and `reg="auto"` is a ridge of 3 for them.

    Examples:
        >>> import numpy, coview
        >>> X = numpy.random.default_rng(0).normal(size=(200, 3))
        >>> coview.LinearCCA(1, reg=0).fit(X, X[:, :1] - X[:, 1:2]).weights_[0].round(1).ravel() + 0
        array([ 0.7, -0.7,  0. ])
    """

    n_nonzero: Any = None

    @property
    def weights_(self) -> list[np.ndarray]:
        """Per view, the (columns, components) matrix that multiplies the preprocessed, centered columns."""
        weights = []
        for view in self.fitted_.views:
            assert view.projection is not None
            scaled_weights = view.projection.weights
            if isinstance(view.steps[-1], ConfoundRegression):
                scaled_weights = view.steps[-1].to_input_weights(scaled_weights)
            weights.append(view.scaler.scale_factor[:, None] * scaled_weights)
        return weights

    @property
    def loadings_(self) -> list[np.ndarray]:
        """Per view, (columns, components): each column's correlation with each of that view's components."""
        state = self.fitted_
        return [
            state.covariances[view].covariances[view].T / np.where(stds > 0, stds, np.inf)[:, None]
            for view, stds in enumerate(state.column_stds or ())
        ]

    @property
    def n_nonzero_(self) -> list[int]:
        """Per view, the most columns that a component uses."""
        return [int(np.count_nonzero(weights, axis=0).max()) for weights in self.weights_]

    def weights_by_lag(self, view: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The lags of a view whose last step is `Lags`, and its `weights_` as (lags, columns, components)."""
        steps = [step for step in self.view_model(view).input_steps if not isinstance(step, Adjust)]
        if not (steps and isinstance(steps[-1], Lags)):
            raise ValueError(f"The last step of view {view} is not Lags.")
        lags = steps[-1].lags
        return lags, self.weights_[view].reshape(len(lags), -1, self.n_components_)

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Add rows to those seen so far. The model is solved when it is next used."""
        if any(setting is not None for setting in (self.n_nonzero, self.confounds, self.preprocess)):
            raise ValueError(
                "n_nonzero, confounds and preprocess need several passes. Use fit, not partial_fit."
            )
        previous: _PartialFitState | None = vars(self).get("_partial_fit_state")
        if previous is None and "_state" in vars(self):
            raise ValueError(
                "This model cannot take more rows: it was loaded from a file, had more columns than rows or "
                "an outcome, or imputed missing values. Start again with partial_fit on a new LinearCCA."
            )
        processes = ProcessGroup(self.distributed)
        with processes.propagate_errors():
            dataset = MultiViewDataset.from_inputs(X, y, estimator_name=self._estimator_name)
            dataset = replace(dataset, processes=processes)
            if previous:
                dataset = dataset.align_to_schemas(previous.schemas, self._estimator_name)
            for view, source in enumerate(dataset.sources):
                reject_text_columns(source, view)
        if max(dataset.column_counts) > MAX_FEATURES:
            raise ValueError(f"partial_fit takes at most {MAX_FEATURES:,} columns a view. Use fit.")
        if dataset.total_row_count == 0:
            return self
        first_row = previous.raw_moments.total.row_count if previous else 0
        summaries = summarize_columns(dataset, self._allows_missing_values, first_row)
        if any(summary.has_missing_values for summary in summaries):
            raise ValueError(
                "partial_fit cannot impute missing values, as the means are not known yet. Use fit."
            )
        if previous:
            fold_count = len(previous.raw_moments.validation_folds)
        else:
            fold_count = FOLD_COUNT if None in parameters.validate_ridges(self.reg, len(summaries)) else 0
        splits = make_stream_splits(first_row, dataset.total_row_count, fold_count)
        moments = compute_fold_moments(dataset, list, dataset.column_counts, splits)
        if previous:
            summaries = list(map(add, previous.summaries, summaries))
            moments = previous.raw_moments + moments
        self._partial_fit_state = _PartialFitState(
            dataset.schemas, summaries, moments, previous.dtype if previous else np.float64
        )
        self.__dict__.pop("_state", None)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self) or "_partial_fit_state" in vars(self)

    def _get_fitted_state(self) -> FittedState:
        if "_state" not in vars(self) and "_partial_fit_state" in vars(self):
            self.fitted_ = self._solve_partial_fit(*self._partial_fit_state)
        return super()._get_fitted_state()

    def _solve_partial_fit(
        self, schemas: list[Schema], summaries: list[ColumnSummary], moments: FoldMoments, dtype: type
    ) -> FittedState:
        check_views_vary(summaries)
        no_rows = MultiViewDataset(
            [with_column_names(np.empty((0, *shape)), names) for shape, names in schemas]
        )
        context = FitContext(no_rows, summaries, self._resolve_n_components(moments.total.row_count))
        learner = LinearLearner(
            **self._get_learner_settings(), ridges=parameters.validate_ridges(self.reg, len(schemas))
        )
        problem = CCAProblem(learner.fit_scalers(context), dtype=dtype, uses_raw_moments=True)
        candidate = ClosedFormCandidate(learner, context, [problem], [moments])
        solution = candidate.solve(context)
        return replace(
            problem.build_state(context, solution.moments, solution.projections), ridges=candidate.ridges
        )

    def _make_learner(self, context: FitContext) -> Learner:
        view_count = len(context.dataset.sources)
        ridges = parameters.validate_ridges(self.reg, view_count)
        if self.n_nonzero is None:
            return LinearLearner(**self._get_learner_settings(), ridges=ridges)
        counts = [
            None if count is None else parameters.validate_int("n_nonzero", count, auto=0)
            for count in parameters.broadcast_per_view("n_nonzero", self.n_nonzero, view_count)
        ]
        return SparseLearner(**self._get_learner_settings(), ridges=ridges, nonzero_counts=counts)

    def _fit_folds(self, folds: CrossValidation, candidate: Candidate | None = None) -> Self:
        candidate = candidate or self._fit_candidate(folds)
        super()._fit_folds(folds, candidate)
        self.__dict__.pop("_partial_fit_state", None)
        dataset = folds.raw.dataset
        if (
            isinstance(candidate, ClosedFormCandidate)
            and dataset.outcome is None
            and not any(self.preprocess_)
        ):
            problem = candidate.problems[0]
            if problem.uses_raw_moments:
                moments = candidate.unscaled_moments[0]
                self._partial_fit_state = _PartialFitState(
                    dataset.schemas, folds.raw.summaries, moments, problem.dtype
                )
        return self
