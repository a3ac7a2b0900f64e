"""Forward selection of an ensemble's base models: each is kept if it raises the validation score."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from math import ceil, inf, sqrt
from typing import TYPE_CHECKING, Any

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.data.sources import RowSource
from coview.data.summary import summarize_columns
from coview.fitting.cv_subsample import CVSubsample
from coview.fitting.fit_context import FitContext
from coview.fitting.regression_bases import count_landmarks
from coview.fitting.selection_rule import MODEL_Z_SCORE, is_significant_gain
from coview.fitting.view_pipeline import ViewPipeline
from coview.heads.pair_scorer import PairScorer, compute_held_out_bits, compute_max_correlations
from coview.learners.base import Candidate, Learner, resize_projection
from coview.learners.kernel import KernelLearner
from coview.learners.linear import LinearLearner
from coview.linalg.missing_views import mask_missing_views
from coview.runtime.parameters import UpperBound
from coview.runtime.progress import track_progress

if TYPE_CHECKING:
    from coview.learners.deep import DeepLearner

#: In the order in which they are tried, the cheapest first.
BASE_MODEL_NAMES = ("linear", "kernel", "stacked", "deep")
MAX_EMBEDDING_WIDTH = 256
_NETWORK_WIDTH_RANGE = (16, 64)
# A short training shows the networks this many times the root of the row count: a sixth of the default.
_SHORT_TRAINING_FACTOR = 800
# The relative gain of a short training that justifies a full one.
_MIN_SHORT_TRAINING_GAIN = 0.03

#: One array per view.
Views = list[np.ndarray]


@dataclass
class BaseModel:
    """A candidate with its fold models.

    Attributes:
        fold_pipelines: Per fold, each view's map to its embedding.
        validation: Per fold, each view's embedding of the validation rows.
        stacking_scales: If its input is the linear base model's embedding, the factors on that.
    """

    candidate: Candidate
    fold_pipelines: list[list[ViewPipeline]]
    validation: list[Views]
    stacking_scales: np.ndarray | None = None

    @property
    def width(self) -> int:
        return self.validation[0][0].shape[1]

    def truncate(self, min_width: int) -> "BaseModel":
        """Without the trailing dimensions that validation rows do not support."""

        @cache
        def score_width(width: int) -> float:
            return compute_held_out_bits(
                [[rows[:, :width] for rows in views] for views in self.validation]
            ).mean()

        min_correlation = 0.5 / sqrt(sum(len(views[0]) for views in self.validation))
        width = max(min_width, int(np.sum(compute_max_correlations(self.validation) > min_correlation)))
        while width * 3 // 5 >= min_width and score_width(width * 3 // 5) > score_width(width):
            width = width * 3 // 5
        width = min(width, self.width)
        return replace(
            self,
            fold_pipelines=[resize_pipelines(pipelines, width) for pipelines in self.fold_pipelines],
            validation=[[np.array(rows[:, :width]) for rows in views] for views in self.validation],
        )


@dataclass
class _Evaluation:
    """A base model together with those kept before it: a scorer per pair of views, and each row's score."""

    model: BaseModel
    scorers: list[PairScorer]
    scores: np.ndarray


class EnsembleSelector:
    """Cross-validates the base models on a subsample's scaled columns.

    Args:
        context: Supplies the seed, the deadline and the rows' ranks.
        sample: The rows and the folds.
        fold_columns: Per fold, each view's scaled columns. Folds may share them.
        shapes: Of one row of each view.
        min_width: The fewest dimensions that a base model keeps.
    """

    def __init__(
        self,
        context: FitContext,
        sample: CVSubsample,
        fold_columns: list[Views],
        shapes: Sequence[tuple[int, ...]],
        min_width: int,
    ) -> None:
        self.sample = sample
        self.fold_columns = fold_columns
        self.shapes = shapes
        self.models: dict[str, BaseModel] = {}
        #: For each base model that was tried: its "bits" with those kept before it, "seconds" and "verdict".
        self.trials: dict[str, dict[str, Any]] = {}
        self._min_width = min_width
        self._seed = context.seed
        self._deadline = context.deadline
        self._row_ranks = None if context.row_ranks is None else context.row_ranks[sample.dataset_indices]
        self.contexts = self._make_fold_contexts(fold_columns, shapes)

    def select_models(self, names: Sequence[str], linear: LinearLearner, deep: "DeepLearner | None") -> None:
        """The linear model always comes first: the others start from it, and are compared with it."""
        names = [name for name in BASE_MODEL_NAMES[1:] if name in names]
        with track_progress("Trying base models", 1 + len(names)) as advance:
            start = time.monotonic()
            baseline = best = self._score_candidate(
                self._fit_model(linear, self.contexts, self.fold_columns), None
            )
            self.models["linear"] = best.model
            self._record_trial("linear", "kept", start, best)
            for name in names:
                advance(1, name)
                start = time.monotonic()
                # A kernel costs about twice the linear model; networks can be stopped early.
                if start + 2 * max(trial["seconds"] for trial in self.trials.values()) > self._deadline:
                    self._record_trial(name, "no time was left", start)
                    continue
                try:
                    if name == "deep" and deep is not None:
                        trial = self._try_networks(deep, best)
                    else:
                        trial = self._score_candidate(
                            self._fit_kernel(name == "stacked", linear.device), best
                        )
                except ValueError as error:
                    self._record_trial(name, f"failed: {error}", start)
                    continue
                if self._is_better(trial, best):
                    self.models[name] = trial.model
                    best = trial
                self._record_trial(name, "kept" if best is trial else "adds nothing", start, trial)
        self.information = float(best.scores.mean())
        gains = best.scores - baseline.scores
        self.beats_linear = is_significant_gain(gains, self.sample.validation_groups, MODEL_Z_SCORE)
        self._prune_zero_weight_models(best.scorers)

    def make_context(self, views: Views, shapes: Sequence[tuple[int, ...]] | None = None) -> FitContext:
        """A context of the subsample with these columns, and no folds."""
        sample = self.sample
        row_count = len(sample.dataset_indices)
        if not sample.observed.all():
            views = mask_missing_views(views, list(sample.observed))
        if shapes is not None:
            views = [rows.reshape(len(rows), *shape) for rows, shape in zip(views, shapes, strict=True)]
        dataset = MultiViewDataset([RowSource(rows[:row_count]) for rows in views], groups=sample.group_ids)
        validation = None
        if len(sample.external_indices):
            validation = MultiViewDataset([RowSource(rows[row_count:]) for rows in views])
        return FitContext(
            dataset,
            summarize_columns(dataset, allow_missing=True),
            UpperBound(max(min(MAX_EMBEDDING_WIDTH, len(sample.get_train_indices(0)) // 2), 1)),
            self._seed,
            validation=validation,
            row_ranks=self._row_ranks,
            is_scoring_only=True,
        )

    def _make_fold_contexts(
        self, inputs: list[Views], shapes: Sequence[tuple[int, ...]] | None
    ) -> list[FitContext]:
        splits = self.sample.splits
        if len(self.sample.external_indices):
            return [self.make_context(inputs[0], shapes)]
        if len(inputs) > 1 and inputs[0][0] is inputs[1][0]:
            return [
                replace(
                    self.make_context(inputs[0], shapes),
                    splits=splits,
                    held_out_indices=splits.excluded_indices,
                )
            ]
        return [
            replace(
                self.make_context(views, shapes),
                splits=splits.select_folds([fold]),
                held_out_indices=splits.get_held_out_indices(fold),
            )
            for fold, views in enumerate(inputs)
        ]

    def _fit_model(self, learner: Learner, contexts: list[FitContext], inputs: list[Views]) -> BaseModel:
        candidate = learner.fit(contexts)
        if candidate.training and candidate.training.settings["ending"] == "interrupted":
            # Half-trained networks must not reach the caller as the model.
            raise KeyboardInterrupt
        sample = replace(self.sample, fold_blocks=inputs, fold_numbers=list(range(len(inputs))), outcome=None)
        pipelines = [model.pipelines for model in candidate.fit_fold_models(sample, contexts[0].n_components)]
        validation = [
            embed_views(fold_pipelines, [rows[sample.get_validation_indices(fold)] for rows in inputs[fold]])
            for fold, fold_pipelines in enumerate(pipelines)
        ]
        # Dimensions beyond a view's rank are zero.
        rank = min(int(views[0].any(axis=0).sum()) for views in validation)
        validation = [[rows[:, : max(rank, 1)] for rows in views] for views in validation]
        return BaseModel(candidate, pipelines, validation)

    def _fit_kernel(self, is_stacked: bool, device: str) -> BaseModel:
        """An RBF kernel on the columns or, stacked, on the linear embedding, which omits unshared noise."""
        contexts, inputs = self.contexts, self.fold_columns
        gamma = scales = None
        if is_stacked:
            linear = self.models["linear"]
            scales = compute_max_correlations(linear.validation).clip(0.01)
            gamma = 1 / float(scales @ scales)
            inputs = [
                scale_views(embed_views(*fold), scales)
                for fold in zip(linear.fold_pipelines, inputs, strict=True)
            ]
            contexts = self._make_fold_contexts(inputs, None)
        view_count = len(self.shapes)
        learner = KernelLearner(
            scale=False,
            device=device,
            ridges=[None] * view_count,
            kernels=["rbf"] * view_count,
            gammas=[gamma] * view_count,
            ranks=[count_landmarks(len(self.sample.get_train_indices(None)))] * view_count,
            approximation="centroids",
        )
        return replace(self._fit_model(learner, contexts, inputs), stacking_scales=scales)

    def _try_networks(self, learner: "DeepLearner", best: _Evaluation) -> _Evaluation:
        """A short training first, and a full one only if that is promising."""
        width = max(self._min_width, int(np.clip(self.models["linear"].width, *_NETWORK_WIDTH_RANGE)))
        contexts = [replace(self.contexts[0], n_components=UpperBound(width))]

        def train_networks(max_epochs: int | str) -> _Evaluation:
            seconds = None if self._deadline == inf else max(self._deadline - time.monotonic(), 1e-3)
            params = {**learner.params, "max_epochs": max_epochs, "time_budget": seconds}
            return self._score_candidate(
                self._fit_model(replace(learner, params=params), contexts, self.fold_columns), best
            )

        trial = train_networks(ceil(_SHORT_TRAINING_FACTOR / sqrt(len(self.sample.get_train_indices(0)))))
        if (
            self._is_better(trial, best)
            and trial.scores.mean() > (1 + _MIN_SHORT_TRAINING_GAIN) * best.scores.mean()
        ):
            return max(trial, train_networks("auto"), key=lambda evaluation: evaluation.scores.mean())
        return trial

    def _score_candidate(self, model: BaseModel, previous: _Evaluation | None) -> _Evaluation:
        models = [*self.models.values(), model.truncate(self._min_width)]
        widths = [model.width for model in models]
        scorers, scores = [], []
        for index, views in enumerate(combinations(range(len(self.shapes)), 2)):
            folds = [
                [np.hstack([model.validation[fold][view] for model in models]) for view in views]
                for fold in range(len(self.fold_columns))
            ]
            scorer, row_scores = PairScorer.fit_weights(
                widths, folds, previous.scorers[index].weights if previous else None
            )
            scorers.append(scorer)
            scores.append(row_scores)
        return _Evaluation(models[-1], scorers, np.mean(scores, axis=0))

    def _is_better(self, trial: _Evaluation, best: _Evaluation) -> bool:
        return is_significant_gain(trial.scores - best.scores, self.sample.validation_groups)

    def _record_trial(self, name: str, status: str, start: float, trial: _Evaluation | None = None) -> None:
        bits = None if trial is None else float(trial.scores.mean())
        self.trials[name] = {"bits": bits, "seconds": time.monotonic() - start, "verdict": status}

    def _prune_zero_weight_models(self, scorers: list[PairScorer]) -> None:
        """A later base model may leave an earlier one nothing to add."""
        totals = np.mean([scorer.weights.sum(axis=1) for scorer in scorers], axis=0)
        weights = dict(zip(self.models, totals.tolist(), strict=True))
        kept = {name for name, weight in weights.items() if weight > 0}
        if not kept or "stacked" in kept:
            kept.add("linear")
        is_kept = np.repeat([name in kept for name in self.models], scorers[0].widths)
        self.dimension_weights = np.sqrt(
            np.mean([scorer.dimension_weights**2 for scorer in scorers], axis=0)
        )[is_kept]
        self.weights = {name: weight for name, weight in weights.items() if name in kept}
        self.linear_candidate = self.models["linear"].candidate
        for name in weights.keys() - kept:
            del self.models[name]
            self.trials[name]["verdict"] = "outdone by later members"


def embed_views(pipelines: Sequence[ViewPipeline], views: Views) -> Views:
    return list(map(ViewPipeline.transform_in_blocks, pipelines, views))


def scale_views(views: Views, scales: np.ndarray) -> Views:
    return [rows * scales.astype(rows.dtype) for rows in views]


def resize_pipelines(pipelines: Sequence[ViewPipeline], width: int) -> list[ViewPipeline]:
    return [replace(p, projection=p.projection and resize_projection(p.projection, width)) for p in pipelines]
