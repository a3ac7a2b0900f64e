import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import coview
from coview.datasets.planted import planted_factors
from coview.evaluation.redundancy import redundancy


def compute_r_squared(embeddings, targets):
    return np.array(
        [LinearRegression().fit(embeddings, target).score(embeddings, target) for target in targets.T]
    )


def fit_planted_factors(correlations, **params):
    """Return a fitted DCCA, its test embeddings, and the R² of the factor that they explain worst."""
    X, Y, factors = planted_factors(correlations, 7000)
    model = coview.DCCA(3, random_state=0, **params).fit(X[:5000], Y[:5000])
    embeddings = model.transform(X[5000:])
    return model, embeddings, compute_r_squared(embeddings, factors[5000:]).min()


def test_independence_recovers_weak_factor_that_default_misses():
    _, _, default_r_squared = fit_planted_factors((0.95, 0.95, 0.6), max_epochs=25)
    model, embeddings, weakest_r_squared = fit_planted_factors(
        (0.95, 0.95, 0.6), max_epochs=25, independence=True
    )
    assert default_r_squared < 0.85
    assert weakest_r_squared > 0.95
    assert redundancy(embeddings).max() < 0.02
    assert list(model.correlations_) == sorted(model.correlations_, reverse=True)


def test_independence_penalty_removes_redundancy_under_same_solver():
    _, unpenalized, _ = fit_planted_factors((0.95, 0.95, 0.6), solver="ey", max_epochs=25)
    _, penalized, _ = fit_planted_factors((0.95, 0.95, 0.6), solver="ey", max_epochs=25, independence=True)
    assert redundancy(unpenalized).max() > 0.1
    assert redundancy(penalized).max() < 0.02


def test_default_solver_recovers_weak_factor_that_ey_misses():
    _, _, default_r_squared = fit_planted_factors((0.99, 0.9, 0.8))
    # Early stopping would rank the epochs by mutual information.
    _, _, ey_r_squared = fit_planted_factors(
        (0.99, 0.9, 0.8), solver="ey", max_epochs=25, early_stopping=False
    )
    assert ey_r_squared < 0.9 < default_r_squared


def test_private_embedding_captures_unshared_factor(tmp_path):
    rng = np.random.default_rng(0)
    shared, private_factor = rng.normal(size=(2, 1500, 1))
    mixing = rng.normal(size=(3, 8))
    X = np.hstack([shared, private_factor]) @ mixing[:2] + 0.05 * rng.normal(size=(1500, 8))
    Y = shared @ mixing[2:] + 0.3 * rng.normal(size=(1500, 8))
    coview.DCCAE(1, n_private=1, random_state=0).fit(X, Y).save(tmp_path / "m.coview")
    model = coview.load(tmp_path / "m.coview")
    private = model.transform_private(X)
    assert compute_r_squared(private, private_factor) > 0.8
    assert compute_r_squared(model.transform(X), private_factor) < 0.05
    np.testing.assert_allclose(model.restyle(X, private), model.reconstruct(X), atol=1e-8)
    swapped = np.hstack([shared, private_factor[::-1]]) @ mixing[:2]
    assert np.mean((model.restyle(X, private[::-1]) - swapped) ** 2) < 0.1 * X.var()


def test_transform_private_raises_without_n_private():
    X, Y, _ = planted_factors((0.9,), 100)
    with pytest.raises(ValueError, match="n_private"):
        coview.DCCAE(1, max_epochs=1).fit(X, Y).transform_private(X)
