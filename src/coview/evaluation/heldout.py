"""Correlations on pairs that a model has not seen."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from coview.checks import parse_allowed_checks
from coview.checks.runner import DataChecks
from coview.data.dataset import MultiViewDataset
from coview.estimators import get_method
from coview.evaluation.conclusion import DEPENDENCE_CHECKS
from coview.evaluation.heldout_result import HeldOutResult
from coview.evaluation.model_utils import (
    align_columns_to_model,
    compute_paired_scores,
    is_supervised,
    require_outcome,
    with_imputation,
)
from coview.evaluation.outer_folds import MIN_FOLD_SIZE, OuterFolds
from coview.evaluation.p_values import with_conclusion
from coview.runtime.limits import MAX_SCORED_ROWS

MAX_REFIT_PAIRS = 12_500


def held_out(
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
    random_state: int | None = 0,
) -> HeldOutResult:
    """The correlations of `model` on unseen pairs, their permutation null, and the conclusion.

    Args:
        model: Any coview estimator. It is not changed, and needs to be fitted only for `new_pairs`.
        X: View 0.
        y: View 1, or `coview.Views` of the other views.
        new_pairs: True if the model saw none of these rows or groups: it is then scored itself, on at most
            10,000 of them. Otherwise clones are cross-validated on at most 12,500, which suits any rows.
        groups: A label per row. A group stays on one side of every split and is permuted as a whole.
        sequences: As in an estimator's `fit`. A sequence stays on one side of every split.
        covariates: As in an estimator's `fit`.
        outcome: As in an estimator's `fit`. Clones of a model that had one need it too.
        allow: Data checks to disable, such as "series"; see `coview.checks.CHECK_NAMES`.
        random_state: Seeds the samples, the folds and the permutations.
    """
    dataset = MultiViewDataset.from_inputs(
        X, y, groups, sequences=sequences, covariates=covariates, outcome=outcome
    )
    if new_pairs:
        if len(dataset) < MIN_FOLD_SIZE:
            raise ValueError(f"A correlation needs at least {MIN_FOLD_SIZE} pairs; there are {len(dataset)}.")
        dataset = align_columns_to_model(dataset, model)
    else:
        require_outcome(model, dataset)
        dataset = replace(dataset, original_row_count=getattr(model, "n_samples_", None))

    def evaluate_model(allow: Collection[str]) -> tuple[HeldOutResult, str | None]:
        rng = np.random.default_rng(random_state)
        max_rows = MAX_SCORED_ROWS if new_pairs else MAX_REFIT_PAIRS
        checks = DataChecks.from_dataset(dataset, max_rows, rng, model.get_params(deep=False), allow)
        if new_pairs:
            result = _score_new_pairs(model, checks.sample, int(rng.integers(2**31)))
        else:
            result, _ = OuterFolds.from_dataset(checks.sample, rng).cross_validate(model)
        return replace(result, notes=tuple(checks.notes)), checks.dependence

    result, dependence = evaluate_model(allow)
    independent_allow = [*parse_allowed_checks(allow), *DEPENDENCE_CHECKS]
    return with_conclusion(result, model, dependence, lambda: evaluate_model(independent_allow)[0])


def _score_new_pairs(model: Any, sample: MultiViewDataset, seed: int) -> HeldOutResult:
    scores = compute_paired_scores(with_imputation(model), sample)
    result = HeldOutResult.from_scores(sample, scores, model.n_samples_, seed)
    return replace(result, from_predictions=get_method(model).one_sided, is_supervised=is_supervised(model))
