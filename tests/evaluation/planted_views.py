"""Simulated views whose shared structure is known."""

import numpy as np

TINY_NETWORK = {"hidden_layer_sizes": (16,), "max_epochs": 5}


def make_linear_views(row_count, correlations=(0.9, 0.7), widths=(5, 5), seed=0):
    """Views with exactly these canonical correlations between each pair, and no others."""
    rng = np.random.default_rng(seed)
    strength = np.sqrt(correlations)
    shared = rng.normal(size=(row_count, len(strength)))
    views = []
    for width in widths:
        factors = rng.normal(size=(row_count, width))
        factors[:, : len(strength)] *= np.sqrt(1 - strength**2)
        factors[:, : len(strength)] += shared * strength
        views.append(factors @ np.linalg.qr(rng.normal(size=(width, width)))[0] + rng.normal(size=width))
    return views


def make_wide_views(row_count, width=300, seed=0):
    """Two shared factors, each with small loadings on many noisy columns."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(row_count, 2)) * [0.6, 0.4]
    return [shared @ rng.normal(size=(2, width)) + rng.normal(size=(row_count, width)) for _ in range(2)]


def make_quadratic_views(row_count, seed=0):
    """View 1 depends on the square of view 0, which no linear method detects."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2))
    return X, X**2 + 0.3 * rng.normal(size=(row_count, 2))


def make_repeated_subjects(sizes, width=5, seed=0):
    """Unrelated views in which the rows of a subject are near duplicates."""
    rng = np.random.default_rng(seed)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X, Y = rng.normal(size=(2, len(sizes), width))[:, groups] + 0.2 * rng.normal(size=(2, len(groups), width))
    return X, Y, groups
