"""Fitting clones of a model on some of the rows, and reading their scores."""

from copy import copy
from typing import Any

import numpy as np

from coview.checks.lag_padding import remove_padding_effects
from coview.data.dataset import MultiViewDataset
from coview.data.sources import Schema
from coview.data.standardization import standardize_columns
from coview.estimators import get_method
from coview.runtime.limits import TrainingInterrupted
from coview.runtime.progress import set_progress_verbosity


def fit_clone(model: Any, dataset: MultiViewDataset, seed: int) -> Any:
    """A seeded clone without heads, fitted silently in this process on rows that have passed the checks."""
    from sklearn.base import clone

    from coview.estimators.base import FitOptions

    trial = with_imputation(clone(model)).set_params(verbose=False, distributed=False)
    trial.set_params(random_state=seed if trial.random_state is None else trial.random_state)
    if get_method(model).deep:
        trial.set_params(checkpoint_dir=None)
    try:
        with set_progress_verbosity(False):
            return trial._fit_folds(
                trial._split_rows(dataset, FitOptions(is_checked=True, is_scoring_only=True))
            )
    except TrainingInterrupted:
        # A clone of part of the rows must not reach the caller as a model worth keeping.
        raise KeyboardInterrupt from None


def is_deep_model(model: Any, dataset: MultiViewDataset) -> bool:
    return get_method(model).deep or (hasattr(model, "tried_on") and "deep" in model.tried_on(dataset))


def is_supervised(model: Any) -> bool:
    return hasattr(model, "n_components_") and model.fitted_.is_supervised


def require_outcome(model: Any, dataset: MultiViewDataset) -> None:
    if is_supervised(model) and dataset.outcome is None:
        raise ValueError(
            "An outcome supervised this model, so its clones need it too. Give outcome= or --outcome."
        )


def with_imputation(model: Any) -> Any:
    """A copy that imputes missing values, such as those that a data check has masked."""
    return copy(model).set_params(missing="mean" if model.missing == "error" else model.missing)


def align_columns_to_model(dataset: MultiViewDataset, model: Any) -> MultiViewDataset:
    """The dataset with its columns in a fitted model's order."""
    schemas = list(map(Schema, model.view_shapes_, model.view_names_))
    return dataset.align_to_schemas(schemas, get_method(model).title)


def get_component_order(model: Any) -> np.ndarray:
    """A fitted model's components by strength. Those of CorrAE and DistAE come in no order."""
    method = get_method(model)
    if method.canonical or method.one_sided:
        return np.arange(model.n_components_)
    return np.argsort(-model.correlations_)


def transform_view(model: Any, dataset: MultiViewDataset, view: int) -> np.ndarray:
    """One view's features, given the dataset's sequences and covariates."""
    return np.asarray(model.transform(dataset.sources[view], view=view, **get_metadata_kwargs(dataset)))


def get_metadata_kwargs(dataset: MultiViewDataset) -> dict[str, Any]:
    """The `sequences` and `covariates` that a model's methods take for these rows."""
    lengths = np.diff(dataset.sequence_boundaries)
    return {"sequences": np.repeat(np.arange(len(lengths)), lengths), "covariates": dataset.covariates}


def compute_paired_scores(model: Any, dataset: MultiViewDataset) -> list[np.ndarray]:
    """Each view's features; for a model that encodes view 0 alone, its predictions and their targets."""
    if get_method(model).one_sided:
        scores = _compute_prediction_scores(model, dataset)
    else:
        scores = [transform_view(model, dataset, view) for view in range(len(dataset.sources))]
    return remove_padding_effects(scores, model, dataset)


def _compute_prediction_scores(model: Any, dataset: MultiViewDataset) -> list[np.ndarray]:
    from sklearn.utils.extmath import randomized_svd

    metadata = get_metadata_kwargs(dataset)
    by_view = [
        model.predict(dataset.sources[0], target=view, **metadata) for view in range(1, len(dataset.sources))
    ]
    targets = np.hstack(align_columns_to_model(dataset, model).read_rows()[1:])
    predictions = standardize_columns(
        np.hstack([np.reshape(view, (len(dataset), -1)) for view in by_view]), targets
    )
    predictions -= predictions.mean(axis=0)
    # The directions owe nothing to the pairing, so they cannot inflate the correlation.
    rank = min(model.n_components_, *predictions.shape)
    _, singular_values, directions = randomized_svd(predictions, rank, random_state=0)
    basis = np.zeros((predictions.shape[1], model.n_components_))
    basis[:, :rank] = directions.T * (singular_values > 1e-6 * singular_values[0])
    return [predictions @ basis, standardize_columns(targets) @ basis]
