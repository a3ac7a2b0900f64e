"""Columns that are nonzero in a single row."""

import numpy as np
import pytest
from references import compute_qr_correlations

from coview.estimators import make_model

SETTINGS = {
    "cca": {},
    "dcca": {"max_epochs": 1, "hidden_layer_sizes": (4,)},
    "autocca": {"members": ["linear"]},
}


def make_views_with_rare_columns(seed, n):
    """Two factors with weak noise, and in each view a column that is nonzero only in row 0."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(n, 2))
    views = [factors @ rng.normal(size=(2, 6)) + 0.5 * rng.normal(size=(n, 6)) for _ in range(2)]
    return [np.column_stack([view, np.arange(n) == 0]) for view in views]


@pytest.mark.parametrize(("seed", "n"), [(0, 3000), (1, 3000), (2, 200)])
@pytest.mark.parametrize("method", SETTINGS)
def test_single_row_does_not_become_a_component(method, seed, n):
    model = make_model(method, n_components=2, random_state=0, **SETTINGS[method])
    X, Y = make_views_with_rare_columns(seed, n)
    expected = compute_qr_correlations(X[:, :-1], Y[:, :-1])[:2]
    assert np.abs(model.fit(X, Y).transform(X)).max() < 8
    np.testing.assert_allclose(model.correlations_, expected, atol=0.02)
