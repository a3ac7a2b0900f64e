import numpy as np

from coview.evaluation.loadings import column_strengths
from coview.evaluation.redundancy import redundancy


def test_redundancy_detects_quadratic_dependence():
    first, second, noise = np.random.default_rng(0).normal(size=(3, 1500))
    half_redundant = np.abs(second) / np.abs(second).std() + noise
    fractions = redundancy(np.column_stack([first, second, first**2, half_redundant, np.ones(1500)]))
    np.testing.assert_allclose(fractions, [0, 0, 1, 0.5, 0], atol=0.12)


def test_groups_prevent_spurious_redundancy():
    groups = np.repeat(np.arange(60), 10)
    features = np.random.default_rng(0).normal(size=(60, 3))[groups]
    assert redundancy(features)[2] > 0.8
    assert redundancy(features, groups=groups)[2] < 0.1


def test_column_strengths_match_linear_and_quadratic_regression():
    rng = np.random.default_rng(0)
    columns = np.column_stack([rng.gamma(2, size=200), rng.normal(size=200), rng.integers(2, size=200)])
    feature = columns[:, 0] - columns[:, 1] ** 2 + columns[:, 2]
    linear = [np.corrcoef(column, feature)[0, 1] for column in columns.T]
    bases = [np.vander(column, 3) for column in columns.T]
    quadratic = [np.corrcoef(basis @ np.linalg.lstsq(basis, feature)[0], feature)[0, 1] for basis in bases]
    np.testing.assert_allclose(column_strengths(columns, feature[:, None])[:, 0], linear)
    np.testing.assert_allclose(column_strengths(columns, feature[:, None], curved=True)[:, 0], quadratic)
