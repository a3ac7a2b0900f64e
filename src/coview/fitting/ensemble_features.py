"""The concatenated embeddings of an ensemble's base models, as one view's features."""

from dataclasses import dataclass

import numpy as np

from coview.features.feature_map import FeatureMap
from coview.fitting.view_pipeline import ViewPipeline
from coview.runtime.array_api import Array, get_namespace
from coview.runtime.array_ops import convert_if_tensor


@dataclass
class EnsembleFeatures(FeatureMap, record="committee", fields="base_models:members stacking_scales:gains"):
    """A base model takes the preprocessed rows or, if stacked, the first model's scaled embeddings."""

    base_models: list[ViewPipeline]
    #: `None` for a base model that is not stacked.
    stacking_scales: list[np.ndarray | None]
    dtype = np.float64
    takes_tensors = True

    @property
    def widths(self) -> list[int]:
        return [len(model.projection.offset) for model in self.base_models if model.projection]

    @property
    def output_dim(self) -> int:
        return sum(self.widths)

    @property
    def flops_per_row(self) -> int:
        return sum(
            model.flops_per_row + 2 * model.n_features * width
            for model, width in zip(self.base_models, self.widths, strict=True)
        )

    def __call__(self, rows: Array) -> Array:
        embeddings: list[Array] = []
        for model, scales in zip(self.base_models, self.stacking_scales, strict=True):
            inputs = rows if scales is None else embeddings[0] * convert_if_tensor(scales, embeddings[0])
            embeddings.append(model.transform_in_blocks(inputs, dtype=np.float64))
        return get_namespace(rows).concat(embeddings, axis=1)
