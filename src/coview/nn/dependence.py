"""Penalties on nonlinear statistical dependence, with a cost that is linear in the number of rows."""

import math

import torch
from torch import Tensor, nn

_FREQUENCY_COUNT = 16
_FREQUENCY_RANGE = (0.4, 4.4)
_RIDGE = 0.02


class IndependenceLoss(nn.Module):
    """A normalized random-feature HSIC between each coordinate of an embedding and the other coordinates.

    For each coordinate z, it sums the squared canonical correlations between (z, sin z, cos z) and Fourier
    features of the rest, minus their expectation under independence. A coordinate that is a function of the
    rest costs 1 or more, and an independent one about 0. The features are resampled in each call, because a
    network would learn a dependence that fixed features cannot detect.
    """

    def forward(self, embedding: Tensor, generator: torch.Generator | None = None) -> Tensor:
        width = embedding.shape[1]
        embedding = _standardize_columns(embedding)
        if width == 1:
            return embedding.sum() * 0
        directions = torch.randn(width, width, _FREQUENCY_COUNT, generator=generator)
        directions *= (1 - torch.eye(width))[:, :, None]
        # Half of the directions are axis-aligned, since redundancy is usually a function of one coordinate.
        aligned = directions[:, :, : _FREQUENCY_COUNT // 2]
        aligned *= aligned.abs() == aligned.abs().amax(dim=1, keepdim=True)
        coordinates = embedding.T[:, :, None]
        other_features = _sample_fourier_features(embedding, directions, generator)
        features = torch.cat([coordinates, coordinates.sin(), coordinates.cos()], dim=2)
        return _compute_normalized_hsic(features, other_features).sum()


def compute_group_dependence(
    first: Tensor, second: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """Return the normalized random-feature HSIC between two embeddings."""
    features = []
    for embedding in map(_standardize_columns, (first, second)):
        directions = torch.randn(1, embedding.shape[1], _FREQUENCY_COUNT // 2, generator=generator)
        fourier_features = _sample_fourier_features(embedding, directions, generator)
        features.append(torch.cat([embedding[None], fourier_features], dim=2))
    return _compute_normalized_hsic(*features)[0]


def _standardize_columns(embedding: Tensor) -> Tensor:
    centered = embedding - embedding.mean(dim=0)
    return centered * (centered.square().mean(dim=0) + 1e-12).rsqrt()


def _sample_fourier_features(rows: Tensor, directions: Tensor, generator: torch.Generator | None) -> Tensor:
    """Return sines and cosines along each set of directions, shaped (sets, rows, features)."""
    frequencies = torch.empty_like(directions[:, :1]).uniform_(*_FREQUENCY_RANGE, generator=generator)
    phases = rows @ (nn.functional.normalize(directions, dim=1) * frequencies).to(rows, non_blocking=True)
    return torch.cat([phases.sin(), phases.cos()], dim=2)


def _compute_normalized_hsic(first: Tensor, second: Tensor) -> Tensor:
    """Return each set's sum of squared canonical correlations, minus its expectation under independence."""
    row_count = first.shape[1]
    first, second = (features - features.mean(dim=1, keepdim=True) for features in (first, second))
    cross_covariance = first.mT @ second / row_count
    degrees_of_freedom = []
    for features in (first, second):
        width = features.shape[2]
        identity = torch.eye(width, dtype=first.dtype, device=first.device)
        ridge = _RIDGE * math.sqrt(width)
        lower = torch.linalg.cholesky_ex(features.mT @ features / row_count + ridge * identity).L
        inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
        cross_covariance = (inverse @ cross_covariance).mT
        degrees_of_freedom.append(width - ridge * inverse.detach().square().sum(dim=(1, 2)))
    expected = degrees_of_freedom[0] * degrees_of_freedom[1] / row_count
    return cross_covariance.square().sum(dim=(1, 2)) - expected
