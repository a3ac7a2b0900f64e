"""The optimizer, and the time and memory costs of a deep fit."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from references import make_factor_views

import coview
from coview.data.dataset import MultiViewDataset
from coview.evaluation.model_utils import fit_clone
from coview.training.optimizer import Optimizer


def test_adamw_matches_pytorch_with_per_parameter_rates():
    torch.manual_seed(0)
    actual = [torch.randn(4, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    expected = [weight.detach().clone().requires_grad_() for weight in actual]
    rate_scales = (1.0, 0.25, 1.0)
    optimizer = Optimizer(dict(zip(actual, rate_scales, strict=True)), "adamw", 0.8)
    groups = [
        {"params": [weight], "lr": 0.1 * scale} for weight, scale in zip(expected, rate_scales, strict=True)
    ]
    reference = torch.optim.AdamW(groups, betas=(0.8, 0.99), weight_decay=0.3)
    for step in range(5):
        for weights in (actual, expected):
            # The last parameter has a gradient only at odd steps.
            sum(weight.sin().sum() for weight in weights[: 2 + step % 2]).backward()
        optimizer.step(0.1, 0.3)
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=0)


def test_scoring_only_fit_skips_decoder_training_for_frozen_encoders():
    X, Y = make_factor_views(120)
    model = coview.DCCAE(1, random_state=0).fit(X, Y)
    scoring_model = fit_clone(model, MultiViewDataset.from_inputs(X, Y), 0)
    assert scoring_model.settings_["max_epochs"] == 1 < model.settings_["max_epochs"]
    np.testing.assert_allclose(scoring_model.transform(X), model.transform(X), atol=1e-5)


PEAK_MEMORY_SCRIPT = """
import re, sys
from pathlib import Path
import numpy, coview
from coview.features import network

def read_kilobytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

X, Y = numpy.random.default_rng(0).normal(size=(2, 60, 5))
coview.DCCAE(2, max_epochs=1, device="cpu").fit(X, Y)
assert "torch._dynamo" not in sys.modules
estimates = []
initial_kilobytes = read_kilobytes("VmRSS")
network.check_memory = lambda required_bytes, *_: estimates.append(required_bytes)
coview.DCCAE(2, max_epochs=2, hidden_layer_sizes=(3000, 3000), device="cpu").fit(X, Y)
print(max(estimates) / 1024 / (read_kilobytes("VmHWM") - initial_kilobytes))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_estimate_matches_peak_and_compiler_is_not_imported():
    result = subprocess.run([sys.executable, "-c", PEAK_MEMORY_SCRIPT], capture_output=True, text=True)
    assert not result.returncode, result.stderr
    assert 1 / 1.5 < float(result.stdout) < 1.5
