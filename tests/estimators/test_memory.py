import tracemalloc

import pytest
from references import make_factor_views, make_small_model

from coview.learners import closed_form


@pytest.mark.parametrize(
    ("method", "row_count", "widths", "params"),
    [
        ("cca", 900, (300, 300), {"reg": 0.1}),
        ("cca", 400, (300, 300), {}),
        ("cca", 2000, (300, 300), {}),
        ("cca", 1200, (500, 30), {}),
        ("cca", 300, (1500, 1500), {}),
        ("cca", 300, (1500, 1500), {"reg": 0.1}),
        ("kcca", 400, (10, 10), {"gamma": 0.1, "reg": 0.01}),
        ("kcca", 400, (10, 10), {"gamma": 0.1}),
        ("kcca", 3000, (10, 10), {"gamma": 0.1, "rank": 400}),
    ],
)
def test_memory_estimate_is_near_measured_peak(monkeypatch, method, row_count, widths, params):
    X, Y = make_factor_views(row_count, widths)
    model = make_small_model(method, **params)
    estimates = []
    model.fit(X[:50, :5], Y[:50, :5])
    monkeypatch.setattr(closed_form, "check_memory", lambda byte_count, *_: estimates.append(byte_count))
    tracemalloc.start()
    try:
        model.fit(X, Y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak / 1.5 < estimates[0] < 1.5 * peak
