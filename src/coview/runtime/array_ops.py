"""Operations for formulas that must be fast on NumPy arrays and traceable on PyTorch tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from coview.runtime.array_api import Array, convert_like, get_namespace, is_tensor, to_numpy

_tracing = ContextVar("tracing", default=False)


@contextmanager
def enable_tracing() -> Iterator[None]:
    """Declare that tensors are symbolic: code must not branch on their values or their row count."""
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


def is_tracing() -> bool:
    return _tracing.get()


def convert_if_tensor(values: Any, reference: Array) -> Array:
    """`convert_like` for a tensor `reference`. Otherwise `values` keeps its dtype, and NumPy promotes."""
    return convert_like(values, reference) if is_tensor(reference) else values


def call_on_host(function: Callable[..., Array], rows: Array, *arguments: Any) -> Array:
    """Call a NumPy-only function, and return its result on the device of `rows`."""
    return convert_if_tensor(function(to_numpy(rows), *arguments), rows)


def apply_in_place(function: Callable[..., Array], values: Array, *arguments: Any) -> Array:
    """Apply a ufunc, overwriting a NumPy array. Tensors are not overwritten: autograd rejects `out=`."""
    return function(values, *arguments) if is_tensor(values) else function(values, *arguments, out=values)


def may_have_nan(values: Array) -> bool:
    """Always true for a tensor, whose values cannot be read without synchronizing or ending a trace."""
    return is_tensor(values) or bool(values.size and np.isnan(values.min()))


def replace_nan(values: Array, replacement: Any = 0.0) -> Array:
    """Replace NaN. The result may be `values` itself, so it must not be modified."""
    if not may_have_nan(values):
        return values
    xp = get_namespace(values)
    return xp.where(xp.isnan(values), replacement, values)


def map_row_batches(function: Callable[[Array], Array], rows: Array, batch_size: int) -> Array:
    """Apply `function` to at most `batch_size` rows at a time, and concatenate the results."""
    if is_tracing() or rows.shape[0] <= batch_size:
        return function(rows)
    results = [function(rows[start : start + batch_size]) for start in range(0, rows.shape[0], batch_size)]
    return get_namespace(results[0]).concat(results)
