import subprocess
import sys

import numpy as np
import torch
from scipy.sparse import csr_array

from coview.runtime.array_api import cache_uploads, convert_like, get_namespace, to_device, to_numpy


def test_numpy_input_does_not_import_pytorch():
    script = """
import sys
import numpy as np
from coview.linalg.moments import Moments
from coview.linalg.ridge import RidgeSearch
from coview.linalg.solve import solve_cca
moments = Moments.from_views(np.random.default_rng(0).normal(size=(2, 20, 3)))
solve_cca(moments, RidgeSearch([None, None], [(moments, moments)], 2).select_ridges(), 2)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_numpy_and_scipy_input_is_not_copied():
    dense = np.eye(2)
    sparse = csr_array(dense)
    assert get_namespace(dense, sparse) is np
    assert convert_like(dense, sparse) is dense
    assert to_numpy(sparse) is sparse
    assert to_device(dense, "cpu") is dense


def test_conversion_casts_only_floating_point_values():
    reference = torch.zeros(2, dtype=torch.float32)
    assert convert_like(np.ones(2), reference).dtype == torch.float32
    assert convert_like(np.arange(2), reference).dtype == torch.int64
    assert convert_like(np.ones(2, bool), reference).dtype == torch.bool


def test_scalar_keeps_float64_precision():
    assert convert_like(0.1, torch.zeros(2, dtype=torch.float64)).tolist() == [0.1]


def test_reversed_and_read_only_arrays_are_converted():
    reference = torch.zeros(1, dtype=torch.float64)
    assert convert_like(np.arange(3.0)[::-1], reference).tolist() == [2, 1, 0]
    assert convert_like(np.broadcast_to(1.0, 2), reference).tolist() == [1, 1]


def test_uploads_are_cached_only_within_the_context():
    weights = np.ones(3)
    reference = torch.zeros(3, device="meta")
    with cache_uploads():
        uploaded = convert_like(weights, reference)
        with cache_uploads():
            assert convert_like(weights, reference) is uploaded
        assert convert_like(weights, reference) is uploaded
        # A temporary array can reuse the id of the previous one.
        assert [len(convert_like(np.ones(size), reference)) for size in (1, 2, 3)] == [1, 2, 3]
    assert convert_like(weights, reference) is not uploaded
