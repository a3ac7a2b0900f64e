"""The base class of feature maps."""

from typing import Any

import numpy as np

from coview.runtime.array_api import Array
from coview.serialization.records import Serializable


class FeatureMap(Serializable):
    """Maps preprocessed 2-D rows of type `dtype` to `output_dim` features, in about `flops_per_row`."""

    dtype: Any
    output_dim: Any
    flops_per_row: Any
    #: Whether `__call__` accepts a `CenteredSparseMatrix`.
    takes_sparse = False
    #: Whether `__call__` accepts PyTorch tensors, which running on a GPU and ONNX export require.
    takes_tensors = False

    def __call__(self, rows: Array) -> Array:
        raise NotImplementedError

    def to_input_weights(self, weights: np.ndarray) -> np.ndarray | None:
        """Convert weights on the features to weights on the input; `None` if the map is nonlinear."""
        return None
