"""Model selection: choosing the method and the number of components, and scoring the choice on other rows."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from coview.checks.runner import DataChecks
from coview.data.dataset import MultiViewDataset
from coview.estimators import METHODS, make_model
from coview.evaluation.conclusion import DEPENDENCE_CHECKS, Conclusion
from coview.evaluation.heldout import MAX_REFIT_PAIRS
from coview.evaluation.heldout_result import HeldOutResult
from coview.evaluation.model_selector import (
    COMPONENT_COUNTS,
    LINEAR_COMPONENT_COUNTS,
    ModelSelector,
    ProgressCallback,
    Trial,
    count_significant_components,
    filter_supported_params,
)
from coview.evaluation.outer_folds import OuterFolds, get_split_failure_reason
from coview.evaluation.p_values import ALPHA, compute_held_out_p_values, with_conclusion
from coview.evaluation.significance import describe_unrelated_views
from coview.runtime.parameters import is_auto
from coview.runtime.progress import set_progress_verbosity


@dataclass(frozen=True)
class SelectionResult:
    """The selected model, fitted on all rows, and the evidence for it.

    Attributes:
        model: The fitted estimator.
        method: Its short name, such as "cca".
        heldout: The held-out correlations of its fold models; None if there are too few rows.
        trials: Every method that was tried, simplest first.
        notes: Sentences that the user should read.
    """

    model: Any
    method: str
    heldout: HeldOutResult | None
    trials: tuple[Trial, ...]
    notes: tuple[str, ...]

    @property
    def conclusion(self) -> Conclusion | None:
        """Associated, unrelated or ambiguous; None if no rows could be held out."""
        return None if self.heldout is None else self.heldout.conclusion

    def to_dict(self) -> dict[str, Any]:
        """The result without the model, ready for JSON."""
        return {
            "method": self.method,
            "n_components": int(self.model.n_components_),
            "heldout": None if self.heldout is None else self.heldout.to_dict(),
            "trials": [asdict(trial) for trial in self.trials],
            "notes": list(self.notes),
        }


def select_model(
    X: Any,
    y: Any = None,
    *,
    method: str = "auto",
    n_components: int | Literal["auto"] = "auto",
    params: Mapping[str, Any] | None = None,
    groups: ArrayLike | None = None,
    sequences: ArrayLike | None = None,
    covariates: Any = None,
    outcome: Any = None,
    allow: Collection[str] = (),
    random_state: int | None = 0,
    progress: ProgressCallback | None = None,
) -> SelectionResult:
    """Choose a method and a number of components by cross-validation, then fit that model on all rows.

    The held-out scores come from nested cross-validation, on a sample of at most 12,500 rows. Where that
    has several folds, `KernelCCA` is scored at rank 300 unless `params` sets one.

    Args:
        X: View 0.
        y: View 1, or `coview.Views` of the other views.
        method: A name from `coview.estimators.METHODS`, or "auto": an `AutoCCA`, or a plain `LinearCCA`
            unless nonlinear base models improve the validation score significantly.
        n_components: A number, or "auto" for the leading components that pass the permutation test at 5%.
        params: Parameters for the estimator. With method "auto", a `reg` or a parameter that `AutoCCA` lacks
            selects the simplest method that has it. `preprocess` and `missing` are "auto" unless they are
            given or `reg` is 0.
        groups: A label per row. A group stays on one side of every split.
        sequences: As in an estimator's `fit`. A sequence stays on one side of every split.
        covariates: As in an estimator's `fit`.
        outcome: As in an estimator's `fit`.
        allow: As in `held_out`.
        random_state: Seeds the test folds, and the estimator unless `params` does.
        progress: Called with a line of text before each stage.
    """
    params = with_default_preprocessing({"random_state": random_state, **(params or {})})
    n_components = params.pop("n_components", n_components)
    dataset = MultiViewDataset.from_inputs(
        X, y, groups, sequences=sequences, covariates=covariates, outcome=outcome
    )
    methods = _get_candidate_methods(params) if method == "auto" else [method]
    # Unknown names are refused before any work is done.
    make_model(methods[-1], **params)

    count = None if is_auto(n_components) else int(n_components)
    report_progress = progress or str

    def make_selector(allow: Collection[str]) -> ModelSelector:
        rng = np.random.default_rng(random_state)
        checks = DataChecks.from_dataset(dataset, MAX_REFIT_PAIRS, rng, params, allow)
        outer_folds = None
        if not get_split_failure_reason(checks.sample):
            outer_folds = OuterFolds.from_dataset(checks.sample, rng, for_selection=True)
        return ModelSelector(
            checks, checks.get_training_dataset(), outer_folds, count, params, report_progress
        )

    def evaluate_as_independent() -> HeldOutResult | None:
        report_progress("Testing again with the rows taken as independent")
        return make_selector([*selector.checks.allow, *DEPENDENCE_CHECKS]).score_methods(methods)

    selector = make_selector(allow)
    with set_progress_verbosity(bool(progress) and params.get("verbose", "auto")):
        selected = None
        if methods == ["autocca"] or ("autocca" in methods and selector.outer_folds):
            selected = selector.fit_ensemble(is_optional=len(methods) > 1)
        model, heldout = selected or selector.fit_method(methods[0])
        if heldout is not None:
            heldout = with_conclusion(heldout, None, selector.checks.dependence, evaluate_as_independent)
    method = "autocca" if selected else methods[0]
    trials = {
        name: selector.trials.get(name, Trial(name, None, 0.0, "beaten by autocca")) for name in methods
    }
    notes = [*selector.checks.notes, *selector.notes]
    if heldout is None:
        notes.append(
            get_split_failure_reason(selector.checks.sample)
            or f"No pairs could be held out. With part of the rows, {method} {trials[method].verdict}"
        )
    else:
        notes += _build_notes(heldout, model.n_components_, len(dataset), count is None)
        notes += describe_unrelated_views(heldout, dataset.view_names)
        heldout = heldout.select_components(slice(model.n_components_))
    tried = [trial for name, trial in trials.items() if selector.outer_folds or name == method]
    return SelectionResult(model, method, heldout, tuple(tried), tuple(notes))


def with_default_preprocessing(params: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters, with `preprocess` and `missing` at "auto" unless given or CCA is the textbook's."""
    if np.all(np.array(params.get("reg"), object) == 0):
        return {"preprocess": None, "missing": "mean", **params}
    return {"preprocess": "auto", "missing": "auto", **params}


def _get_candidate_methods(params: Mapping[str, Any]) -> list[str]:
    def supports_all(method: str) -> bool:
        return len(filter_supported_params(method, params)) == len(params)

    if supports_all("autocca") and is_auto(params.get("reg", "auto")):
        return ["cca", "autocca"]
    if simplest := next(filter(supports_all, METHODS), None):
        return [simplest]
    unknown = set(params).difference(*(filter_supported_params(method, params) for method in METHODS))
    names = ", ".join(sorted(unknown or set(params) - set(filter_supported_params("cca", params))))
    raise ValueError(f"No method takes {names}{'' if unknown else ' together'}; check the parameters' names.")


def _build_notes(heldout: HeldOutResult, kept_count: int, pair_count: int, is_count_auto: bool) -> list[str]:
    notes = []
    significant_count = count_significant_components(heldout)
    if heldout.conclusion and not significant_count:
        suffix = (
            " One component is kept so that there is a model, but do not rely on it."
            if kept_count == 1
            else ""
        )
        notes.append(heldout.conclusion.message + suffix)
    elif significant_count < kept_count and not is_count_auto:
        notes.append(f"Held-out pairs support {significant_count} of the {kept_count} components.")
    elif is_count_auto and significant_count == len(heldout.correlations) in (
        COMPONENT_COUNTS[-1],
        LINEAR_COMPONENT_COUNTS[-1],
    ):
        notes.append(
            f"All {significant_count} tested components are significant; ask for a number to get more."
        )
    insignificant = np.flatnonzero(compute_held_out_p_values(heldout)[:significant_count] > ALPHA)
    if len(insignificant):
        cause = "time" if heldout.is_time_series else "the outcome"
        numbers = ", ".join(map(str, insignificant + 1))
        notes.append(
            f"Component(s) {numbers} may only follow {cause}: they are not significant, but later ones are."
        )
    if heldout.n_training_pairs < pair_count / 2:
        notes.append(
            f"The held-out scores are of fits on {heldout.n_training_pairs:,} of the {pair_count:,} pairs, "
            "so the final model is likely to do better."
        )
    if heldout.from_predictions:
        notes.append("SplitAE encodes view 0 only: these correlations are of its predictions with the truth.")
    return notes
