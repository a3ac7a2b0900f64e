"""Fitting the heads, once, on the out-of-fold embeddings of the selected model."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, permutations, takewhile
from typing import Literal

import numpy as np

from coview.data.blocks import Block, to_dense
from coview.data.dataset import MultiViewDataset
from coview.data.splits import NO_ROWS
from coview.fitting.cv_subsample import CVSubsample, sample_indices
from coview.fitting.fit_context import FitContext
from coview.fitting.model_heads import ModelHeads, format_pair_key
from coview.fitting.regression_bases import build_linear_bases, build_nonlinear_bases
from coview.fitting.view_pipeline import ViewPipeline
from coview.heads.factor_analysis import FactorModel
from coview.heads.intervals import ConformalIntervals
from coview.heads.out_of_fold import FoldEmbeddings, OutOfFoldEmbeddings
from coview.heads.outcome import OutcomeModel
from coview.heads.pair_scorer import PairScorer
from coview.heads.regressor import CrossViewRegressor
from coview.heads.reliability import compute_view_correlations, estimate_reliabilities
from coview.linalg.solve import Projection
from coview.preprocessing import Blank
from coview.preprocessing.step import NotInvertibleError, apply_steps
from coview.runtime.lazy_value import LazyValue, resolve_lazy_value
from coview.runtime.limits import BLOCK_VALUES

# Intervals are calibrated on at most this many raw values, but on at least this many rows.
_MIN_RAW_ROWS = 100

#: How `predict` works: a linear or nonlinear regressor, least squares on the components, or a decoder.
Prediction = Literal["linear", "nonlinear", "components", "decoder"]


@dataclass
class ModelOutputs:
    """A fold model or the final model, applied to the subsample.

    Attributes:
        pipelines: Of every view, without input steps.
        blocks: Their input.
        embeddings: What the heads read, for each encoded view: canonical variates of each base model.
        components: What `transform` gives, before any weighting.
    """

    pipelines: list[ViewPipeline]
    blocks: list[Block]
    embeddings: list[np.ndarray]
    components: list[np.ndarray]


class HeadTrainer:
    """Plans a model's heads. It keeps a subsample of the rows until they have all been fitted.

    Args:
        sample: The subsample.
        raw: The rows before any step, in whose units intervals are calibrated.
        outputs: Of each fold model and, last, of the final model.
        widths: The number of embedding dimensions of each base model.
        prediction: How the model predicts a view.
    """

    def __init__(
        self,
        sample: CVSubsample,
        raw: FitContext,
        outputs: LazyValue[list[ModelOutputs]],
        widths: list[int],
        prediction: Prediction,
    ) -> None:
        self._sample = sample
        self._outputs = outputs
        self._widths = widths
        self._prediction = prediction
        self._build_bases = build_nonlinear_bases if prediction == "nonlinear" else build_linear_bases
        self._raw_rows = [self._load_raw_rows(raw, fold) for fold in range(len(sample.splits))]
        self._embeddings = LazyValue(self._collect_embeddings)
        self._components = LazyValue(self._collect_components)

    def plan_heads(self, projections: list[Projection | None], with_factors: bool) -> ModelHeads:
        heads = ModelHeads(projections)
        encoded_views = range(len(projections))
        for views in combinations(encoded_views, 2):
            heads.pair_scorers[format_pair_key(*views)] = LazyValue(partial(self._fit_pair_scorer, views))
        for view, target in permutations(range(len(self._sample.observed)), 2):
            if view in encoded_views:
                self._plan_prediction(heads, view, target)
        if len(encoded_views) > 1:
            heads.view_correlations = LazyValue(self._compute_view_correlations)
        if self._sample.outcome is not None:
            heads.outcome_model = LazyValue(partial(self._fit_outcome_model, self._sample.outcome))
        elif with_factors:
            heads.factor_model = LazyValue(partial(self._fit_factor_model, heads.view_correlations))
        return heads

    def _plan_prediction(self, heads: ModelHeads, view: int, target: int) -> None:
        key = format_pair_key(view, target)
        if self._prediction in ("components", "decoder"):
            predictions = LazyValue(partial(self._predict_without_regressor, view, target))
        else:
            scorer = heads.pair_scorers[format_pair_key(*sorted((view, target)))]
            fit = LazyValue(partial(self._fit_regressor, scorer, view, target))
            heads.regressors[key] = LazyValue(lambda: fit()[0])
            predictions = LazyValue(lambda: fit()[1])
        heads.intervals[key] = LazyValue(partial(self._fit_intervals, predictions, target))

    def _fit_pair_scorer(self, views: tuple[int, int]) -> PairScorer:
        return PairScorer.fit(self._embeddings(), views)

    def _fit_regressor(
        self, scorer: LazyValue[PairScorer], view: int, target: int
    ) -> tuple[CrossViewRegressor, list[np.ndarray]]:
        nonlinear_scorer = scorer() if self._prediction == "nonlinear" else None
        return CrossViewRegressor.fit(self._embeddings(), nonlinear_scorer, (view, target), self._build_bases)

    def _predict_without_regressor(self, view: int, target: int) -> list[np.ndarray]:
        predictions = []
        for fold, outputs in zip(self._embeddings().folds, self._outputs(), strict=False):
            decoder = outputs.pipelines[target].decoder
            if decoder is not None:
                rows = outputs.blocks[view][fold.validation_indices]
                predictions.append(decoder(outputs.pipelines[view].compute_features(rows)))
                continue
            design = np.pad(fold.embeddings[view], ((0, 0), (0, 1)), constant_values=1).astype(np.float64)
            targets = fold.target_columns[target][fold.train_indices]
            coefficients = np.linalg.lstsq(design[fold.train_indices], targets)[0]
            predictions.append(design[fold.validation_indices] @ coefficients)
        return predictions

    def _fit_intervals(
        self, predictions: LazyValue[list[np.ndarray]], target: int
    ) -> ConformalIntervals | None:
        estimates, truths = [], []
        for fold, (positions, raw_rows) in enumerate(self._raw_rows):
            pipeline = self._outputs()[fold].pipelines[target]
            pipeline = replace(pipeline, steps=[*self._sample.fold_steps[fold][target], *pipeline.steps])
            try:
                estimates.append(
                    pipeline.inverse_transform(predictions()[fold][positions], raw_rows.covariates)
                )
            except NotInvertibleError:
                return None
            source = raw_rows.sources[target]
            truths.append(source.read_dense().astype(np.float64))
            truths[-1][:, list(source.category_labels or ())] = np.nan
        return ConformalIntervals.fit(np.vstack(estimates), np.vstack(truths))

    def _compute_view_correlations(self) -> np.ndarray:
        components = self._components()
        return compute_view_correlations(
            [fold.validation_embeddings for fold in components.folds], *components.widths
        )

    def _fit_factor_model(self, view_correlations: LazyValue[np.ndarray]) -> FactorModel | None:
        if not FactorModel.is_applicable(self._components()):
            return None
        reliabilities = estimate_reliabilities(resolve_lazy_value(view_correlations))
        return FactorModel.fit_if_better(self._components(), reliabilities)

    def _fit_outcome_model(self, outcome: np.ndarray) -> OutcomeModel | None:
        return OutcomeModel.fit(self._embeddings(), self._build_bases, outcome)

    def _collect_embeddings(self) -> OutOfFoldEmbeddings:
        sample = self._sample
        folds = []
        for fold, outputs in zip([*range(len(sample.splits)), None], self._outputs(), strict=True):
            columns = list(map(sample.get_columns, outputs.pipelines, outputs.blocks))
            # Predictions include what a confound regression removes from the inputs.
            targets = [
                inputs
                if pipeline.steps[-1] is pipeline.scaler
                else to_dense(pipeline.scale_rows(block, np.float32))
                for inputs, pipeline, block in zip(columns, outputs.pipelines, outputs.blocks, strict=True)
            ]
            validation = NO_ROWS if fold is None else sample.get_validation_indices(fold)
            view_rows = [sample.get_train_indices(fold, view) for view in range(len(outputs.embeddings))]
            train = sample.get_train_indices(fold)
            folds.append(FoldEmbeddings(outputs.embeddings, train, validation, columns, targets, view_rows))
        return OutOfFoldEmbeddings(self._widths, folds[-1], folds[:-1])

    def _collect_components(self) -> OutOfFoldEmbeddings:
        embeddings = self._embeddings()
        *folds, full_fit = (
            replace(fold, embeddings=outputs.components)
            for fold, outputs in zip([*embeddings.folds, embeddings.full_fit], self._outputs(), strict=True)
        )
        return OutOfFoldEmbeddings([full_fit.embeddings[0].shape[1]], full_fit, folds)

    def _load_raw_rows(self, raw: FitContext, fold: int) -> tuple[np.ndarray, MultiViewDataset]:
        """Some of a fold's validation rows with sentinel values masked, and their positions among all."""
        sample = self._sample
        indices = sample.get_validation_indices(fold)
        max_rows = max(BLOCK_VALUES // sum(raw.dataset.column_counts), _MIN_RAW_ROWS)
        positions = sample_indices(len(indices), -(-max_rows // len(sample.splits)))
        source_indices = np.concatenate([sample.dataset_indices, sample.external_indices])[indices[positions]]
        rows = (raw.validation or raw.dataset).select_rows(source_indices)
        masks = [
            list(takewhile(lambda step: isinstance(step, Blank), steps)) for steps in sample.fold_steps[fold]
        ]
        return positions, apply_steps(rows, masks).gather_dataset()
