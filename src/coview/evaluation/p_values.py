"""Stepwise permutation p-values of held-out components, and the conclusion that follows from them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from coview.data.standardization import standardize_columns
from coview.evaluation.conclusion import Conclusion
from coview.evaluation.heldout_result import HeldOutResult
from coview.evaluation.model_utils import get_component_order
from coview.evaluation.resampling import ScorePair, compute_mean_correlations

ALPHA = 0.05
#: A permutation that reproduces the observed value must count as reaching it, whatever the rounding.
TOLERANCE = 1e-9


def with_conclusion(
    heldout: HeldOutResult,
    model: Any,
    dependence: str | None,
    evaluate_as_independent: Callable[[], HeldOutResult | None],
) -> HeldOutResult:
    """The result with its conclusion, which is also its last note unless the views are associated.

    `dependence` is that of `DataChecks`. If it is set and no component is significant, a second evaluation
    with independent rows separates ambiguous from unrelated.
    """
    correlation = float(heldout.correlations.max())
    conclusion = Conclusion("associated", correlation)
    if compute_model_p_values(heldout, model).min() <= ALPHA:
        return replace(heldout, conclusion=conclusion)
    conclusion = replace(conclusion, status="unrelated")
    independent = evaluate_as_independent() if dependence else None
    if independent is not None and compute_model_p_values(independent, model).min() <= ALPHA:
        conclusion = Conclusion("ambiguous", correlation, float(independent.correlations.max()), dependence)
    return replace(heldout, conclusion=conclusion, notes=(*heldout.notes, conclusion.message))


def compute_model_p_values(heldout: HeldOutResult, model: Any, n_permutations: int = 999) -> np.ndarray:
    """`compute_held_out_p_values`, in the order of strength if `model` has the same components."""
    if getattr(model, "n_components_", None) != len(heldout.correlations):
        return compute_held_out_p_values(heldout, n_permutations)
    order = get_component_order(model)
    return compute_held_out_p_values(heldout.select_components(order), n_permutations)[np.argsort(order)]


def compute_held_out_p_values(
    heldout: HeldOutResult, n_permutations: int = 999, *, ordered: bool = True
) -> np.ndarray:
    """The stepwise p-value of each held-out component.

    A fitted component is never exactly uncorrelated with the stronger ones, so its correlation is positive
    even if nothing more is shared. The test is therefore of the part that they do not explain.

    The leading components of a series may be trends, and supervised ones may follow the outcome by chance.
    These, and components that are not `ordered`, are tested strongest first with Holm's correction.
    """
    if heldout.is_time_series or heldout.is_supervised or not ordered:
        order = np.argsort(-heldout.correlations)
        p_values = _compute_ordered_p_values(heldout.select_components(order), n_permutations)
        corrected = (p_values * np.arange(len(order), 0, -1)).clip(0, 1)
        return np.maximum.accumulate(corrected)[np.argsort(order)]
    if n_permutations not in heldout.p_value_cache:
        heldout.p_value_cache[n_permutations] = _compute_ordered_p_values(heldout, n_permutations)
    return heldout.p_value_cache[n_permutations].copy()


def _compute_ordered_p_values(heldout: HeldOutResult, n_permutations: int) -> np.ndarray:
    folds = [heldout.layout.fold_ids == fold for fold in np.unique(heldout.layout.fold_ids)]
    pairs = []
    for left, right in heldout.score_pairs:
        lefts, rights = zip(*(_deflate_components(left[fold], right[fold]) for fold in folds), strict=True)
        pairs.append((np.vstack(lefts), np.vstack(rights)))
    null_draws = heldout.sample_null_correlations(pairs, n_permutations, np.random.default_rng(heldout.seed))
    # Each earlier component takes a degree of freedom from each fold, which a permutation would restore.
    # The null variance is 1 over the degrees of freedom, with or without groups.
    variance = len(pairs) * np.mean(null_draws**2, axis=0) / heldout.null_inflation**2
    remaining_fraction = (1 - np.arange(len(variance)) * len(folds) * variance).clip(0)
    return compute_stepwise_p_values(
        compute_mean_correlations(pairs) * np.sqrt(remaining_fraction), null_draws
    )


def _deflate_components(left: np.ndarray, right: np.ndarray) -> ScorePair:
    """Each component minus the combination of earlier ones that leaves it uncorrelated with the other view's.

    The two residuals' covariance is a Schur complement of the cross-covariance, which is zero exactly
    when the component does not raise that matrix's rank.
    """
    left, right = left.copy(), right.copy()
    for step in range(left.shape[1] - 1):
        a, b = left[:, step], right[:, step]
        if abs(product := a @ b) > TOLERANCE * len(a):
            left[:, step + 1 :] -= np.outer(a, b @ left[:, step + 1 :] / product)
            right[:, step + 1 :] -= np.outer(b, a @ right[:, step + 1 :] / product)
    # A component that repeats earlier ones leaves only rounding errors, which must not be scaled up.
    left, right = (standardize_columns(view) * (view.std(axis=0) > 1e-5) for view in (left, right))
    return left, right


def compute_stepwise_p_values(observed: np.ndarray, null_draws: np.ndarray) -> np.ndarray:
    exceedance_counts = np.sum(null_draws >= observed - TOLERANCE, axis=0)
    # A component is significant only if all earlier ones are, which controls the family-wise error rate.
    return np.maximum.accumulate((1 + exceedance_counts) / (1 + len(null_draws)))
