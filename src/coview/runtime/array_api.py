"""Dispatch between NumPy arrays and PyTorch tensors, so that each formula is written once.

Importing this module does not import PyTorch: a tensor can only exist if the caller has imported it.
"""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import numpy as np

# A NumPy array, a SciPy sparse array or a PyTorch tensor.
Array: TypeAlias = Any
T = TypeVar("T")

_upload_cache: ContextVar[dict[Hashable, Any] | None] = ContextVar("upload_cache", default=None)


def is_tensor(array: object) -> bool:
    torch = sys.modules.get("torch")
    # Another thread may be partway through importing PyTorch.
    return isinstance(array, getattr(torch, "Tensor", ()))


def get_namespace(*arrays: object) -> Any:
    """Return the array API namespace: PyTorch's if any of `arrays` is a tensor, and `numpy` otherwise."""
    for array in arrays:
        if not isinstance(array, np.ndarray) and is_tensor(array):
            from array_api_compat import array_namespace

            return array_namespace(array)
    return np


def convert_like(values: Any, reference: Array, dtype: Any = None) -> Array:
    """Convert an array or a scalar to the namespace and device of `reference`.

    Floating-point values take the dtype of a floating-point `reference`, unless `dtype` (from the namespace
    of `reference`) is given. Masks and indices keep their dtype. The result may share memory with `values`.

    A scalar becomes a tensor of shape (1,), because the ONNX exporter rounds scalars to float32.
    """
    if not is_tensor(reference):
        values = to_numpy(values)
        if dtype is None and values.dtype.kind == "f" and reference.dtype.kind == "f":
            dtype = reference.dtype
        return values if dtype is None else values.astype(dtype, copy=False)

    def upload() -> Array:
        tensor = _to_tensor(values)
        is_floating = tensor.is_floating_point() and reference.is_floating_point()
        return tensor.to(reference.device, reference.dtype if dtype is None and is_floating else dtype)

    # A CPU tensor shares the array's memory, so caching it would keep temporary arrays alive.
    if isinstance(values, np.ndarray) and reference.device.type != "cpu":
        return get_cached_upload(values, (reference.device, reference.dtype, dtype), upload)
    return upload()


def cast_array(array: Array, dtype: Any) -> Array:
    """Cast an array or a tensor to a NumPy `dtype`, without a copy if it has that dtype already."""
    if is_tensor(array):
        return array.to(getattr(get_namespace(array), np.dtype(dtype).name))
    return array.astype(dtype, copy=False)


@contextmanager
def cache_uploads() -> Iterator[None]:
    """Within the block, `convert_like` uploads each NumPy array once. The arrays must not be modified."""
    if _upload_cache.get() is not None:
        yield
        return
    cache: dict[Hashable, Any] = {}
    token = _upload_cache.set(cache)
    try:
        yield
    finally:
        _upload_cache.reset(token)
        # The eviction callbacks form a reference cycle, which would delay freeing the device's memory.
        cache.clear()


def get_cached_upload(source: object, key: Hashable, upload: Callable[[], T]) -> T:
    """Return `upload()`. Within `cache_uploads`, it is cached under `key` for as long as `source` lives."""
    cache = _upload_cache.get()
    if cache is None:
        return upload()
    cache_key = (id(source), key)
    if cache_key not in cache:
        cache[cache_key] = (upload(), weakref.ref(source, lambda _: cache.pop(cache_key, None)))
    return cache[cache_key][0]


def to_numpy(array: Any) -> Any:
    """Return `array` as a NumPy array in host memory. A SciPy sparse array is returned unchanged."""
    if isinstance(array, np.ndarray) or hasattr(array, "toarray"):
        return array
    return array.numpy(force=True) if is_tensor(array) else np.asarray(array)


def to_device(array: Array, device: str) -> Array:
    """Upload a dense array to a GPU, keeping its dtype. With `device="cpu"`, return `array` unchanged.

    SciPy sparse arrays stay on the host.
    """
    if device == "cpu" or hasattr(array, "toarray"):
        return array
    return _to_tensor(array).to(device)


def _to_tensor(values: Any) -> Any:
    if is_tensor(values):
        return values
    import torch

    array = np.atleast_1d(values.toarray() if hasattr(values, "toarray") else values)
    # PyTorch supports neither read-only memory nor negative strides.
    if not array.flags.writeable or min(array.strides) < 0:
        array = array.copy()
    return torch.from_numpy(array)
