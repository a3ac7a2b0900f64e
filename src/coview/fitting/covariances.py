"""Covariances of components with columns, from which signs, loadings and predictions are computed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coview.data.blocks import get_observed_row_mask
from coview.data.dataset import MultiViewDataset
from coview.fitting.view_pipeline import ViewPipeline, compute_block_size
from coview.linalg.moments import Moments, RunningMoments
from coview.linalg.solve import Projection
from coview.serialization.records import Serializable


@dataclass
class ColumnCovariances(
    Serializable, record="column_covariances", fields="component_moments:own covariances means"
):
    """The covariances of one view's components with the scaled columns of every view."""

    component_moments: Moments
    #: Per view: the covariance of each component with each column, and the columns' means.
    covariances: list[np.ndarray]
    means: list[np.ndarray]

    @classmethod
    def from_moments(cls, moments: Moments, view: int, projection: Projection) -> "ColumnCovariances":
        """From the moments of the scaled columns, when the components are linear in them."""
        weights = projection.weights
        cross_scatter = weights.T @ moments.scatter[moments.view_slices[view]]
        scatter = cross_scatter[:, moments.view_slices[view]] @ weights
        return cls(
            Moments([len(scatter)], moments.row_count, np.zeros(len(scatter)), scatter),
            [cross_scatter[:, columns] / (moments.row_count - 1) for columns in moments.view_slices],
            [moments.mean[columns] for columns in moments.view_slices],
        )

    @classmethod
    def from_rows(
        cls, dataset: MultiViewDataset, pipelines: Sequence[ViewPipeline], view: int, device: str
    ) -> "ColumnCovariances":
        """From a pass over the rows."""
        projection = pipelines[view].projection
        assert projection is not None
        running_moments = RunningMoments([len(projection.offset)])
        # Per view, [1, components].T @ [1, columns]: the row count, the sums and the cross-products.
        sums: list[Any] = [
            np.zeros((1 + len(projection.offset), 1 + pipeline.preprocessed_width)) for pipeline in pipelines
        ]
        for _, blocks in dataset.iter_blocks(compute_block_size(pipelines), sparse=True):
            is_observed = get_observed_row_mask(blocks[view])
            blocks = blocks if is_observed.all() else [block[is_observed] for block in blocks]
            components = pipelines[view].transform(blocks[view], device)
            running_moments.add_block([components])
            for total, pipeline, block in zip(sums, pipelines, blocks, strict=True):
                design = np.hstack([np.ones((len(components), 1)), components])
                design[~get_observed_row_mask(block)] = 0
                total[:, 0] += design.sum(axis=0)
                total[:, 1:] += design.T.astype(block.dtype) @ pipeline.scale_rows(block, block.dtype.type)
        sums = [dataset.processes.all_reduce_array(total) for total in sums]
        means = [total[0, 1:] / max(total[0, 0], 1) for total in sums]
        covariances = [
            (total[1:, 1:] - np.outer(total[1:, 0], mean)) / max(total[0, 0] - 1, 1)
            for total, mean in zip(sums, means, strict=True)
        ]
        return cls(running_moments.to_moments().all_reduce(dataset.processes), covariances, means)

    def fit_regression(self, target: int) -> Projection:
        """The least-squares map from the components to the scaled columns of view `target`."""
        precision = np.linalg.pinv(self.component_moments.compute_covariance(0, 0), 1e-10, hermitian=True)
        coefficients = precision @ self.covariances[target]
        return Projection(coefficients, self.component_moments.mean @ coefficients - self.means[target])

    def select_components(self, components: slice, signs: np.ndarray) -> "ColumnCovariances":
        """Return the covariances of a slice of the components, each multiplied by its sign."""
        moments = self.component_moments
        mean = moments.mean[components] * signs
        scatter = moments.scatter[components, components] * np.outer(signs, signs)
        moments = replace(moments, column_counts=[len(signs)], mean=mean, scatter=scatter)
        covariances = [covariance[components] * signs[:, None] for covariance in self.covariances]
        return ColumnCovariances(moments, covariances, self.means)

    def compute_signs(self) -> np.ndarray:
        """Signs that make each component's largest absolute covariance with a column of view 0 positive."""
        magnitudes = np.abs(self.covariances[0])
        # Ties within rounding error go to the first column.
        top_columns = (magnitudes >= magnitudes.max(axis=1, keepdims=True) * (1 - 1e-7)).argmax(axis=1)
        return np.where(self.covariances[0][np.arange(len(magnitudes)), top_columns] < 0, -1.0, 1.0)
