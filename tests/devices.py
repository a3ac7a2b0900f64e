"""Parametrization of a test over the devices of the tensor path."""

import pytest
import torch

_needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
# "cpu:0" computes with PyTorch tensors, whereas "cpu" computes with NumPy.
parametrize_devices = pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=_needs_gpu)])
