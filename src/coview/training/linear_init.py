"""Initializes the encoders' shortcut layers from linear CCA."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from coview.data.dataset import MultiViewDataset
from coview.linalg.moments import Moments, compute_component_correlations
from coview.linalg.ridge import RidgeSearch
from coview.linalg.solve import project_moments, solve_cca
from coview.linalg.streaming import compute_fold_moments
from coview.nn.losses import PairLoss, compute_optimal_variances
from coview.nn.networks import ShortcutMLP
from coview.runtime.parameters import UpperBound
from coview.training.augmentation import NoiseSensitivity
from coview.training.input_basis import MAX_FACTORIZATION_SIZE, InputBasis
from coview.training.view_networks import ViewNetworks

#: The size limit of the sample from which networks are initialized or pretrained.
MAX_INIT_ROWS = 50_000
_MAX_ELEMENTS = 2**25
_MAX_SCORED_COMPONENTS = 32
_MIN_CORRELATION = 0.05


def initialize_from_linear_cca(
    view_networks: Sequence[ViewNetworks],
    bases: Sequence[InputBasis],
    training: MultiViewDataset,
    validation: MultiViewDataset | None,
    n_components: int,
    loss: PairLoss | None,
) -> list[NoiseSensitivity]:
    """Set the shortcuts to ridge CCA weights, scaled to minimize `loss`; return each view's sensitivity."""
    widths = [basis.n_features for basis in bases]
    # The sample has at least as many rows as a view can have features.
    min_rows = MAX_FACTORIZATION_SIZE
    sample_size = int(np.clip(_MAX_ELEMENTS // sum(widths), min_rows, MAX_INIT_ROWS))
    moments = _compute_input_moments(training.subsample_rows(sample_size), bases)
    if validation is None:
        validation_moments = moments
        ridges = [width / moments.row_count for width in widths]
    else:
        validation_moments = _compute_input_moments(validation.subsample_rows(min_rows), bases)
        unset = [None] * len(bases)
        scored_count = min(n_components, _MAX_SCORED_COMPONENTS, *widths)
        search = RidgeSearch(unset, [(moments, validation_moments)], scored_count, unset, 1e-6)
        ridges = search.select_ridges(strict_variance_floor=True)
    projections = solve_cca(moments, ridges, UpperBound(min(n_components, moments.row_count - 1)))
    correlations = compute_component_correlations(project_moments(validation_moments, projections))
    correlations = correlations.clip(_MIN_CORRELATION, 0.99)
    # The signs that LAPACK returns depend on rounding error.
    first_weights = projections[0].weights
    signs = np.sign(first_weights[np.abs(first_weights).argmax(axis=0), np.arange(len(correlations))])
    scales = compute_optimal_variances(loss, torch.from_numpy(correlations)).sqrt()
    for networks, projection in zip(view_networks, projections, strict=True):
        encoder = cast(ShortcutMLP, networks.encoder.module)
        encoder.initialize_shortcut(torch.from_numpy(projection.weights * signs) * scales)
    r_squared = correlations**2
    if validation is None:
        # In-sample squared correlations are biased upwards by about the columns per row.
        r_squared -= sum(widths) / moments.row_count
    r_squared = r_squared.clip(_MIN_CORRELATION**2)
    return [
        _estimate_noise_sensitivity(projection.weights, moments.compute_covariance(view, view), r_squared)
        for view, projection in enumerate(projections)
    ]


def _estimate_noise_sensitivity(
    weights: np.ndarray, covariance: np.ndarray, r_squared: np.ndarray
) -> NoiseSensitivity:
    """Augmentation hides structure below its own variance, so a strong association tolerates little of it.

    A component allows an added variance of (1 - r²)² / r² times its variance. Components are weighted by
    their mutual information, so that uninformative ones have no effect.
    """
    variances = np.sum(weights * (covariance @ weights), axis=0)
    is_varying = variances > 0
    if not is_varying.any():
        return NoiseSensitivity()
    r_squared = r_squared[is_varying]
    input_variances = np.stack([np.ones(len(covariance)), covariance.diagonal()])
    added_variances = input_variances @ weights[:, is_varying] ** 2 / variances[is_varying]
    log_ratios = np.log(added_variances * r_squared / (1 - r_squared) ** 2)
    return NoiseSensitivity(*np.exp(np.average(log_ratios, axis=1, weights=-np.log1p(-r_squared))).tolist())


def _compute_input_moments(dataset: MultiViewDataset, bases: Sequence[InputBasis]) -> Moments:
    def compute_inputs(blocks: list[np.ndarray]) -> list[np.ndarray]:
        return [basis(block, np.float32) for basis, block in zip(bases, blocks, strict=True)]

    return compute_fold_moments(dataset, compute_inputs, [basis.n_features for basis in bases]).total
