"""A scorer for scikit-learn's searches."""

from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest


def information_scorer(
    model: Any, X: Any, y: Any = None, *, sequences: Any = None, covariates: Any = None
) -> float:
    """Held-out bits, as in `GridSearchCV(model, grid, scoring=information_scorer)`; also of a `Pipeline`.

    Unlike `score`, it does not favour more components or functions of strong ones. With scikit-learn's
    metadata routing enabled, it requests `sequences` and `covariates`.
    """
    while isinstance(model, Pipeline):
        if len(model) > 1:
            X = model[:-1].transform(X)
        model = model[-1]
    return float(model.information(X, y, sequences=sequences, covariates=covariates))


def _get_metadata_routing() -> MetadataRequest:
    request = MetadataRequest(owner="information_scorer")
    for name in ("sequences", "covariates"):
        request.score.add_request(param=name, alias=True)
    return request


information_scorer.get_metadata_routing = _get_metadata_routing  # type: ignore[attr-defined]
