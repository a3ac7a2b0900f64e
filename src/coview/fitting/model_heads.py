"""The heads of a fitted model: pair scorers, regressors, intervals, and factor and outcome models."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from coview.data.blocks import Block
from coview.fitting.view_pipeline import ViewPipeline
from coview.heads.intervals import ConformalIntervals
from coview.heads.pair_scorer import PairScorer
from coview.linalg.solve import Projection
from coview.runtime.lazy_value import resolve_lazy_value
from coview.runtime.threads import parallel_map
from coview.serialization.records import Serializable

#: Maps a block of one view's rows, past its input steps, on a device.
BlockTransform = Callable[[Block, str], np.ndarray]


@dataclass
class ModelHeads(
    Serializable,
    record="readout",
    fields="projections pair_scorers:matchers regressors:predictors intervals:margins "
    "view_correlations:agreement factor_model:factors outcome_model:outcome",
):
    """Each head may be a `LazyValue`, which is fitted when it is first used or saved.

    Attributes:
        projections: From each encoded view's features to the embedding that the heads read; `None` if the
            features are that embedding.
        pair_scorers: By `format_pair_key`, like `regressors` and `intervals`.
        view_correlations: (views, views, components): the out-of-fold correlations of the components.
    """

    projections: list[Projection | None]
    pair_scorers: dict[str, Any] = field(default_factory=dict)
    regressors: dict[str, Any] = field(default_factory=dict)
    intervals: dict[str, Any] = field(default_factory=dict)
    view_correlations: Any = None
    factor_model: Any = None
    outcome_model: Any = None

    def fit_pending(self) -> None:
        """Fit the remaining heads, which releases the training rows."""
        for heads in (self.pair_scorers, self.regressors, self.intervals):
            heads.update(zip(heads, parallel_map(resolve_lazy_value, heads.values()), strict=True))
        self.view_correlations = resolve_lazy_value(self.view_correlations)
        self.factor_model = resolve_lazy_value(self.factor_model)
        self.outcome_model = resolve_lazy_value(self.outcome_model)

    def make_encoder(self, pipeline: ViewPipeline, view: int) -> BlockTransform:
        """The map to a view's embedding, given its pipeline without input steps."""
        projection = self.projections[view]
        if projection is None:
            return pipeline.compute_features
        return replace(pipeline, projection=projection).transform

    def get_pair_scorer(self, view: int, other: int) -> PairScorer:
        """Its side 0 is the view with the lower index."""
        return resolve_lazy_value(self.pair_scorers[format_pair_key(*sorted((view, other)))])

    def make_predict_function(self, pipeline: ViewPipeline, view: int, target: int) -> BlockTransform | None:
        """The map to the target's scaled columns, unless the method predicts without a regressor."""
        regressor = resolve_lazy_value(self.regressors.get(format_pair_key(view, target)))
        if regressor is None:
            return None
        encode = self.make_encoder(pipeline, view)
        scorer = self.get_pair_scorer(view, target)
        side = int(view > target)
        return lambda rows, device: regressor(
            encode(rows, device), pipeline.preprocess_rows(rows), scorer, side
        )

    def get_intervals(self, view: int, target: int) -> ConformalIntervals | None:
        return resolve_lazy_value(self.intervals.get(format_pair_key(view, target)))


def format_pair_key(view: int, other: int) -> str:
    return f"{view} {other}"
