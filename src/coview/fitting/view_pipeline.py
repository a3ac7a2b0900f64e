"""One view's fitted pipeline: preprocessing steps, a feature map and a projection."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from coview.data.blocks import to_dense
from coview.data.sources import Schema
from coview.features.feature_map import FeatureMap
from coview.linalg.solve import Projection
from coview.preprocessing.covariates import Adjust
from coview.preprocessing.scaling import Scaler
from coview.preprocessing.step import Step
from coview.runtime.array_api import Array, cache_uploads, cast_array, is_tensor, to_device, to_numpy
from coview.runtime.array_ops import call_on_host, map_row_batches
from coview.runtime.limits import get_block_row_count
from coview.serialization.records import Serializable


@dataclass
class ViewPipeline(Serializable, record="view", fields="shape columns steps features projection decoder"):
    """Maps one view's raw rows to components.

    Every method returns a tensor on the same device for a tensor, and a NumPy array otherwise. A `device`
    argument says where to compute: dense rows are uploaded once, and sparse rows stay on the host.
    """

    shape: tuple[int, ...]
    columns: list[str] | None
    #: The input steps, a `Scaler`, and any steps that keep its width. A base model may have none.
    steps: list[Step]
    features: FeatureMap | None = None
    projection: Projection | None = None
    #: An autoencoder's map from the features to the preprocessed rows.
    decoder: FeatureMap | None = None

    @property
    def scaler(self) -> Scaler:
        return next(step for step in reversed(self.steps) if isinstance(step, Scaler))

    @property
    def input_steps(self) -> list[Step]:
        """The steps before the scaler. They may need other rows, so `apply_steps` runs them on datasets."""
        return self.steps[: max(index for index, step in enumerate(self.steps) if isinstance(step, Scaler))]

    @property
    def without_input_steps(self) -> "ViewPipeline":
        """The rest of the pipeline, for rows that have been through `input_steps`."""
        schema = Schema(self.shape, self.columns)
        for step in self.input_steps:
            schema = step.output(schema)
        steps = self.steps[len(self.input_steps) :]
        return replace(self, shape=schema.shape, columns=schema.columns, steps=steps)

    @property
    def input_width(self) -> int:
        return math.prod(self.shape)

    @property
    def preprocessed_width(self) -> int:
        return len(self.scaler.center) if self.steps else self.input_width

    @property
    def n_features(self) -> int:
        return self.preprocessed_width if self.features is None else self.features.output_dim

    @property
    def flops_per_row(self) -> int:
        return self.input_width if self.features is None else self.features.flops_per_row

    @property
    def covariate_terms(self) -> list[str]:
        """The names of the numeric covariates and indicators that the pipeline adjusts for."""
        return [term for step in self.steps if isinstance(step, Adjust) for term in step.regressor_names]

    def preprocess_rows(self, rows: Array, dtype: type = np.float64) -> Array:
        """Apply every step to a block of rows."""
        for step in self.steps:
            rows = step(rows, dtype)
        return rows

    def scale_rows(self, rows: Array, dtype: type = np.float64) -> Array:
        """Apply the steps up to and including the scaler. Loadings and predictions use these columns."""
        return replace(self, steps=[*self.input_steps, self.scaler]).preprocess_rows(rows, dtype)

    def inverse_transform(self, rows: Array, covariates: np.ndarray | None = None) -> Array:
        """Map predictions of preprocessed rows to the columns and units of the raw rows."""
        for step in reversed(self.steps):
            rows = (
                step.undo(rows, covariates)
                if step.takes_tensors
                else call_on_host(step.undo, rows, covariates)
            )
        return rows

    def compute_features(self, rows: Array, device: str = "cpu") -> Array:
        features = self._compute_features_on_device(rows, device)
        return features if is_tensor(rows) else to_numpy(features)

    def transform(self, rows: Array, device: str = "cpu") -> Array:
        assert self.projection is not None
        components = self.projection(self._compute_features_on_device(rows, device))
        return components if is_tensor(rows) else to_numpy(components)

    def transform_in_blocks(self, rows: Array, device: str = "cpu", dtype: type = np.float32) -> Array:
        """Like `transform`, in bounded memory for any number of rows."""
        block_size = get_block_row_count(max(rows.shape[1], self.n_features))
        with cache_uploads():
            return map_row_batches(
                lambda block: cast_array(self.transform(block, device), dtype), rows, block_size
            )

    def with_projection(self, projection: Projection) -> "ViewPipeline":
        """Return a copy with this projection. A linear feature map is folded into the projection."""
        weights = None if self.features is None else self.features.to_input_weights(projection.weights)
        if weights is None:
            return replace(self, projection=projection)
        return replace(self, features=None, projection=Projection(weights, projection.offset))

    def _compute_features_on_device(self, rows: Array, device: str) -> Array:
        rows = to_device(rows, device)
        if self.features is None:
            return self.preprocess_rows(rows)
        rows = self.preprocess_rows(rows, self.features.dtype)
        if not self.features.takes_sparse:
            rows = to_dense(rows)
        if not self.features.takes_tensors:
            return call_on_host(self.features, rows)
        # A sparse block that preprocessing made dense is uploaded only now.
        return self.features(to_device(rows, device))


def compute_block_size(pipelines: Sequence[ViewPipeline], extra_values: int = 0) -> int:
    """Return the rows per block, for each pipeline's widest stage and `extra_values` per row."""
    widths = [max(view.input_width, view.preprocessed_width, view.n_features) for view in pipelines]
    return max(get_block_row_count(sum(widths) + extra_values), 64)
