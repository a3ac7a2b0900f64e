"""What all methods share: their parameters, and the stages of a fit."""

from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from coview.data.autocorrelation import group_dependent_rows
from coview.data.dataset import MultiViewDataset
from coview.data.outcomes import check_outcome_group_sizes
from coview.data.splits import NO_ROWS, compute_group_sizes
from coview.data.summary import summarize_columns
from coview.estimators import docstrings, storage
from coview.estimators.joint_inference import JointInferenceMixin
from coview.estimators.loadings import LoadingsMixin
from coview.fitting.cross_validation import CrossValidation, split_context
from coview.fitting.fit_context import FitContext
from coview.fitting.preprocessing_search import select_preprocessing_steps
from coview.learners.base import Candidate, Learner
from coview.preprocessing import Adjust
from coview.preprocessing.covariates import drop_missing_covariates, drop_unadjustable_rows
from coview.preprocessing.imputation import insert_imputation_steps
from coview.preprocessing.step import parse_preprocess
from coview.runtime import parameters
from coview.runtime.distributed import ProcessGroup
from coview.runtime.progress import set_progress_verbosity

# Ranking the rows takes a pass over them. Up to this many values it is made even if only the heads gain.
_MAX_CHEAPLY_RANKED_VALUES = 2**21


@dataclass(frozen=True)
class FitOptions:
    """How `coview.evaluation` departs from a user's fit.

    Attributes:
        is_checked: The data checks have run, so the dataset's groups are final.
        is_scoring_only: Only the components will be used: no heads are fitted, and fewer rows validate.
        test_rows: The `row_indices` of rows that take no part in any choice and train no fold model.
    """

    is_checked: bool = False
    is_scoring_only: bool = False
    test_rows: np.ndarray = field(default_factory=NO_ROWS.copy)


@dataclass(eq=False, repr=False)
class MultiViewEstimator(
    JointInferenceMixin, LoadingsMixin, TransformerMixin, ClassNamePrefixFeaturesOutMixin, BaseEstimator
):
    """The interface of every method.

    Args:
        n_components: The number of features to learn. By default 2, or 1 if the data has no more.
        preprocess: Input steps, fitted on the training rows: `None`; "auto" to choose them from the values by
            cross-validation; a step for all views; or per view any of those or a list of steps.
        confounds: Names or indices of columns, which every view must have, whose linear effect on the other
            columns is fitted on the training rows and removed.
        scale: Scale each column, so that no result depends on its unit. Columns are always centered.
        missing: "error" refuses NaN. "mean" imputes the column's training mean, and "auto" imputes from the
            rest of the row where that is more accurate. Under either, a row with no value at all lacks that
            view: it is used through the views that it has, and gets NaN for this view's features.
        outcome_weight: With an `outcome`, the extra weight on the cross-covariance that the outcome explains.
            At 0 the outcome does not supervise the components, and is only predicted.
        device: "auto" (CUDA if present and the problem is large enough), "cpu", "cuda" or "cuda:N".
        distributed: Fit one model to the rows that the ranks of the `torch.distributed` group each pass.
        random_state: A seed or a NumPy generator.
        verbose: Show a progress bar on long fits: `True`, `False`, or "auto" for terminals and notebooks.
    """

    n_components: int | None = None
    _: KW_ONLY
    preprocess: Any = None
    confounds: Any = None
    scale: bool = True
    missing: str = "error"
    outcome_weight: float = 10.0
    device: str = "auto"
    distributed: bool = False
    random_state: Any = None
    verbose: bool | str = "auto"

    _original_docstring: ClassVar[str | None]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._original_docstring = cls.__doc__
        cls.__doc__ = docstrings.build_docstring(cls)

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        groups: Any = None,
        sequences: Any = None,
        covariates: Any = None,
        outcome: Any = None,
        sequences_val: Any = None,
        covariates_val: Any = None,
    ) -> Self:
        """Fit the model to paired rows. Metadata with a pandas index is aligned to the views' index.

        Args:
            X: View 0; or a `MuData`, or a PyTorch `Dataset` whose items hold all views.
            y: View 1, or `coview.Views(Y, Z, ...)` for three views or more.
            X_val: Validation rows of view 0, for choosing settings or early stopping. By default some of `X`.
            y_val: The same rows of the other views.
            groups: A label per row; rows that share one stay on one side of every split. Without groups,
                sequences are used, and autocorrelated rows are split in blocks.
            sequences: A label per row; consecutive rows that share one are a sequence in time, for `Lags`.
            covariates: A frame, dict or array of numbers and text, whose linear effect on every view is
                fitted and removed. Each later call needs the covariates of its rows.
            outcome: A class or a number per row, `None` or NaN where it is unknown. The components that
                follow it come first, and `predict_outcome` predicts it. Up to 20 integers are classes.
            sequences_val: The `sequences` of `X_val`.
            covariates_val: The `covariates` of `X_val`.
        """
        processes = ProcessGroup(self.distributed)
        name = self._estimator_name
        validation = None
        with processes.use_local_gpu(), processes.propagate_errors():
            dataset = MultiViewDataset.from_inputs(
                X, y, groups, name, sequences=sequences, covariates=covariates
            )
            if X_val is not None:
                validation = MultiViewDataset.from_inputs(
                    X_val, y_val, None, name, sequences=sequences_val, covariates=covariates_val
                )
                validation = replace(validation, processes=processes).align_to_schemas(dataset.schemas, name)
                validation.validate_values(self._allows_missing_values)
            elif y_val is not None:
                raise ValueError("y_val was given without X_val.")
        with processes.use_local_gpu(), set_progress_verbosity(processes.rank == 0 and self.verbose):
            arguments = (validation, outcome, dataset.groups, dataset.sequences, dataset.covariates)
            signature = repr((dataset.schemas, [argument is None for argument in arguments]))
            if len(set(processes.all_gather(signature))) > 1:
                raise ValueError(
                    "The ranks disagree on the views' columns, or on which arguments of fit are given."
                )
            dataset = replace(dataset, processes=processes).with_metadata(outcome=outcome)
            return self._fit_folds(self._split_rows(dataset, FitOptions(), validation))

    # scikit-learn's `set_output` reaches only the methods that its own subclasses define.
    transform = JointInferenceMixin.transform

    def fit_transform(self, X: Any, y: Any = None, **arguments: Any) -> np.ndarray:
        """`fit`, then `transform` of the same rows of view 0."""
        metadata = {name: arguments[name] for name in ("sequences", "covariates") if name in arguments}
        return self.fit(X, y, **arguments).transform(X, **metadata)

    def save(self, path: str | Path, notes: dict[str, Any] | None = None) -> None:
        """Write the model, and any JSON `notes`, to one file that `coview.load` opens."""
        storage.save_model(self, path, notes)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self.missing != "error"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _make_learner(self, context: FitContext) -> Learner:
        """The method itself, given the rows before any input step."""
        raise NotImplementedError

    def _get_learner_settings(self) -> dict[str, Any]:
        parameters.validate_choice("scale", self.scale, (True, False))
        return {"scale": self.scale, "confounds": self.confounds, "device": self.device}

    def _split_rows(
        self, dataset: MultiViewDataset, options: FitOptions, validation: MultiViewDataset | None = None
    ) -> CrossValidation:
        """Stage 1: validate the rows, split them, and choose the input steps."""
        dataset = drop_unadjustable_rows(dataset)
        if not options.is_scoring_only:
            check_outcome_group_sizes(dataset.global_outcome)
        chains = parse_preprocess(self.preprocess, len(dataset.sources))
        context = FitContext(
            dataset,
            [],
            self._resolve_n_components(dataset.total_row_count),
            dataset.processes.all_gather(parameters.resolve_seed(self.random_state))[0],
            validation=validation and drop_missing_covariates(validation),
            outcome_weight=parameters.validate_float("outcome_weight", self.outcome_weight),
            is_scoring_only=options.is_scoring_only,
        )
        learner = self._make_learner(context)
        if not any(chains):
            learner.check_size(dataset)
        allows_missing = self._allows_missing_values or any(
            s.allows_missing_columns for s in dataset.sources if any(chains)
        )
        context = replace(context, summaries=summarize_columns(dataset, allows_missing))
        if not options.is_checked and dataset.group_ids is not None:
            compute_group_sizes(dataset.group_ids)
        if not options.is_checked and validation is None:
            lag_window = max((getattr(step, "reach", 0) for chain in chains for step in chain), default=0)
            context = replace(context, dataset=group_dependent_rows(dataset, lag_window))
        if len(options.test_rows):
            context = replace(
                context, held_out_indices=np.flatnonzero(np.isin(dataset.row_indices, options.test_rows))
            )
        row_count = dataset.total_row_count - len(context.held_out_indices)
        is_cheap = row_count * sum(dataset.column_counts) <= _MAX_CHEAPLY_RANKED_VALUES
        target_row_count = learner.get_validation_target(options.is_scoring_only)
        context = split_context(
            context, learner.get_fold_size(row_count), target_row_count, learner.needs_validation or is_cheap
        )
        chains, notes = select_preprocessing_steps(context, chains)
        if parameters.is_auto(self.missing):
            chains = insert_imputation_steps(dataset, chains)
        return CrossValidation(context, chains, self.confounds is not None, notes)

    def _fit_candidate(self, folds: CrossValidation) -> Candidate:
        """Stage 2: choose the settings by cross-validation."""
        return self._make_learner(folds.raw).cross_validate(folds)

    def _fit_folds(self, folds: CrossValidation, candidate: Candidate | None = None) -> Self:
        """Stage 3: refit the candidate on all rows, and plan its heads."""
        state = (candidate or self._fit_candidate(folds)).build_state(folds)
        for view in () if folds.raw.is_scoring_only else state.views:
            view.steps = [
                step.drop_rare_levels() if isinstance(step, Adjust) else step for step in view.steps
            ]
        self.fitted_ = state
        return self

    def _resolve_n_components(self, row_count: int) -> int:
        if row_count < 3:
            raise ValueError(
                f"Found {row_count} sample(s) (n_samples={row_count}); at least 3 pairs are required."
            )
        if self.n_components is None:
            return parameters.UpperBound(2)
        requested = parameters.validate_int("n_components", self.n_components)
        return parameters.validate_n_components(requested, row_count - 1, f"there are only {row_count} rows")
