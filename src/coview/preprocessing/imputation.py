"""Imputation of missing values from the other values of their row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Self

import numpy as np

from coview.data.blocks import get_observed_row_mask, to_dense
from coview.data.dataset import MultiViewDataset
from coview.data.summary import ColumnSummary
from coview.preprocessing.masking import Blank
from coview.preprocessing.step import MIN_ROWS_TO_ESTIMATE, Step, sample_view_rows
from coview.runtime.array_api import Array, get_namespace, is_tensor
from coview.runtime.array_ops import convert_if_tensor, may_have_nan, replace_nan
from coview.runtime.limits import get_block_row_count

_CANDIDATE_RANKS = (1, 2, 4, 8, 16, 32)
_EM_ITERATIONS = 8
_IMPUTATION_ITERATIONS = 20
_VALIDATION_FRACTION = 0.1
# A higher rank must reduce the squared validation error by this fraction.
_MIN_ERROR_REDUCTION = 0.02
_MIN_NOISE_VARIANCE = 0.01
_EMPTY = np.empty((0, 0))


@dataclass
class Fill(Step, record="fill", fields="mean projection:reading loadings:restoring"):
    """Impute missing values from the rest of their row, by a factor analysis of the view.

    The number of factors minimizes the error on held-out values. If none is better than mean imputation,
    the step does nothing. A row that is entirely NaN stays so.
    """

    mean: np.ndarray = field(default_factory=_EMPTY.copy, kw_only=True, repr=False, compare=False)
    #: `projection` maps centered rows to factors, and `loadings` maps them back.
    projection: np.ndarray = field(default_factory=_EMPTY.copy, kw_only=True, repr=False, compare=False)
    loadings: np.ndarray = field(default_factory=_EMPTY.copy, kw_only=True, repr=False, compare=False)
    takes_tensors = True

    def fit(self, dataset: MultiViewDataset, view: int) -> Self:
        # The EM iterations hold several arrays of the sample's size.
        row_count = get_block_row_count(2 * dataset.column_counts[view])
        rows = to_dense(sample_view_rows(dataset, view, row_count))
        rows = rows[get_observed_row_mask(rows)]
        if len(rows) < MIN_ROWS_TO_ESTIMATE:
            return replace(self, projection=_EMPTY)
        summary = ColumnSummary.from_block(rows.astype(np.float64), 0)
        varies = summary.nonconstant_mask
        stds = np.where(varies, np.sqrt(summary.sum_of_squares / summary.observed_count.clip(1)), 0)
        divisors = np.where(varies, stds, np.inf)
        standardized = (rows - summary.mean) / divisors
        rank = _select_rank(standardized)
        if not rank:
            return replace(self, projection=_EMPTY)
        projection, loadings = _fit_factor_analysis(standardized, rank)
        mean = np.where(summary.observed_count > 0, summary.mean, np.nan)
        return replace(self, mean=mean, projection=projection / divisors[:, None], loadings=loadings * stds)

    def apply(self, rows: Array) -> Array:
        if not self.projection.size or not may_have_nan(rows):
            return rows
        if is_tensor(rows):
            # Selecting the incomplete rows would give a shape that depends on the values.
            return self._impute_rows(rows)
        incomplete = np.isnan(rows).any(axis=1) & get_observed_row_mask(rows)
        imputed = rows.copy()
        imputed[incomplete] = self._impute_rows(rows[incomplete])
        return imputed

    def invert(self, rows: Array) -> Array:
        return rows

    def _impute_rows(self, rows: Array) -> Array:
        xp = get_namespace(rows)
        mean = convert_if_tensor(self.mean, rows)
        estimates = _impute_missing(rows - mean, self.projection, self.loadings) + mean
        missing = xp.isnan(rows)
        return xp.where(missing & xp.any(~missing, axis=1, keepdims=True), estimates, rows)


def insert_imputation_steps(dataset: MultiViewDataset, chains: Sequence[Sequence[Step]]) -> list[list[Step]]:
    """Add `Fill` for each dense view with scattered missing values, before any step that mixes columns."""
    result = [list(chain) for chain in chains]
    for view, chain in enumerate(result):
        if dataset.sources[view].is_sparse or any(isinstance(step, Fill) for step in chain):
            continue
        rows = to_dense(sample_view_rows(dataset, view))
        # A masked sentinel is a missing value too.
        for step in takewhile(lambda step: isinstance(step, Blank), chain):
            rows = step.apply(rows)
        missing = np.isnan(rows)
        if missing[~missing.all(axis=1)][:, ~missing.all(axis=0)].any():
            mixing_indices = [index for index, step in enumerate(chain) if step.sets_scale or step.reach]
            chain.insert(min(mixing_indices, default=len(chain)), Fill())
    return result


def _select_rank(rows: np.ndarray) -> int:
    """Return the number of factors that best imputes held-out values; 0 if the mean is as good."""
    # One draw per observed value: a draw per cell could coincide with missingness simulated from this seed.
    held_out = ~np.isnan(rows)
    held_out[held_out.copy()] = np.random.default_rng(0).random(held_out.sum()) < _VALIDATION_FRACTION
    masked = np.where(held_out, np.nan, rows)
    best_error = np.sum(rows[held_out] ** 2)
    best_rank = 0
    for rank in _CANDIDATE_RANKS:
        if rank >= min(rows.shape[1], len(rows) / 2):
            break
        imputed = _impute_missing(masked, *_fit_factor_analysis(masked, rank))
        error = np.sum((imputed - rows)[held_out] ** 2)
        if error < (1 - _MIN_ERROR_REDUCTION) * best_error:
            best_error = error
            best_rank = rank
        elif rank > 2 * max(best_rank, 1):
            break
    return best_rank


def _impute_missing(rows: Array, projection: np.ndarray, loadings: np.ndarray) -> Array:
    """Alternate between estimating factors and missing values, which converges to the conditional mean."""
    projection = convert_if_tensor(projection, rows)
    loadings = convert_if_tensor(loadings, rows)
    missing = get_namespace(rows).isnan(rows)
    imputed = observed = replace_nan(rows)
    for _ in range(_IMPUTATION_ITERATIONS):
        imputed = observed + (imputed @ projection) @ loadings * missing
    return imputed


def _fit_factor_analysis(rows: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the projection and loadings of standardized rows, by EM from their principal components."""
    observed = ~np.isnan(rows)
    imputed = np.nan_to_num(rows)
    weights = np.random.default_rng(0).standard_normal((rows.shape[1], rank))
    for _ in range(4):
        weights = np.linalg.qr(imputed.T @ (imputed @ weights))[0]
    weights *= (imputed @ weights).std(axis=0)
    noise_variances = (1 - np.sum(weights**2, axis=1)).clip(0.1)
    for _ in range(_EM_ITERATIONS):
        scaled_weights = weights / noise_variances[:, None]
        posterior_covariance = np.linalg.inv(np.eye(rank) + weights.T @ scaled_weights)
        projection = scaled_weights @ posterior_covariance
        loadings = weights.T
        imputed = np.where(observed, rows, imputed @ projection @ loadings)
        factors = imputed @ projection
        weights = imputed.T @ factors @ np.linalg.inv(factors.T @ factors + len(rows) * posterior_covariance)
        squared_errors = np.sum((imputed - factors @ weights.T) ** 2 * observed, axis=0)
        noise_variances = squared_errors / observed.sum(axis=0).clip(1)
        noise_variances += np.sum(weights @ posterior_covariance * weights, axis=1)
        noise_variances = noise_variances.clip(_MIN_NOISE_VARIANCE)
    return projection, loadings
