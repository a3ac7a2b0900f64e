import tracemalloc

import numpy as np
import pytest
from references import assert_allclose_up_to_sign, make_factor_views, standardize
from scipy import linalg
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel
from sklearn.preprocessing import KernelCenterer

from coview import KernelCCA, LinearCCA
from coview.learners import landmark_count_search

KERNELS = {
    "rbf": lambda view: rbf_kernel(view, gamma=0.05),
    "poly": lambda view: polynomial_kernel(view, gamma=0.05, degree=3, coef0=1),
    "exponential": lambda view: np.exp(-np.sqrt(0.05) * cdist(view, view)),
}


def make_cosine_views(row_count, seed=0):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(-np.pi, np.pi, row_count)
    X = np.column_stack([angle, rng.normal(size=row_count)])
    return X, np.column_stack([np.cos(2 * angle), rng.normal(size=row_count)]) + 0.1 * rng.normal(
        size=(row_count, 2)
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_exact_solution_matches_dual_eigenproblem(kernel):
    X, Y = (view - view.mean(axis=0) for view in make_factor_views(70))
    kx, ky = (KernelCenterer().fit_transform(KERNELS[kernel](view)) for view in (X, Y))
    smooth_x, smooth_y = (k @ np.linalg.inv(k + 69 * 0.01 * np.eye(70)) for k in (kx, ky))
    values, vectors = linalg.eig(smooth_x @ smooth_y)
    expected = standardize(vectors[:, np.argsort(-values.real)[:2]].real)
    model = KernelCCA(2, kernel=kernel, gamma=0.05, reg=0.01, scale=False, approximation="exact").fit(X, Y)
    assert_allclose_up_to_sign(model.transform(X), expected, 1e-5)


@pytest.mark.parametrize(("widths", "reg"), [((6, 5), 0), ((6, 5), 0.1), ((6, 5), "auto"), ((150, 5), 0.1)])
def test_linear_kernel_matches_linear_cca(widths, reg):
    X, Y = make_factor_views(100, widths)
    kernel = KernelCCA(3, kernel="linear", approximation="exact", reg=reg).fit(X, Y)
    np.testing.assert_allclose(kernel.transform(X), LinearCCA(3, reg=reg).fit(X, Y).transform(X), atol=1e-8)


@pytest.mark.parametrize(
    ("approximation", "kernel", "ranks", "max_error"),
    [
        ("nystroem", "rbf", (10, 40, 200), 1e-5),
        ("fourier", "rbf", (10, 60, 1000), 1e-2),
        ("fourier", "exponential", (10, 80, 1000), 1e-2),
    ],
)
def test_approximations_converge_to_exact(approximation, kernel, ranks, max_error):
    X, Y = make_cosine_views(300)
    params = {"n_components": 1, "reg": 0.01, "kernel": kernel, "random_state": 0}
    exact = KernelCCA(approximation="exact", **params).fit(X, Y).transform(X)[:, 0]
    models = [KernelCCA(approximation=approximation, rank=rank, **params).fit(X, Y) for rank in ranks]
    errors = [1 - abs(np.corrcoef(model.transform(X)[:, 0], exact)[0, 1]) for model in models]
    assert errors[0] > errors[1] > errors[2] and errors[2] < max_error


def test_defaults_detect_nonlinear_association():
    train, test = make_cosine_views(400), make_cosine_views(400, seed=1)
    assert KernelCCA(1).fit(*train).score(*test) > 0.95
    assert LinearCCA(1).fit(*train).score(*test) < 0.2


def make_sine_views(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (row_count, 2))
    return X, np.sin(6 * X[:, :1]) + 0.3 * rng.normal(size=(row_count, 2))


def make_weak_linear_views(row_count, seed=0):
    """A weak shared linear factor, and strong view-specific factors."""
    rng = np.random.default_rng(seed)
    mixing_rng = np.random.default_rng(9)
    shared = rng.normal(size=(row_count, 1))
    factors = [np.hstack([shared, 3 * rng.normal(size=(row_count, 2))]) for _ in range(2)]
    return [view @ mixing_rng.normal(size=(3, 7)) + rng.normal(size=(row_count, 7)) for view in factors]


@pytest.mark.parametrize("make_views", [make_sine_views, make_weak_linear_views])
@pytest.mark.parametrize(("kernel", "has_validation"), [("rbf", False), ("exponential", True)])
def test_selected_bandwidth_is_near_optimal(make_views, kernel, has_validation):
    train, test = make_views(400), make_views(3000, seed=1)
    validation = dict(zip(("X_val", "y_val"), make_views(300, seed=2), strict=True)) if has_validation else {}
    default_gamma = 1 / np.array([view.shape[1] for view in train])
    fixed_scores = [
        KernelCCA(1, kernel=kernel, gamma=default_gamma * factor).fit(*train).score(*test)
        for factor in (1 / 16, 1, 4, 16)
    ]
    selected_score = KernelCCA(1, kernel=kernel).fit(*train, **validation).score(*test)
    assert selected_score > max(fixed_scores) - 0.03
    assert kernel != "rbf" or selected_score > fixed_scores[1] + 0.03


def test_grouped_duplicates_do_not_shrink_bandwidth():
    X, Y = (np.repeat(view, 3, axis=0) for view in make_weak_linear_views(80))
    grouped = KernelCCA(1).fit(X, Y, groups=np.repeat(np.arange(80), 3))
    assert grouped.gamma_[0] < KernelCCA(1).fit(X, Y, groups=np.arange(240)).gamma_[0] / 4
    assert grouped.score(*make_weak_linear_views(2000, seed=1)) > 0.6


def test_only_auto_bandwidths_are_searched():
    X, Y = make_weak_linear_views(400)
    gammas = KernelCCA(1, gamma=(0.3, "auto")).fit(X, Y).gamma_
    assert gammas[0] == 0.3 and gammas[1] != pytest.approx(1 / 7, rel=0.5)
    assert KernelCCA(1, kernel="poly").fit(X, Y).gamma_ == pytest.approx([1 / 7] * 2, rel=0.05)


def test_wide_bandwidth_reduces_auto_rank_only():
    X, Y = make_factor_views(20_000, (25, 25))
    model = KernelCCA(2, rank=("auto", 1100), reg=1e-4, random_state=0).fit(X, Y)
    assert [model.view_model(view).n_features for view in (0, 1)] == [1000, 1100]
    assert model.score(X, Y) > LinearCCA(2).fit(X, Y).score(X, Y) - 0.01


@pytest.mark.parametrize("row_count", [40, 30_000])
def test_bandwidth_search_handles_singleton_group(row_count):
    X, Y = make_cosine_views(row_count)
    model = KernelCCA(1, rank=30, reg=1e-3, random_state=0).fit(X, Y, groups=np.arange(row_count) == 1)
    assert model.correlations_[0] > 0.5


@pytest.mark.parametrize("approximation", ["nystroem", "fourier"])
def test_approximations_have_bounded_memory(approximation):
    X, Y = make_cosine_views(60_000)
    tracemalloc.start()
    model = KernelCCA(1, approximation=approximation, rank=100, random_state=0).fit(X, Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5e8 and model.correlations_[0] > 0.9


@pytest.mark.parametrize(
    ("params", "remedy"),
    [({"approximation": "exact"}, "nystroem"), ({"approximation": "fourier", "rank": 10**9}, "smaller rank")],
)
def test_oversized_problem_is_rejected(params, remedy):
    with pytest.raises(ValueError, match=remedy):
        KernelCCA(**params).fit(*make_cosine_views(500_000))


@pytest.mark.parametrize("seed", range(4))
def test_small_tied_sample_does_not_overfit(seed):
    X, Y = np.hsplit(np.random.default_rng(seed).permutation(load_iris().data), 2)
    assert KernelCCA(1, random_state=seed).fit(X[:75], Y[:75]).score(X[75:], Y[75:]) > 0.9


def test_landmark_search_selects_smallest_sufficient_count(monkeypatch):
    for name, value in {
        "MIN_SEARCH_ROWS": 0,
        "_LANDMARK_COUNT_GRID": (20, 40),
        "LARGE_SAMPLE_ROWS": 900,
    }.items():
        monkeypatch.setattr(landmark_count_search, name, value)
    X = np.random.default_rng(0).uniform(-2, 2, (1200, 2))
    counts = []
    for Y in (X, np.sin(4 * X) * np.cos(3 * X[:, ::-1])):
        model = KernelCCA(1, gamma=(1.0, 0.1), reg=1e-6, random_state=0).fit(X, Y)
        counts.append(model.view_model(0).features.output_dim)
    assert counts[0] == 20 and counts[1] > 40


@pytest.mark.parametrize(("rank", "are_rows"), [(40, False), (41, True)])
def test_auto_landmarks_are_centroids_from_five_rows_each(rank, are_rows):
    X, Y = np.random.default_rng(0).normal(size=(2, 200, 6))
    view = KernelCCA(1, rank=rank, gamma=0.2, reg=0.01, random_state=0).fit(X, Y).view_model(0)
    distances = np.linalg.norm(view.features.landmarks[:, None] - view.preprocess_rows(X), axis=2).min(axis=1)
    assert list(distances < 1e-6) == [are_rows] * rank
