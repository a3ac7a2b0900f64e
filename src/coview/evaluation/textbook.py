"""Classical CCA: Wilks' lambda, Rao's F test, structure correlations and redundancy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from coview.data.dataset import MultiViewDataset
from coview.data.standardization import standardize_columns
from coview.estimators import make_model
from coview.runtime.parameters import UpperBound


@dataclass(frozen=True)
class Textbook:
    """CCA without a ridge. Test j asks whether correlation j and all later ones are zero.

    Attributes:
        correlations: All canonical correlations.
        wilks_lambda: Per test.
        f_values: Rao's approximation.
        numerator_df: Its numerator degrees of freedom.
        denominator_df: Its denominator degrees of freedom.
        p_values: They assume independent rows and a roughly normal view.
        structure: Per view, (columns, components): the columns' correlations with their own view's variates.
        cross_structure: The same with the other view's variates.
        variance_explained: (views, components): the mean of the squared `structure`.
        redundancy: (views, components): the fraction of a view's variance that the other's variate explains.
        model: The fitted `LinearCCA`.
    """

    correlations: np.ndarray
    wilks_lambda: np.ndarray
    f_values: np.ndarray
    numerator_df: np.ndarray
    denominator_df: np.ndarray
    p_values: np.ndarray
    structure: list[np.ndarray]
    cross_structure: list[np.ndarray]
    variance_explained: np.ndarray
    redundancy: np.ndarray
    model: Any


def textbook_cca(X: Any, y: Any = None) -> Textbook:
    """Wilks' lambda, F and p for each component, structure correlations and redundancy.

    It uses no cross-validation and no data checks, so it suits two narrow views of clean, independent rows.
    Use `significance` for anything else.
    """
    dataset = MultiViewDataset.from_inputs(X, y)
    if len(dataset.sources) != 2:
        raise ValueError(f"Textbook CCA takes two views; got {len(dataset.sources)}.")
    max_components = UpperBound(min(*dataset.column_counts, len(dataset) - 1))
    model = make_model("cca", n_components=max_components, reg=0).fit(dataset)
    correlations = model.correlations_
    # Collinear columns add no degrees of freedom.
    ranks = [
        scipy.linalg.orth(standardize_columns(view), rcond=1e-7).shape[1]
        for view in dataset.subsample_rows(20_000).read_rows()
    ]
    p, q = (np.maximum(rank - np.arange(len(correlations)), 1) for rank in ranks)
    wilks_lambda = np.cumprod((1 - correlations**2)[::-1].clip(1e-300))[::-1]
    root = np.sqrt(np.divide(p**2 * q**2 - 4, p**2 + q**2 - 5, out=np.ones(len(p)), where=p**2 + q**2 > 5))
    numerator_df = p * q
    denominator_df = (len(dataset) - 1.5 - sum(ranks) / 2) * root - p * q / 2 + 1
    with np.errstate(divide="ignore"):
        f_values = (wilks_lambda ** (-1 / root) - 1) * denominator_df / numerator_df
    return Textbook(
        correlations,
        wilks_lambda,
        f_values,
        numerator_df,
        denominator_df,
        scipy.special.fdtrc(numerator_df, denominator_df, f_values),
        [model.column_loadings(view) for view in (0, 1)],
        [model.column_loadings(view, 1 - view) for view in (0, 1)],
        model.variance_explained_,
        model.variance_explained_ * correlations**2,
        model,
    )


def run_classical_tests(model: Any, dataset: MultiViewDataset, heldout: Any) -> Textbook | str | None:
    """The classical tests of a fitted `LinearCCA`, or the reason why they do not apply; None for 3+ views."""
    if any(model.reg_):
        ridges = ", ".join(f"{ridge:.3g}" for ridge in model.reg_)
        return f"Ridges of {ridges} were used, so the results differ from classical CCA (--set reg=0)."
    if model.n_views_ > 2:
        return None
    is_dependent = dataset.groups is not None
    if heldout is not None:
        is_dependent |= heldout.is_time_series or heldout.layout.group_ids.max() + 1 < heldout.n_pairs
    is_modified = any(model.preprocess_) or model.n_samples_ != len(dataset) or model.confounds is not None
    if is_dependent or is_modified or dataset.outcome is not None or model.n_nonzero is not None:
        return "The classical tests are left out: they require independent rows and unmodified CCA."
    try:
        return textbook_cca(dataset)
    except ValueError:
        return "The classical tests are left out: they require rows without missing values."
