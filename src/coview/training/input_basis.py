"""The coordinates in which a view is trained: its scaled columns, or a basis of its row space."""

import math
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import torch
from scipy.fft import dct

from coview.data.blocks import should_stay_sparse
from coview.data.dataset import MultiViewDataset
from coview.features.network import Network
from coview.fitting.view_pipeline import ViewPipeline
from coview.nn.networks import MLP

#: Factorizing a larger matrix before training takes longer than it saves.
MAX_FACTORIZATION_SIZE = 4000
_MAX_BASIS_ELEMENTS = 2**27
# Eigenvalues below this fraction of the largest are float32 rounding error.
_RANK_TOLERANCE = 1e-10


@dataclass
class InputBasis:
    """Maps raw rows to a network's training inputs.

    The gradient of a dense first layer lies in the row space of the training data, as do a decoder's targets.
    With at least twice as many columns as rows, networks are trained on coordinates in that space, and the
    basis is multiplied into their outer layers afterwards.
    """

    pipeline: ViewPipeline
    shape: tuple[int, ...]
    #: Orthonormal rows, one per coordinate; `None` keeps the scaled columns.
    basis: np.ndarray | None = None
    #: Scales the coordinates to the mean variance of the columns.
    scale_factor: float = 1.0
    #: The approximate storage of a sparse row, in values; 0 if the rows are dense.
    sparse_row_size: int = 0

    @classmethod
    def fit(cls, dataset: MultiViewDataset, pipeline: ViewPipeline) -> Self:
        """Choose the coordinates for a dataset of one flat view."""
        row_count = dataset.total_row_count
        (width,) = dataset.column_counts
        scales_last = pipeline.steps[-1] is pipeline.scaler
        if scales_last and any(dataset.processes.all_gather(dataset.sources[0].is_sparse)):
            (sample,) = dataset.subsample_rows(500).gather_views(sparse=True)
            if should_stay_sparse(sample) and pipeline.scaler.preserves_zeros:
                return cls(pipeline, (width,), sparse_row_size=4 * sample.size // sample.shape[0] + 1)
        if row_count > min(width / 2, MAX_FACTORIZATION_SIZE, _MAX_BASIS_ELEMENTS / width):
            return cls(pipeline, (width,))
        rows = pipeline.preprocess_rows(dataset.gather_views()[0])
        eigenvalues, eigenvectors = np.linalg.eigh(rows @ rows.T)
        kept = np.flatnonzero(eigenvalues > _RANK_TOLERANCE * eigenvalues[-1])[::-1]
        if len(kept) == 0:
            return cls(pipeline, (width,))
        weights = eigenvectors[:, kept]
        # The signs that LAPACK returns depend on rounding error.
        signs = np.sign(np.linspace(1, 2, row_count) ** 2 @ weights + 1e-9)
        weights *= signs / np.sqrt(eigenvalues[kept])
        # Adam takes equal steps in all coordinates, so on principal axes it would fit noise as fast as
        # signal. An orthogonal transform mixes the axes evenly.
        weights = dct(weights, type=4, norm="ortho", axis=1)
        return cls(pipeline, (len(kept),), weights.T @ rows, math.sqrt(len(kept) / width))

    @property
    def is_sparse(self) -> bool:
        return self.sparse_row_size > 0

    @property
    def n_features(self) -> int:
        return math.prod(self.shape)

    def __call__(self, rows: np.ndarray, dtype: type) -> np.ndarray:
        if self.basis is None:
            return self.pipeline.preprocess_rows(rows, dtype)
        coordinates = self.pipeline.preprocess_rows(rows) @ self.basis.T * self.scale_factor
        return coordinates.astype(dtype, copy=False)

    def absorb_basis(self, network: Network, *, is_decoder: bool = False) -> Network:
        """Convert a trained built-in MLP to one that takes, or as a decoder returns, the scaled columns."""
        if self.basis is None or network.module_config is None:
            return network
        module = cast(MLP, network.module)
        width = self.basis.shape[1]
        scale = self.scale_factor ** (-1 if is_decoder else 1)
        module.rebased(torch.from_numpy(self.basis * scale), outputs=is_decoder)
        if is_decoder:
            return Network(module, network.module_config | {"n_outputs": width}, network.input_shape, width)
        return Network(module, network.module_config | {"n_inputs": width}, (width,), network.output_dim)
