"""The registry of methods and their capabilities. Importing it imports no estimator."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any


@dataclass(frozen=True)
class Method:
    """An entry of `METHODS`, which the commands, `compare`, `select_model` and model files look up.

    Attributes:
        home: The import path of the estimator's class, as "module:Class".
        canonical: It ends in a CCA, so its components are uncorrelated and sorted by correlation.
        linear: Its components are linear in the columns.
        deep: It trains networks, and supports checkpoints and rows with a missing view.
        one_sided: Only view 0 has an encoder.
        power: The `correlation_power` that "auto" resolves to, unless a solver sets it.
        quick: Parameters that reduce its cost when many folds are fitted.
        counted_by: The method that selects its number of components, if it cannot do so itself.
    """

    home: str
    canonical: bool = False
    linear: bool = False
    deep: bool = False
    one_sided: bool = False
    power: float = 0.0
    quick: Mapping[str, Any] = field(default_factory=dict)
    counted_by: str | None = None

    @property
    def title(self) -> str:
        return self.home.partition(":")[2]


#: Keyed by command-line name, in order of increasing complexity.
METHODS = {
    "cca": Method("coview.estimators.linear:LinearCCA", canonical=True, linear=True),
    # The ridge search takes O(rank^3) time in every fold.
    "kcca": Method("coview.estimators.kernel:KernelCCA", canonical=True, quick={"rank": 300}),
    "dcca": Method("coview.estimators.dcca:DCCA", canonical=True, deep=True),
    "dccae": Method("coview.estimators.dcca:DCCAE", canonical=True, deep=True),
    # These distribute the shared signal over all components, so a CCA must estimate its dimension.
    "splitae": Method("coview.estimators.autoencoders:SplitAE", deep=True, one_sided=True, counted_by="dcca"),
    "corrae": Method("coview.estimators.autoencoders:CorrAE", deep=True, counted_by="dcca"),
    "distae": Method("coview.estimators.autoencoders:DistAE", deep=True, counted_by="dcca"),
    "autocca": Method("coview.estimators.auto:AutoCCA", canonical=True, power=2.0),
}


def make_model(method: str, **params: Any) -> Any:
    """Create the estimator of a method in `METHODS`, with the given parameters."""
    if method not in METHODS:
        raise ValueError(f"Unknown method {method!r}. Choose from {', '.join(METHODS)}.")
    model = resolve_name(METHODS[method].home)()
    supported = model.get_params(deep=False)
    for name in params:
        if name not in supported:
            title = METHODS[method].title
            raise ValueError(f"{title} has no parameter {name!r}. It has: {', '.join(supported)}.")
    return model.set_params(**params)


def get_method(model: Any) -> Method:
    """Return the entry of an estimator's class or its nearest registered base class, else a default entry."""
    if isinstance(name := getattr(model, "method_name", None), str):
        return METHODS[name]
    paths = [f"{cls.__module__}:{cls.__name__}" for cls in type(model).__mro__]
    entries = {entry.home: entry for entry in METHODS.values()}
    return next((entries[path] for path in paths if path in entries), Method(paths[0]))
