"""The methods that apply a fitted model to new rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from coview.data.blocks import get_observed_row_mask, validate_values
from coview.data.dataset import MultiViewDataset
from coview.data.sources import RowSource, Schema
from coview.data.validation import align_to_schema, reject_text_columns, validate_view
from coview.estimators.fitted_attributes import FittedAttributesMixin
from coview.estimators.registry import get_method
from coview.fitting.model_heads import BlockTransform
from coview.fitting.view_pipeline import ViewPipeline, compute_block_size
from coview.heads.infonce import compute_infonce_bits
from coview.heads.pair_scorer import PairScorer
from coview.linalg.moments import compute_component_correlations
from coview.linalg.streaming import compute_pairwise_moments
from coview.preprocessing import Categories
from coview.preprocessing.covariates import drop_missing_covariates
from coview.preprocessing.step import apply_steps, split_steps_by_device, with_lazy_validation
from coview.runtime import parameters
from coview.runtime.array_api import Array, cache_uploads, cast_array, to_device, to_numpy
from coview.runtime.device import resolve_device
from coview.runtime.limits import MAX_PAIRWISE_ROWS, check_memory

_MAX_INFONCE_ROWS = 50_000


class InferenceMixin(FittedAttributesMixin):
    """The methods that every fitted estimator has."""

    device: str
    missing: str

    def transform(
        self, X: Any, view: int = 0, *, sequences: Any = None, covariates: Any = None
    ) -> np.ndarray:
        """Return the learned features of one view's rows, shaped (rows, components)."""
        pipeline = self.view_model(view).without_input_steps
        return self._apply_in_blocks(X, view, pipeline.transform, sequences=sequences, covariates=covariates)

    def view_model(self, view: int = 0) -> ViewPipeline:
        """Return the steps, feature map and projection that `transform` applies to one view."""
        pipeline = self.fitted_.views[self._validate_view_index(view)]
        if pipeline.projection is None:
            raise ValueError(
                f"{self._estimator_name} has no encoder for view {view}; it encodes view 0 only."
            )
        weights = self._compute_component_weights()
        return replace(pipeline, projection=pipeline.projection.select_components(slice(None), weights))

    def predict(
        self,
        X: Any,
        view: int = 0,
        target: int | None = None,
        *,
        sequences: Any = None,
        covariates: Any = None,
    ) -> np.ndarray:
        """Predict view `target` (by default 1, or 0 from another view) from `view`, in its original units."""
        target = self._resolve_target_view(view, target)
        predict_block = self._make_predict_function(view, target)
        return self._apply_in_blocks(
            X, view, predict_block, self.fitted_.views[target], sequences=sequences, covariates=covariates
        )

    def predict_interval(
        self,
        X: Any,
        coverage: float = 0.9,
        view: int = 0,
        target: int | None = None,
        *,
        sequences: Any = None,
        covariates: Any = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return conformal lower and upper bounds around `predict`, with this `coverage` in each column."""
        coverage = parameters.validate_float("coverage", coverage, positive=True, upper_bound=1)
        predictions = self.predict(X, view, target, sequences=sequences, covariates=covariates)
        target = self._resolve_target_view(view, target)
        heads = self.fitted_.heads
        intervals = None if heads is None else heads.get_intervals(view, target)
        if intervals is None:
            raise ValueError(
                "This model has no held-out pairs to calibrate intervals on. Refit it with fit on at least "
                "25 pairs, and for a deep method with early_stopping=True."
            )
        lower, upper = intervals(predictions.reshape(len(predictions), -1), coverage).astype(
            predictions.dtype
        )
        return lower.reshape(predictions.shape), upper.reshape(predictions.shape)

    def similarity(
        self,
        X: Any,
        y: Any,
        view: int = 0,
        target: int | None = None,
        *,
        sequences: Any = (None, None),
        covariates: Any = (None, None),
    ) -> np.ndarray:
        """Return the log-odds that row i of `X` and row j of `y` are a pair, shaped (len(X), len(y)).

        They are natural logarithms at even prior odds, so a row's softmax gives each candidate's probability.

        Args:
            X: Rows of view `view`.
            y: Any number of rows of view `target`.
            view: The view of `X`.
            target: The view of `y`: by default 1 if `view` is 0, and otherwise 0.
            sequences: The sequences of `X` and of `y`.
            covariates: The covariates of `X` and of `y`.
        """
        for name, value in (("sequences", sequences), ("covariates", covariates)):
            if not (isinstance(value, tuple | list) and len(value) == 2):
                raise ValueError(f"similarity takes {name} as a pair: those of X, and those of y.")
        target = self._resolve_target_view(view, target)
        left = self.match_keys(X, view, target, sequences=sequences[0], covariates=covariates[0])
        right = self.match_keys(y, target, view, sequences=sequences[1], covariates=covariates[1])
        job = f"A matrix of {len(left):,} x {len(right):,} log-odds"
        check_memory(8 * len(left) * len(right), job, "Use coview.evaluation.matching.")
        return left @ right.T

    def match_keys(
        self,
        X: Any,
        view: int = 0,
        target: int | None = None,
        *,
        sequences: Any = None,
        covariates: Any = None,
    ) -> np.ndarray:
        """Return vectors whose inner products with those of view `target` are the `similarity`."""
        target = self._resolve_target_view(view, target)
        self.view_model(target)
        if view == target:
            raise ValueError(f"view and target must be two different views; got {view} twice.")
        heads = self.fitted_.heads
        encode: BlockTransform
        if heads is None:
            encode = self.fitted_.views[view].without_input_steps.transform
            stds = self._compute_component_stds(*sorted((view, target)))
            scorer = PairScorer.from_correlations([self.n_components_], self.correlations_, 1 / stds)
        else:
            encode = heads.make_encoder(self.view_model(view).without_input_steps, view)
            scorer = heads.get_pair_scorer(view, target)

        def compute_keys(rows: Array, device: str) -> Array:
            return scorer.compute_keys(int(view > target), encode(rows, device))

        return self._apply_in_blocks(
            X, view, compute_keys, dtype=np.float64, sequences=sequences, covariates=covariates
        )

    def information(self, X: Any, y: Any = None, *, sequences: Any = None, covariates: Any = None) -> float:
        """Return the InfoNCE estimate of the views' mutual information, in bits per pair.

        Pass held-out pairs. With more than two views, it is the mean over the pairs of views.
        """
        dataset = self._validate_pairs(X, y, sequences, covariates)
        has_lags = any(step.reach for steps in self.preprocess_ for step in steps)
        if len(dataset) > _MAX_INFONCE_ROWS and not has_lags:
            dataset = dataset.subsample_rows(_MAX_INFONCE_ROWS)
        metadata = {"sequences": dataset.sequences, "covariates": dataset.covariates}
        bits = []
        for first, second in combinations(range(self.n_views_), 2):
            left = self.match_keys(dataset.sources[first], first, second, **metadata)
            right = self.match_keys(dataset.sources[second], second, first, **metadata)
            complete = np.flatnonzero(np.isfinite(left[:, 0] + right[:, 0]))
            if len(complete) > 1:
                shuffled = np.random.default_rng(0).permutation(complete)
                batches = np.array_split(shuffled, math.ceil(len(complete) / MAX_PAIRWISE_ROWS))
                bits += [compute_infonce_bits(left[batch] @ right[batch].T) for batch in batches]
        if not bits:
            raise ValueError("information needs at least 2 rows that have two views.")
        return float(np.concatenate(bits).mean())

    def correlations(
        self, X: Any, y: Any = None, *, sequences: Any = None, covariates: Any = None
    ) -> np.ndarray:
        """Return Pearson's r of each component on the given pairs, averaged over the pairs of views."""
        dataset = self._validate_pairs(X, y, sequences, covariates)
        dataset = with_lazy_validation(dataset, self._allows_missing_values)
        dataset = apply_steps(dataset, [pipeline.input_steps for pipeline in self.fitted_.views])
        pipelines = [pipeline.without_input_steps for pipeline in self.fitted_.views]
        device = resolve_device(self.device, len(dataset) * sum(view.flops_per_row for view in pipelines))

        def transform_blocks(blocks: list[Array]) -> list[Array]:
            return [view.transform(block, device) for view, block in zip(pipelines, blocks, strict=True)]

        widths = [self.n_components_] * len(pipelines)
        block_size = compute_block_size(self.fitted_.views)
        with cache_uploads():
            moments = compute_pairwise_moments(
                dataset, transform_blocks, widths, block_size, exact_correlations=True
            )
        return compute_component_correlations(moments)

    def score(
        self,
        X: Any,
        y: Any = None,
        sample_weight: None = None,
        *,
        sequences: Any = None,
        covariates: Any = None,
    ) -> float:
        """Return the sum of `correlations`. A `Pipeline` passes `sample_weight`, which must be `None`."""
        if sample_weight is not None:
            raise ValueError("score does not weight rows; sample_weight must be None.")
        return float(self.correlations(X, y, sequences=sequences, covariates=covariates).sum())

    def _validate_pairs(self, X: Any, y: Any, sequences: Any, covariates: Any) -> MultiViewDataset:
        self.view_model(1)
        name = self._estimator_name
        dataset = MultiViewDataset.from_inputs(X, y, None, name, sequences=sequences, covariates=covariates)
        dataset = drop_missing_covariates(dataset.align_to_schemas(self._schemas, name))
        if len(dataset) < 2:
            raise ValueError(f"A correlation needs at least 2 pairs; got {len(dataset)}.")
        return dataset

    def _resolve_target_view(self, view: int, target: int | None) -> int:
        self.view_model(view)
        return self._validate_view_index(int(view == 0) if target is None else target, "target")

    def _compute_component_stds(self, *views: int) -> np.ndarray:
        moments = [self.fitted_.covariances[view].component_moments for view in views]
        return np.sqrt([entry.compute_covariance(0, 0).diagonal() for entry in moments]).clip(1e-12)

    def _compute_component_weights(self) -> np.ndarray | float:
        default = 1.0 if self.fitted_.solver == "blend" else get_method(self).power
        power = getattr(self, "correlation_power", 0)
        power = parameters.validate_float("correlation_power", power, auto=default)
        return np.maximum(self.correlations_, 0) ** power if power else 1.0

    def _make_decode_function(self, view: int, target: int) -> BlockTransform:
        pipeline = self.fitted_.views[view].without_input_steps
        decoder = self.fitted_.views[target].decoder
        assert decoder is not None
        return lambda rows, device: decoder(to_device(pipeline.compute_features(rows, device), device))

    def _make_predict_function(self, view: int, target: int) -> BlockTransform:
        """Return the map from rows of `view`, after its input steps, to preprocessed rows of `target`."""
        if get_method(self).one_sided and self.fitted_.views[target].decoder is not None:
            return self._make_decode_function(view, target)
        pipeline = self.fitted_.views[view].without_input_steps
        heads = self.fitted_.heads
        predict_block = None if heads is None else heads.make_predict_function(pipeline, view, target)
        if predict_block is not None:
            return predict_block
        regression = self.fitted_.covariances[view].fit_regression(target)
        return lambda rows, device: regression(pipeline.transform(rows, device))

    @property
    def _allows_missing_values(self) -> bool:
        return bool(parameters.validate_choice("missing", self.missing, ("error", "mean", "auto")) != "error")

    @property
    def _schemas(self) -> list[Schema]:
        return [Schema(view.shape, view.columns) for view in self.fitted_.views]

    def _validate_view_index(self, view: Any, name: str = "view") -> int:
        if not isinstance(view, int | np.integer) or not 0 <= view < self.n_views_:
            actual = repr(view) if np.isscalar(view) else f"a {type(view).__name__}"
            raise ValueError(f"{name} must be a number from 0 to {self.n_views_ - 1}; got {actual}.")
        return int(view)

    def _validate_view_rows(self, X: Any, view: int) -> RowSource:
        source = align_to_schema(validate_view(X, view), view, self._schemas, self._estimator_name)
        if len(source) == 0:
            raise ValueError(f"View {view} has 0 sample(s) while a minimum of 1 is required.")
        if not any(isinstance(step, Categories) for step in self.fitted_.views[view].steps):
            reject_text_columns(source, view)
        return source

    @cache_uploads()
    def _apply_in_blocks(
        self,
        X: Any,
        view: int,
        transform_block: BlockTransform,
        target_pipeline: ViewPipeline | None = None,
        dtype: Any = None,
        allow_absent: bool = False,
        **metadata: Any,
    ) -> np.ndarray:
        """Validate one view's rows, apply its input steps, and call `transform_block` on each block.

        On a GPU, each dense block is uploaded once and `transform_block` receives a tensor. With
        `target_pipeline`, the results are predictions of that view, and get its original units and shape.
        """
        pipeline = self.fitted_.views[view]
        source = self._validate_view_rows(X, view)
        is_on_gpu = source.tensor is not None and source.tensor.is_cuda
        device = resolve_device(self.device, math.inf if is_on_gpu else len(source) * pipeline.flops_per_row)
        host_steps, device_steps = split_steps_by_device(
            pipeline.input_steps, "cpu" if source.is_sparse else device
        )
        dataset = MultiViewDataset([source]).with_metadata(**metadata)
        dataset = with_lazy_validation(dataset, self._allows_missing_values, view, allow_absent)
        dataset = apply_steps(dataset, [host_steps])
        pipelines = [pipeline.without_input_steps, *filter(None, [target_pipeline])]
        block_size = compute_block_size(pipelines, source.stored_values_per_row)
        result = np.empty(0)
        if source.tensor is not None and device != "cpu" and not (host_steps or allow_absent):
            blocks = _iter_tensor_blocks(source, view, block_size, self._allows_missing_values)
        else:
            blocks = dataset.iter_blocks(block_size, sparse=True)
        for span, (block,) in blocks:
            rows = to_device(block, device)
            for step in device_steps:
                rows = cast_array(step(rows), source.dtype)
            outputs = transform_block(rows, device)
            if target_pipeline is not None:
                covariates = None if dataset.covariates is None else dataset.covariates[span]
                outputs = target_pipeline.inverse_transform(outputs, covariates)
            if span.start == 0:
                result = np.empty((len(source), outputs.shape[1]), dtype or source.dtype)
            result[span] = to_numpy(outputs)
            if (self._allows_missing_values or allow_absent) and not source.is_sparse:
                raw_block = source.read_block(span) if host_steps else block
                result[span][~to_numpy(get_observed_row_mask(raw_block))] = np.nan
        return result if target_pipeline is None else result.reshape(-1, *target_pipeline.shape)


def _iter_tensor_blocks(
    source: RowSource, view: int, block_size: int, allow_missing: bool
) -> Iterator[tuple[slice, list[Array]]]:
    """Validate and yield the blocks of a user's tensor without downloading it."""
    for start in range(0, len(source), block_size):
        span = slice(start, min(start + block_size, len(source)))
        block = source.read_tensor(span)
        validate_values(block, view, range(span.start, span.stop), source.columns, allow_missing)
        yield span, [block]
