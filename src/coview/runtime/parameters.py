"""Validation of parameter values, with errors that state the bound."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


class UpperBound(int):
    """A component count that is lowered, without an error, if the data supports fewer."""


def validate_n_components(requested: int, maximum: int, reason: str) -> int:
    """Return the component count, given that `reason` limits it to `maximum`."""
    if requested <= maximum:
        return requested
    if isinstance(requested, UpperBound) and maximum > 0:
        return UpperBound(maximum)
    raise ValueError(f"n_components={requested} is too large: {reason}. Use n_components <= {maximum}.")


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def validate_choice(name: str, value: Any, options: Collection[Any]) -> Any:
    """Return `value`, which must be one of `options`."""
    if not (isinstance(value, str | bool | np.bool_) and value in options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}.")
    return value


def validate_float(
    name: str, value: Any, *, auto: Any = ..., positive: bool = False, upper_bound: float = math.inf
) -> float:
    """Return `value` as a non-negative float. If `auto` is given, it is returned for "auto"."""
    if auto is not ... and is_auto(value):
        return auto
    if not isinstance(value, Real) or not 0 <= float(value) < upper_bound or (positive and value == 0):
        bounds = "above 0" if positive else "of at least 0"
        if upper_bound < math.inf:
            bounds += f" and below {upper_bound}"
        raise ValueError(f"{name} must be a number {bounds}{_format_auto_hint(auto)}; got {value!r}.")
    return float(value)


def validate_int(name: str, value: Any, *, auto: Any = ..., minimum: int = 1) -> int:
    """Return `value` as an integer. If `auto` is given, it is returned for "auto"."""
    if auto is not ... and is_auto(value):
        return auto
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(
            f"{name} must be an integer of at least {minimum}{_format_auto_hint(auto)}; got {value!r}."
        )
    return value if isinstance(value, UpperBound) else int(value)


def broadcast_per_view(name: str, value: Any, n_views: int) -> list[Any]:
    """Return one value per view, from a single value or a sequence."""
    if not isinstance(value, list | tuple | np.ndarray):
        return [value] * n_views
    if len(value) != n_views:
        raise ValueError(
            f"{name} must be one value, or one for each of the {n_views} views; got {len(value)}."
        )
    return list(value)


def validate_ridges(reg: Any, n_views: int) -> list[float | None]:
    """Return each view's ridge, or `None` where `reg` is "auto"."""
    return [validate_float("reg", value, auto=None) for value in broadcast_per_view("reg", reg, n_views)]


def resolve_seed(random_state: Any) -> int:
    """Return a seed for a scikit-learn `random_state`. `None` does not use NumPy's global generator."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    return validate_int("random_state", random_state, minimum=0)


def _format_auto_hint(auto: Any) -> str:
    return "" if auto is ... else ", or 'auto'"
