"""Selection of the CPU or a GPU, and the GPU's floating-point precision."""

import ctypes
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

# Importing PyTorch and starting CUDA take longer than smaller jobs do on the CPU.
_MIN_GPU_OPERATIONS = 1e12


def resolve_device(device: Any, operations: float = math.inf) -> str:
    """Resolve "auto" to CUDA if it is available and `operations` justify its start-up time."""
    if device == "cpu" or (device == "auto" and (operations < _MIN_GPU_OPERATIONS or not _has_gpu_driver())):
        return "cpu"
    import torch

    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    device_type = str(device).partition(":")[0]
    if device_type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N'; got {device!r}.")
    if device_type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={device!r} was requested, but PyTorch finds no GPU. Use device='cpu'.")
    return str(device)


@cache
def _has_gpu_driver() -> bool:
    """Avoids importing PyTorch, which takes seconds. Its ROCm builds expose AMD GPUs as CUDA devices."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        from importlib.metadata import version

        return "rocm" in version("torch")
    return True


@contextmanager
def disable_tf32(device: Any) -> Iterator[None]:
    """By default, convolutions on a GPU round float32 to 10 bits."""
    if not str(device).startswith("cuda"):
        yield
        return
    import torch

    convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous_precision
