"""From each view's feature map to moments, and from moments to the CCA."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coview.data.blocks import get_observed_row_mask, to_dense
from coview.data.dataset import MultiViewDataset
from coview.data.splits import Splits
from coview.fitting.covariances import ColumnCovariances
from coview.fitting.fit_context import FitContext
from coview.fitting.state import FittedState
from coview.fitting.view_pipeline import ViewPipeline, compute_block_size
from coview.linalg.missing_views import mask_missing_views
from coview.linalg.moments import Moments, compute_component_correlations
from coview.linalg.solve import Projection, project_moments, solve_cca, standardize_weights
from coview.linalg.streaming import FoldMoments, compute_fold_moments, compute_pairwise_moments
from coview.linalg.supervision import supervise_moments

#: The relative rounding error of moments whose products are taken in float32.
FLOAT32_TOLERANCE = 1e-6
#: Directions of an embedding with less than this fraction of their variance are float32 rounding.
EMBEDDING_RANK_TOLERANCE = 1e-10
#: Regressing columns on a few components needs far fewer rows than learning the components does.
MAX_REGRESSION_ROWS = 10_000


def map_sequentially(function: Callable[[int], Any], count: int) -> list[Any]:
    return [function(index) for index in range(count)]


@dataclass
class CCAProblem:
    """Each view's features, and how to accumulate and regularize them. It holds no rows.

    Attributes:
        views: Each view's scaler and feature map. Those without an encoder come last.
        penalties: Per view, the matrix that the ridge multiplies, if it is not the identity.
        min_ridge: The smallest ridge to search.
        dtype: The type of the large products, which run on `device`.
        uses_raw_moments: Whether the rows need no imputation, so that their moments can be scaled instead.
        encoder_count: If the features are the outputs of networks, the number of views that have one.
        map_views: Calls a function with each view's index, possibly in parallel.
    """

    views: list[ViewPipeline]
    penalties: list[np.ndarray | None] | None = None
    min_ridge: float = 0.0
    dtype: type = np.float64
    device: str = "cpu"
    uses_raw_moments: bool = False
    encoder_count: int | None = None
    map_views: Callable[[Callable[[int], Any], int], list[Any]] = map_sequentially

    @property
    def feature_counts(self) -> list[int]:
        return [view.n_features for view in self.views[: self.encoder_count]]

    @property
    def tolerance(self) -> float:
        return FLOAT32_TOLERANCE if self.dtype == np.float32 else 0.0

    def compute_features(self, blocks: list[Any]) -> list[np.ndarray]:
        return self.map_views(
            lambda view: self.views[view].compute_features(blocks[view], self.device), len(blocks)
        )

    def compute_moments(self, context: FitContext, with_folds: bool = False) -> FoldMoments:
        """The moments of all rows' features, and optionally each fold's; unscaled if `uses_raw_moments`."""
        dataset = self._select_encoded_views(context.dataset)
        if self.encoder_count:
            block_size = compute_block_size(self.views)
            return FoldMoments(
                compute_pairwise_moments(dataset, self.compute_features, self.feature_counts, block_size)
            )
        means = self._compute_feature_means(dataset) if context.has_missing_views else None

        def accumulate(rows: MultiViewDataset, splits: Splits | None = None) -> FoldMoments:
            featurize: Any = self.compute_features if means is None else self._compute_masked_features
            if self.uses_raw_moments:
                featurize = list if rows is dataset else self._impute_blocks
            return compute_fold_moments(
                rows,
                featurize,
                self.feature_counts,
                splits,
                dtype=self.dtype,
                device=self.device,
                means=means,
            )

        if with_folds and context.validation is not None:
            validation = accumulate(context.validation).total
            return FoldMoments(accumulate(dataset).total, [validation], external_validation=True)
        return accumulate(dataset, context.splits if with_folds else None)

    def scale_moments(self, moments: FoldMoments) -> FoldMoments:
        """Scaling the moments of raw columns costs far less than scaling their rows."""
        if not self.uses_raw_moments:
            return moments
        center = np.concatenate([view.scaler.center for view in self.views])
        factor = np.concatenate([view.scaler.scale_factor for view in self.views])
        return moments.rescale_columns(center, factor)

    def supervise(self, moments: Moments, context: FitContext) -> Moments:
        """The moments whose CCA the components are: with extra weight on any outcome's covariance."""
        targets = context.compute_supervision_targets()
        if targets is None:
            return moments
        products = np.zeros((sum(self.feature_counts), targets.shape[1]))
        for span, features in self._iter_feature_blocks(self._select_encoded_views(context.dataset)):
            products += np.nan_to_num(np.hstack(features) - moments.mean).T @ targets[span]
        return supervise_moments(moments, context.dataset.processes.all_reduce_array(products))

    def solve(self, moments: Moments, ridges: Sequence[float], n_components: int) -> list[Projection]:
        return solve_cca(moments, ridges, n_components, penalties=self.penalties, tolerance=self.tolerance)

    def attach_projections(self, projections: Sequence[Projection]) -> list[ViewPipeline]:
        """New pipelines, in which the encoded views end in these projections."""
        unencoded = [replace(view) for view in self.views[len(projections) :]]
        return [*map(ViewPipeline.with_projection, self.views, projections), *unencoded]

    def build_state(
        self, context: FitContext, moments: Moments, projections: Sequence[Projection]
    ) -> FittedState:
        """The fitted state without input steps and heads, given the features' moments and projections."""
        dataset = context.dataset
        variates = project_moments(moments, projections)
        if context.has_missing_views and len(projections) > 1:
            # Such moments weight their rows, so the true variances and correlations take another pass.
            def compute_components(blocks: list[Any]) -> list[np.ndarray]:
                features = self.compute_features(blocks)
                return [project(rows) for project, rows in zip(projections, features, strict=True)]

            widths = variates.column_counts
            block_size = compute_block_size(self.views)
            variates = compute_pairwise_moments(
                dataset, compute_components, widths, block_size, exact_correlations=True
            )
            if not self.encoder_count:
                scalings = standardize_weights(variates, [np.eye(width) for width in widths])
                projections = list(map(Projection.compose_with, projections, scalings))
        views = self.attach_projections(projections)
        features_are_columns = all(view.features is None and len(view.steps) == 1 for view in self.views)
        if features_are_columns and not context.has_missing_views:
            covariances = [ColumnCovariances.from_moments(moments, *item) for item in enumerate(projections)]
        else:
            if any(view.features for view in views):
                dataset = dataset.subsample_rows(MAX_REGRESSION_ROWS)
            # File readers are not all thread-safe.
            in_memory = all(source.is_in_memory for source in dataset.sources)
            map_views = self.map_views if in_memory else map_sequentially
            covariances = map_views(
                lambda view: ColumnCovariances.from_rows(dataset, views, view, self.device), len(projections)
            )
        correlations = compute_component_correlations(variates) if len(projections) > 1 else None
        column_stds = [
            view.scaler.scale_factor * np.sqrt(summary.variance)
            for view, summary in zip(views, context.summaries, strict=True)
        ]
        state = FittedState(views, covariances, moments.row_count, correlations, column_stds=column_stds)
        return state.select_leading_components(covariances[0].compute_signs())

    def _select_encoded_views(self, dataset: MultiViewDataset) -> MultiViewDataset:
        return dataset.select_views(*range(self.encoder_count or len(self.views)))

    def _impute_blocks(self, blocks: list[Any]) -> list[np.ndarray]:
        return [
            view.scaler.clip_and_impute(to_dense(block))
            for view, block in zip(self.views, blocks, strict=True)
        ]

    def _compute_masked_features(self, blocks: list[Any]) -> list[np.ndarray]:
        masks = [get_observed_row_mask(block) for block in blocks]
        return mask_missing_views(self.compute_features(blocks), masks)

    def _iter_feature_blocks(self, dataset: MultiViewDataset) -> Iterator[tuple[slice, list[np.ndarray]]]:
        for span, blocks in dataset.iter_blocks(compute_block_size(self.views), sparse=True):
            yield span, self._compute_masked_features(blocks)

    def _compute_feature_means(self, dataset: MultiViewDataset) -> list[np.ndarray]:
        """The mean of each view's features, over the rows that have that view and another."""
        sums = [np.zeros(count + 1) for count in self.feature_counts]
        for _, features in self._iter_feature_blocks(dataset):
            masks = np.array([get_observed_row_mask(rows) for rows in features])
            masks &= masks.sum(axis=0) > 1
            for total, rows, mask in zip(sums, features, masks, strict=True):
                total += np.append(rows[mask].sum(axis=0), mask.sum())
        sums = [dataset.processes.all_reduce_array(total) for total in sums]
        for view, total in enumerate(sums):
            if total[-1] < 3:
                raise ValueError(f"Only {total[-1]:.0f} row(s) have both view {view} and another view.")
        return [total[:-1] / total[-1] for total in sums]
