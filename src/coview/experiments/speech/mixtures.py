"""A mixture of diagonal Gaussians for each HMM state.

scikit-learn's `GaussianMixture` scores one state per call; here one matrix product scores them all.
"""

from dataclasses import dataclass, replace

import numpy as np

_BLOCK_FRAMES = 512
_SPLIT_OFFSET_STDS = 0.2
# Pseudocounts of the priors (the state's mean, and the variance pooled over all states), which keep a
# rare phone from collapsing onto the few frames of one speaker.
_MEAN_PRIOR_FRAMES = 1.0
_VARIANCE_PRIOR_FRAMES = 100.0
_MIN_VARIANCE = 1e-4
# Terms this far below the largest add nothing in float32, and subnormal numbers are slow.
_MIN_RELATIVE_LOG_DENSITY = -40.0


@dataclass(frozen=True)
class GaussianMixtures:
    """`weights` (gaussians, states) and `means` and `variances` (gaussians, states, columns).

    Each column's density is raised to its power in `exponents`, which implements stream weights.
    """

    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray
    exponents: np.ndarray | float = 1.0

    def compute_log_likelihoods(self, frames: np.ndarray) -> np.ndarray:
        """Return the log-density of every frame in every state, shaped (frames, states)."""
        return compute_log_densities(compute_sufficient_stats(frames), self.compute_coefficients())

    def compute_coefficients(self) -> np.ndarray:
        """Return each weighted Gaussian's log-density as a linear function of the sufficient statistics."""
        precisions = self.exponents / self.variances
        constant = self.exponents * np.log(2 * np.pi * self.variances) + self.means**2 * precisions
        offset = np.log(self.weights) - constant.sum(axis=2) / 2
        terms = [self.means * precisions, -precisions / 2, offset[..., None]]
        return np.concatenate(terms, axis=2, dtype=np.float32)

    def run_em_step(self, stats: np.ndarray, states: np.ndarray) -> "GaussianMixtures":
        """Run one expectation-maximisation step, given each frame's sufficient statistics and state."""
        coefficients = self.compute_coefficients()
        sums = np.zeros_like(coefficients, np.float64)
        boundaries = np.cumsum(np.bincount(states, minlength=sums.shape[1]))[:-1]
        for state, rows in enumerate(np.split(np.argsort(states, kind="stable"), boundaries)):
            state_stats = stats[rows]
            densities = _compute_relative_densities(coefficients[:, state] @ state_stats.T)[0]
            sums[:, state] = (densities / densities.sum(axis=0)) @ state_stats
        first_moments, second_moments, counts = np.split(sums, [self.means.shape[2], -1], axis=2)
        state_means = first_moments.sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
        means = (first_moments + _MEAN_PRIOR_FRAMES * state_means) / (counts + _MEAN_PRIOR_FRAMES)
        scatter = second_moments - 2 * means * first_moments + counts * means**2
        pooled_variance = scatter.sum(axis=(0, 1)) / counts.sum()
        variances = (scatter + _VARIANCE_PRIOR_FRAMES * pooled_variance) / (counts + _VARIANCE_PRIOR_FRAMES)
        variances = np.maximum(variances, _MIN_VARIANCE)
        weights = counts[..., 0] + 1
        return replace(self, weights=weights / weights.sum(axis=0), means=means, variances=variances)

    def split_components(self) -> "GaussianMixtures":
        """Split each Gaussian into two with perturbed means."""
        shift = _SPLIT_OFFSET_STDS * np.sqrt(self.variances)
        means = np.concatenate([self.means - shift, self.means + shift])
        weights = np.tile(self.weights / 2, (2, 1))
        variances = np.tile(self.variances, (2, 1, 1))
        return replace(self, weights=weights, means=means, variances=variances)


def compute_sufficient_stats(frames: np.ndarray) -> np.ndarray:
    """Return each frame's values, their squares and a one."""
    return np.hstack([frames, np.square(frames), np.ones((len(frames), 1))], dtype=np.float32)


def compute_log_densities(stats: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Return each frame's log-density, from its sufficient statistics, in each state of `coefficients`."""
    scores = np.empty((len(stats), coefficients.shape[1]), np.float32)
    columns = coefficients.transpose(0, 2, 1)
    for start in range(0, len(stats), _BLOCK_FRAMES):
        rows = slice(start, start + _BLOCK_FRAMES)
        densities, log_max = _compute_relative_densities(stats[rows] @ columns)
        scores[rows] = log_max + np.log(densities.sum(axis=0))
    return scores


def _compute_relative_densities(log_densities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the densities divided by their maximum along axis 0, in place, and that maximum's log."""
    log_max = log_densities.max(axis=0)
    log_densities -= log_max
    return np.exp(
        np.maximum(log_densities, _MIN_RELATIVE_LOG_DENSITY, out=log_densities), out=log_densities
    ), log_max
