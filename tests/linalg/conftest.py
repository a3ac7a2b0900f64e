from dataclasses import dataclass

import numpy as np
import pytest
import torch

from coview.linalg.moments import Moments

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@dataclass
class Backend:
    """Converts test data to NumPy arrays, or to tensors on a device."""

    name: str

    def convert(self, array):
        return array if self.name == "numpy" else torch.tensor(np.ascontiguousarray(array), device=self.name)

    def compute_moments(self, views):
        return Moments.from_views([self.convert(view) for view in views])

    def to_numpy(self, result):
        """Also asserts that `result` has stayed in this backend."""
        if self.name == "numpy":
            assert isinstance(result, np.ndarray)
            return result
        assert result.device.type == self.name
        return result.cpu().numpy()


@pytest.fixture(scope="session", params=["numpy", "cpu", CUDA])
def backend(request):
    return Backend(request.param)


@pytest.fixture(params=["cpu", "cpu:0", CUDA])
def device(request):
    """A `device` parameter. "cpu:0" takes the code path of a GPU."""
    return request.param
