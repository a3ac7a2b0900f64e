"""Inference from several views of a row at once: the joint embedding and the outcome."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from coview.data.alignment import align_metadata, is_mudata
from coview.data.dataset import MultiViewDataset, Views
from coview.data.sources import to_row_source
from coview.data.validation import validate_paired_views
from coview.estimators.inference import InferenceMixin
from coview.estimators.registry import get_method
from coview.heads.factor_analysis import FactorModel
from coview.heads.outcome import OutcomeModel
from coview.heads.reliability import compute_joint_embedding, compute_posterior_means, estimate_reliabilities
from coview.runtime.lazy_value import resolve_lazy_value


class JointInferenceMixin(InferenceMixin):
    """The methods that take any subset of a row's views."""

    def transform_joint(self, *views: Any, sequences: Any = None, covariates: Any = None) -> np.ndarray:
        """One embedding from the views that each row has, weighted by their reliability.

        Components are scaled by their signal-to-noise ratio, so distances suit clustering. A nonlinear
        model also normalizes the rows' lengths.

        Args:
            *views: In the order of `fit`: one by one, as `X, coview.Views(Y, Z)` or as a `MuData`. Pass
                `None` for a view that no row has, and rows of NaN for one that some lack.
            sequences: As in `fit`.
            covariates: As in `fit`.
        """
        return self.join_features(self._apply_per_view(self.view_features, views, sequences, covariates))

    def predict_outcome(
        self, *views: Any, probabilities: bool = False, sequences: Any = None, covariates: Any = None
    ) -> np.ndarray:
        """Predict the `outcome` of `fit` from the views that each row has; `None` or NaN if it has none.

        Args:
            *views: As in `transform_joint`.
            probabilities: Return the probabilities of `outcome_classes_` instead of the most likely class.
            sequences: As in `fit`.
            covariates: As in `fit`.
        """
        scores = self._apply_per_view(self.outcome_scores, views, sequences, covariates)
        return self.join_outcome_scores(scores, probabilities)

    @property
    def outcome_classes_(self) -> list[Any] | None:
        """The outcome's classes, or `None` if it is a number."""
        return self._get_outcome_model(AttributeError).classes

    @property
    def outcome_errors_(self) -> dict[tuple[int, ...], float]:
        """By the views used: the cross-validated error rate, or root mean squared error.

        The key `()` has the error of always predicting the most frequent class or the mean.
        """
        errors = self._get_outcome_model(AttributeError).errors
        return {tuple(map(int, views.split())): error for views, error in errors.items()}

    @property
    def reliabilities_(self) -> np.ndarray:
        """(views, components): how closely each view's component follows the shared factor."""
        view_count = len(self.encoded_views_)
        if view_count == 1:
            return np.full((1, self.n_components_), 0.999)
        if self.fitted_.heads is None:
            correlations = np.broadcast_to(self.correlations_, (view_count, view_count, self.n_components_))
        else:
            correlations = resolve_lazy_value(self.fitted_.heads.view_correlations)
        return estimate_reliabilities(correlations[:, :, : self.n_components_])

    def view_features(self, X: Any, view: int, **metadata: Any) -> np.ndarray:
        """One view's contribution to `transform_joint`, for views that are processed separately."""
        pipeline = self.view_model(view).without_input_steps
        if (factor_model := self._factor_model) is not None:
            project = factor_model.evidence_projections[view]
            return self._apply_in_blocks(
                X,
                view,
                lambda rows, _: project(pipeline.preprocess_rows(rows)),
                allow_absent=True,
                **metadata,
            )
        transform = self.fitted_.views[view].without_input_steps.transform
        components = self._apply_in_blocks(X, view, transform, allow_absent=True, **metadata)
        mean = self.fitted_.covariances[view].component_moments.mean
        return ((components - mean) / self._compute_component_stds(view)[0]).astype(components.dtype)

    def join_features(self, parts: Mapping[int, np.ndarray]) -> np.ndarray:
        """`transform_joint` from `view_features`, keyed by view index."""
        reliabilities = self.reliabilities_
        if (factor_model := self._factor_model) is None:
            means = compute_posterior_means(parts, reliabilities)
        else:
            means = factor_model(dict(parts))
        is_linear = get_method(self).linear or self.fitted_.is_linear_fallback or factor_model is not None
        embedding = compute_joint_embedding(means[:, : self.n_components_], reliabilities, not is_linear)
        return embedding.astype(np.result_type(*parts.values()))

    def outcome_scores(self, X: Any, view: int, **metadata: Any) -> np.ndarray:
        """One view's contribution to `predict_outcome`, for views that are processed separately."""
        pipeline = self.view_model(view).without_input_steps
        regressor = self._get_outcome_model(ValueError).regressors[view]
        assert self.fitted_.heads is not None
        encode = self.fitted_.heads.make_encoder(pipeline, view)

        def compute_scores(rows: Any, device: str) -> np.ndarray:
            return regressor(encode(rows, device), pipeline.preprocess_rows(rows))

        return self._apply_in_blocks(X, view, compute_scores, dtype=np.float64, allow_absent=True, **metadata)

    def join_outcome_scores(self, parts: Mapping[int, np.ndarray], probabilities: bool = False) -> np.ndarray:
        """`predict_outcome` from `outcome_scores`, keyed by view index."""
        outcome_model = self._get_outcome_model(ValueError)
        missing_scores = np.full_like(next(iter(parts.values())), np.nan)
        estimates = outcome_model([parts.get(view, missing_scores) for view in self.encoded_views_])
        if outcome_model.classes is None:
            if probabilities:
                raise ValueError("The outcome is a number, so it has no classes to give probabilities of.")
            return estimates[:, 0]
        if probabilities:
            return estimates
        classes = np.array(outcome_model.classes)[estimates.argmax(axis=1)]
        is_missing = np.isnan(estimates[:, 0])
        return np.where(is_missing, np.array(None), classes) if is_missing.any() else classes

    @property
    def _factor_model(self) -> FactorModel | None:
        heads = self.fitted_.heads
        return None if heads is None else resolve_lazy_value(heads.factor_model)

    def _get_outcome_model(self, error_type: type[Exception]) -> OutcomeModel:
        heads = self.fitted_.heads
        if heads is None or (outcome_model := resolve_lazy_value(heads.outcome_model)) is None:
            raise error_type(
                "This model predicts no outcome. Fit it with outcome= or --outcome, known for 25 pairs or "
                "more, without X_val, and for a deep method with early_stopping=True."
            )
        return outcome_model

    def _apply_per_view(
        self, method: Callable[..., np.ndarray], arguments: Sequence[Any], sequences: Any, covariates: Any
    ) -> dict[int, np.ndarray]:
        views: list[Any] = []
        for argument in arguments:
            if is_mudata(argument):
                views += [to_row_source(argument, view) for view in range(len(argument.mod))]
            else:
                views += argument.views if isinstance(argument, Views) else [argument]
        sources = {view: to_row_source(data, view) for view, data in enumerate(views) if data is not None}
        if len(views) > self.n_views_ or not sources:
            view_count = len(views) if sources else 0
            raise ValueError(f"Give from 1 to {self.n_views_} views, in the order of fit; got {view_count}.")
        # Placeholders keep the views' indices in error messages.
        placeholder = np.zeros((len(sources[min(sources)]), 1))
        dataset = MultiViewDataset(
            validate_paired_views([sources.get(view, placeholder) for view in range(len(views))])
        )
        # Aligned here, since a view without an index follows the order of those that have one.
        metadata = {
            "sequences": align_metadata(sequences, dataset.index, "sequences"),
            "covariates": align_metadata(covariates, dataset.index, "covariates"),
        }
        # A model that encodes only view 0 ignores the others.
        used_views = [view for view in sources if view in self.encoded_views_] or list(sources)
        return {view: method(sources[view], view, **metadata) for view in used_views}
