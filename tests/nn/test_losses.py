import numpy as np
import pytest
import torch
from references import compute_pearson, make_factor_views, solve_ridge_cca
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

from coview import nn


@pytest.fixture
def embeddings():
    return make_factor_views(50, (4, 4))


def compute_loss(loss, *views):
    return float(loss(*map(torch.tensor, views)))


def test_cca_loss_is_minus_the_sum_of_correlations(embeddings):
    assert compute_loss(nn.CCALoss((0.1, 0.3)), *embeddings) == pytest.approx(
        -solve_ridge_cca(*embeddings, (0.1, 0.3))[0].sum(), 1e-9
    )


def test_ey_loss(embeddings):
    covariance = np.cov(embeddings[0].T, embeddings[1].T)
    within = (covariance[:4, :4] + covariance[4:, 4:]) / 2
    assert compute_loss(nn.EYLoss(), *embeddings) == pytest.approx(
        -2 * np.trace(covariance[:4, 4:]) + (within**2).sum()
    )


def test_correlation_loss(embeddings):
    assert compute_loss(nn.CorrelationLoss(), *embeddings) == pytest.approx(
        -compute_pearson(*embeddings).sum()
    )


def test_distance_losses(embeddings):
    f, g = (embedding - embedding.mean(axis=0) for embedding in embeddings)
    distances = [np.dot(a - b, a - b) for a, b in zip(f, g, strict=True)]
    assert compute_loss(nn.DistanceLoss(normalized=False), *embeddings) == pytest.approx(np.mean(distances))
    assert compute_loss(nn.DistanceLoss(), *embeddings) == pytest.approx(
        np.mean(distances / (f**2 + g**2).sum(axis=1))
    )


def test_reconstruction_loss(embeddings):
    assert compute_loss(nn.ReconstructionLoss(), *embeddings) == pytest.approx(
        ((embeddings[0] - embeddings[1]) ** 2).sum() / 50
    )


def test_three_view_loss_is_mean_over_pairs():
    a, b, c = make_factor_views(40, (3, 3, 3))
    pairs = [solve_ridge_cca(*pair, (1e-4, 1e-4))[0].sum() for pair in ((a, b), (a, c), (b, c))]
    assert compute_loss(nn.CCALoss(), a, b, c) == pytest.approx(-np.mean(pairs))


def test_statistics_stay_precise_under_autocast(embeddings):
    halves = [torch.tensor(embedding).bfloat16() for embedding in embeddings]
    with torch.autocast("cpu", torch.bfloat16):
        actual = [float(loss(*halves)) for loss in (nn.CCALoss(), nn.EYLoss())]
    exact = [float(loss(*(half.double() for half in halves))) for loss in (nn.CCALoss(), nn.EYLoss())]
    assert actual == pytest.approx(exact, rel=1e-5)


def test_nan_embeddings_give_a_nan_loss(embeddings):
    embeddings[0][0, 0] = np.nan
    assert np.isnan(compute_loss(nn.CCALoss(), *embeddings))


@pytest.mark.parametrize("shape", [(1, 2, 2), (1, 8, 8), (3, 17, 30), (2, 5, 64)])
def test_convolutional_networks_fit_any_image(shape):
    images = torch.zeros(3, *shape)
    assert nn.ConvDecoder(4, shape)(nn.ConvEncoder(shape, 4)(images)).shape == images.shape


def test_contrastive_loss(embeddings):
    logits = -cdist(*(embedding - embedding.mean(axis=0) for embedding in embeddings), "sqeuclidean") / 2
    expected = np.mean([logsumexp(logits, axis) - np.diag(logits) for axis in (0, 1)])
    assert compute_loss(nn.ContrastiveLoss(), *embeddings) == pytest.approx(expected)


def test_independence_loss_detects_nonlinear_dependence():
    generator = torch.Generator().manual_seed(0)
    a, b, c = torch.randn(3, 2000, generator=generator)
    independent, squared, product = (
        float(nn.IndependenceLoss()(torch.stack([a, b, third], dim=1), generator))
        for third in (c, a**2, a * b)
    )
    assert abs(independent) < 0.03 and squared > 0.8 and product > 0.4
