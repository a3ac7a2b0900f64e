"""Conformal prediction intervals, in the units of the target view."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from coview.runtime.array_api import Array, convert_like, get_namespace
from coview.serialization.records import Serializable

# Error quantiles are stored at these levels, and interpolated between them.
_MISCOVERAGE_LEVELS = np.array(
    [1, 0.8, 0.6, 0.5, 0.4, 0.3, 0.25, 0.2, 0.15, 0.1, 0.075, 0.05, 0.03, 0.02, 0.01, 0.005, 0.002]
)


@dataclass
class ConformalIntervals(
    Serializable,
    record="margins",
    fields="error_quantiles:errors pseudocounts:knees has_negatives:signed n_pairs",
):
    """Quantiles of each column's out-of-fold absolute errors, in x or in log(1 + x / pseudocount)."""

    error_quantiles: np.ndarray
    #: 0 for a column on the linear scale.
    pseudocounts: np.ndarray
    has_negatives: np.ndarray
    n_pairs: int

    @classmethod
    def fit(cls, predictions: np.ndarray, targets: np.ndarray) -> "ConformalIntervals":
        """A non-negative column gets the log scale if that makes its 90% intervals 5% narrower."""
        has_negatives = np.any(targets < 0, axis=0)
        positive_means = np.nansum(targets, axis=0) / (targets > 0).sum(axis=0).clip(1)

        def fit_scale(pseudocounts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            errors = _apply_log_scale(targets, pseudocounts) - _apply_log_scale(predictions, pseudocounts)
            quantiles = _compute_conformal_quantiles(np.abs(errors))
            intervals = cls(quantiles, pseudocounts, has_negatives, len(targets))
            lower, upper = intervals._compute_bounds(predictions, 0.9)
            return quantiles, np.nansum(upper - lower, axis=0)

        pseudocounts = np.where(has_negatives, 0, positive_means / 10)
        linear_quantiles, linear_width = fit_scale(np.zeros_like(pseudocounts))
        log_quantiles, log_width = fit_scale(pseudocounts)
        use_log = log_width < 0.95 * linear_width
        quantiles = np.where(use_log, log_quantiles, linear_quantiles)
        return cls(quantiles, np.where(use_log, pseudocounts, 0), has_negatives, len(targets))

    def __call__(self, predictions: Array, coverage: float) -> Array:
        """Return the lower and upper bounds, shaped (2, rows, columns)."""
        min_miscoverage = max(1 / (self.n_pairs + 1), _MISCOVERAGE_LEVELS[-1])
        if 1 - coverage < min_miscoverage - 1e-12:
            raise ValueError(
                f"This model was calibrated on {self.n_pairs:,} held-out pairs, which support a coverage of "
                f"at most {1 - ceil(min_miscoverage * 1000) / 1000:g}; got {coverage}."
            )
        return self._compute_bounds(predictions, coverage)

    def _compute_bounds(self, predictions: Array, coverage: float) -> Array:
        xp = get_namespace(predictions)
        position = np.interp(coverage, 1 - _MISCOVERAGE_LEVELS, np.arange(len(_MISCOVERAGE_LEVELS)))
        centers = _apply_log_scale(predictions, self.pseudocounts)
        errors = convert_like(_interpolate_rows(self.error_quantiles, np.array([[position]])), centers)
        bounds = xp.stack([centers - errors, centers + errors])
        log_columns = np.flatnonzero(self.pseudocounts > 0)
        pseudocounts = convert_like(self.pseudocounts[log_columns], bounds)
        bounds[..., log_columns] = xp.expm1(bounds[..., log_columns].clip(0, 300)) * pseudocounts
        return xp.where(convert_like(self.has_negatives, bounds), bounds, bounds.clip(min=0))


def _apply_log_scale(values: Array, pseudocounts: np.ndarray) -> Array:
    xp = get_namespace(values)
    scaled = xp.astype(values, xp.float64)
    log_columns = np.flatnonzero(pseudocounts > 0)
    divisors = convert_like(pseudocounts[log_columns], scaled)
    scaled[:, log_columns] = xp.log1p(scaled[:, log_columns].clip(min=0) / divisors)
    return scaled


def _compute_conformal_quantiles(errors: np.ndarray) -> np.ndarray:
    """The rank of a new error among n observed ones is uniform on n + 1 values. NaN is ignored."""
    counts = np.sum(~np.isnan(errors), axis=0)
    positions = (1 - _MISCOVERAGE_LEVELS)[:, None] * (counts + 1) - 1
    return _interpolate_rows(np.sort(errors, axis=0), positions.clip(0, np.maximum(counts - 1, 0)))


def _interpolate_rows(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Read each column of `table` at fractional row indices."""
    lower = np.take_along_axis(table, np.floor(positions).astype(np.intp), axis=0)
    upper = np.take_along_axis(table, np.ceil(positions).astype(np.intp), axis=0)
    return lower + (upper - lower) * (positions % 1)
