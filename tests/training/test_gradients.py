import copy

import numpy as np
import pytest
import torch
from references import make_factor_views, make_small_model
from training.rank_program import N_ROWS, NO_AUGMENTATION, ONE_STEP, record_gradients

from coview.nn import CCALoss
from coview.training import batches


@pytest.mark.parametrize("from_disk", [False, True])
@pytest.mark.parametrize("chunk_size", [7, N_ROWS])
def test_micro_batch_gradient_matches_autograd(monkeypatch, chunk_size, from_disk):
    if from_disk:
        monkeypatch.setattr(batches, "MAX_RESIDENT_BYTES", 0)
        monkeypatch.setattr(batches, "SHUFFLE_BUFFER_BYTES", 2000)
    views = [view - view.mean(axis=0) for view in make_factor_views(N_ROWS)]
    torch.manual_seed(0)
    layers = torch.nn
    encoders = [layers.Sequential(layers.Linear(d, 8), layers.Tanh(), layers.Linear(8, 2)) for d in (6, 5)]
    decoders = [layers.Linear(2, d) for d in (6, 5)]
    params = {"encoder": encoders, "decoder": decoders, "reconstruction_weight": 0.1, "solver": "trace"}
    model = make_small_model(
        "dccae", chunk_size=chunk_size, scale=False, **params | ONE_STEP | NO_AUGMENTATION
    )
    actual = record_gradients(model, *views)

    f, p, g, q = (copy.deepcopy(m).double() for pair in zip(encoders, decoders, strict=True) for m in pair)
    x, y = map(torch.tensor, views)
    error = ((p(f(x)) - x) ** 2).sum(dim=1) + ((q(g(y)) - y) ** 2).sum(dim=1)
    (CCALoss()(f(x), g(y)) + 0.1 * error.mean()).backward()
    expected = torch.cat([w.grad.flatten() for module in (f, p, g, q) for w in module.parameters()])
    np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_recomputed_forward_pass_repeats_random_draws():
    recorded_inputs = []

    class RecordingLinear(torch.nn.Linear):
        def forward(self, rows):
            rows = torch.nn.functional.dropout(rows, 0.3, self.training)
            if self.training and len(rows) > 4:
                recorded_inputs.append(rows.clone())
            return super().forward(rows)

    model = make_small_model(
        "dcca", encoder=(RecordingLinear(6, 2), "mlp"), input_noise=0.5, chunk_size=50, **ONE_STEP
    )
    model.fit(*make_factor_views(N_ROWS))
    assert len(recorded_inputs) == 6 and torch.equal(
        torch.cat(recorded_inputs[:3]), torch.cat(recorded_inputs[3:])
    )
