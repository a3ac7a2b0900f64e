"""Stepwise permutation tests and bootstrap confidence intervals of the components."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from coview.data.dataset import MultiViewDataset
from coview.data.standardization import standardize_columns
from coview.evaluation.conclusion import Conclusion
from coview.evaluation.heldout import held_out
from coview.evaluation.heldout_result import HeldOutResult
from coview.evaluation.p_values import (
    ALPHA,
    TOLERANCE,
    compute_held_out_p_values,
    compute_model_p_values,
    compute_stepwise_p_values,
)
from coview.evaluation.resampling import (
    bootstrap_correlations,
    iter_draw_batches,
)

_BOOTSTRAP_DRAWS = 999
# Fitted to simulations: under the null, five folds' intervals must be 1.6 times as wide as the bootstrap's.
# Half of that excess is gone at a correlation of this many standard errors.
_INTERVAL_INFLATION, _HALF_INFLATION_Z_SCORE = 0.5, 5.0
_MAX_PERMUTATIONS = 1_000_000
_MAX_OPERATIONS = 1e14


@dataclass(frozen=True)
class SignificanceResult:
    """Per component, a p-value and an interval for its held-out correlation.

    Attributes:
        p_values: For "this component shares nothing beyond the stronger ones". None is below a stronger
            one's, so they need no further correction for the number of components.
        lower: The intervals' lower bounds.
        upper: The intervals' upper bounds.
        confidence: The intervals' level.
        test: A description of the test.
        heldout: The held-out correlations and their chance level.
    """

    p_values: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    confidence: float
    test: str
    heldout: HeldOutResult

    @property
    def conclusion(self) -> Conclusion | None:
        """Associated, unrelated or ambiguous."""
        return self.heldout.conclusion

    def n_significant(self, alpha: float = ALPHA) -> int:
        """The number of components with a p-value of at most `alpha`."""
        return int(np.sum(self.p_values <= alpha))

    def to_dict(self) -> dict[str, Any]:
        """The results as JSON-serialisable values."""
        lists = {name: getattr(self, name).tolist() for name in ("p_values", "lower", "upper")}
        return self.heldout.to_dict() | lists | {"confidence": self.confidence, "test": self.test}


def significance(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    new_pairs: bool = False,
    groups: ArrayLike | None = None,
    sequences: ArrayLike | None = None,
    covariates: Any = None,
    outcome: Any = None,
    allow: Collection[str] = (),
    n_permutations: int = 999,
    confidence: float = 0.95,
    random_state: int | None = 0,
) -> SignificanceResult:
    """Test each component of any model on held-out pairs, and bound its correlation.

    The test is valid for nonlinear models, more columns than rows, groups, and three or more views.

    Args:
        model: Any coview estimator; it is not changed.
        X: View 0.
        y: View 1, or `coview.Views` of the other views.
        new_pairs: True if the model saw none of these rows or groups. Otherwise it is refitted.
        groups: A label per row. Groups are split, shuffled and resampled as wholes.
        sequences: As in an estimator's `fit`. A sequence stays on one side of every split.
        covariates: As in an estimator's `fit`.
        outcome: As in `held_out`.
        allow: As in `held_out`.
        n_permutations: The smallest possible p-value is 1 / (n_permutations + 1).
        confidence: The level of the bootstrap intervals.
        random_state: Seeds the folds, the permutations and the bootstrap.
    """
    _validate_n_permutations(n_permutations)
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95, not {confidence}.")
    dataset = MultiViewDataset.from_inputs(
        X, y, groups, sequences=sequences, covariates=covariates, outcome=outcome
    )
    heldout = held_out(model, dataset, new_pairs=new_pairs, allow=allow, random_state=random_state)
    lower, upper = compute_confidence_intervals(heldout, confidence)
    test = (
        f"stepwise permutation test on {heldout.n_pairs:,} {'new' if new_pairs else 'cross-validated'} pairs"
    )
    test += f", {n_permutations:,} shuffles"
    if len(set(heldout.layout.group_ids)) < heldout.n_pairs:
        test += " that respect the groups"
    p_values = compute_model_p_values(heldout, model, n_permutations)
    return SignificanceResult(p_values, lower, upper, confidence, test, heldout)


def compute_confidence_intervals(heldout: HeldOutResult, confidence: float) -> tuple[np.ndarray, np.ndarray]:
    """Bounds for the correlations that the scored models would have on new pairs.

    The bootstrap holds the fold models fixed. Under a weak association they fit each other's noise, which
    raises the variance. So each bound uses the standard error that would apply if it were the true value.
    """
    rng = np.random.default_rng(heldout.seed)
    draws = bootstrap_correlations(heldout.score_pairs, heldout.layout, _BOOTSTRAP_DRAWS, rng)
    center, draws = (np.arctanh(r.clip(TOLERANCE - 1, 1 - TOLERANCE)) for r in (heldout.correlations, draws))
    null_draws = heldout.sample_null_correlations(heldout.score_pairs, 99, rng)
    null_std = null_draws.std(axis=0) / heldout.null_inflation + TOLERANCE
    group_count = int(heldout.layout.group_ids.max()) + 1
    degrees_of_freedom = max(group_count - max(heldout.n_folds, 1), 1)
    standard_errors = draws.std(axis=0) * np.sqrt(group_count / max(group_count - 1, 1))
    offsets = np.outer([-1, 1], standard_errors) * scipy.special.stdtrit(
        degrees_of_freedom, (1 + confidence) / 2
    )
    max_inflation = _INTERVAL_INFLATION * (heldout.null_inflation**2 - 1)
    bounds = np.stack([center, center])
    for _ in range(20):
        z_scores = np.tanh(bounds).clip(0) / null_std
        bounds = center + offsets * (1 + max_inflation / (1 + (z_scores / _HALF_INFLATION_Z_SCORE) ** 2))
    return np.tanh(bounds[0]), np.tanh(bounds[1])


def describe_unrelated_views(
    heldout: HeldOutResult, view_names: Sequence[str] | None = None, level: float = ALPHA
) -> list[str]:
    """Of three or more views, a sentence for each that is associated with no other, if any two are."""
    view_count = len(heldout.scores)
    if view_count < 3:
        return []
    associated: set[int] = set()
    for views, result in heldout.by_pair.items():
        # Bonferroni's correction for the other views.
        if compute_held_out_p_values(result, 4999, ordered=False).min() <= level / (view_count - 1):
            associated.update(views)
    condition = " apart from trend and season" if heldout.is_time_series else ""
    return [
        f"{name} is unrelated to the other views{condition}, or its rows are mispaired."
        for view, name in enumerate(view_names or [f"View {view}" for view in range(view_count)])
        if associated and view not in associated
    ]


def permutation_test(
    X: Any,
    y: Any,
    n_components: int | None = None,
    *,
    n_permutations: int = 999,
    random_state: int | None = 0,
) -> np.ndarray:
    """The p-values of textbook CCA's correlations, by the stepwise test of Winkler et al. (2020).

    Step j drops the first j - 1 canonical variates of both views. Its statistic is the largest correlation of
    the rest (Roy's largest root), compared with that of permuted rows. No row is held out and no data check
    runs, so it is for two narrow views of clean, independent rows, where it is the more powerful test.
    Use `significance` for everything else.

    Args:
        X: View 0.
        y: View 1.
        n_components: How many correlations to test; by default all.
        n_permutations: The smallest possible p-value is 1 / (n_permutations + 1).
        random_state: Seeds the permutations.
    """
    _validate_n_permutations(n_permutations)
    dataset = MultiViewDataset.from_inputs(X, y)
    if len(dataset.sources) != 2 or sum(dataset.column_counts) >= len(dataset) - 1:
        raise ValueError(
            "permutation_test needs two views with more rows than columns in all; "
            "use significance(model, X, y), which tests on held-out pairs."
        )
    if len(dataset) * prod(dataset.column_counts) * n_permutations > _MAX_OPERATIONS:
        raise ValueError(
            "These views would take hours to permute; use significance(model, X, y), which samples."
        )
    tables = dataset.read_rows()
    if not all(np.isfinite(table).all() for table in tables):
        raise ValueError('permutation_test needs finite values; use significance with missing="mean".')
    left, right = (scipy.linalg.orth(standardize_columns(table), rcond=1e-7) for table in tables)
    left_rotation, correlations, right_rotation = np.linalg.svd(left.T @ right)
    n_components = len(correlations) if n_components is None else n_components
    if not 1 <= n_components <= len(correlations):
        raise ValueError(f"These views have {len(correlations)} canonical correlations, not {n_components}.")
    narrow, wide = sorted(
        [left @ left_rotation, right @ right_rotation.T], key=lambda variates: variates.shape[1]
    )

    rng = np.random.default_rng(random_state)
    null_draws = np.empty((n_permutations, n_components))
    for draws, count in iter_draw_batches(n_permutations, narrow.size):
        orders = rng.permuted(np.tile(np.arange(len(dataset)), (count, 1)), axis=1)
        cross = wide.T @ narrow.take(orders, axis=0)
        for step in range(n_components):
            block = cross[:, step:, step:]
            null_draws[draws, step] = np.linalg.eigvalsh(block.mT @ block)[:, -1]
    return compute_stepwise_p_values(correlations[:n_components] ** 2, null_draws)


def _validate_n_permutations(n_permutations: int) -> None:
    if not 1 <= n_permutations <= _MAX_PERMUTATIONS:
        raise ValueError(f"n_permutations must be from 1 to {_MAX_PERMUTATIONS:,}, not {n_permutations}.")
