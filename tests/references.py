"""Reference implementations that share no code with the package, and small test problems."""

import numpy as np
from scipy import linalg
from scipy.io import savemat

from coview.estimators import METHODS, make_model

DEEP_METHODS = ["dcca", "dccae", "splitae", "corrae", "distae"]
ALL_METHODS = list(METHODS)
TWO_ENCODER_METHODS = [method for method in ALL_METHODS if method != "splitae"]


def make_factor_views(row_count=200, widths=(6, 5), factors=3, noise=1.0, seed=0):
    """Views that are noisy mixtures of the same Gaussian factors, of decreasing variance."""
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(row_count, factors)) * np.linspace(2, 1, factors)
    return [
        shared @ rng.normal(size=(factors, width)) + noise * rng.normal(size=(row_count, width))
        for width in widths
    ]


def iter_corrupted_archives(path, arrays):
    """Write the arrays to a compressed archive at `path`, damaged at each byte in turn."""
    if path.suffix == ".mat":
        savemat(path, arrays, do_compression=True)
    else:
        np.savez_compressed(path, **arrays)
    content = path.read_bytes()
    for index, byte in enumerate(content):
        # A .mat file is only truncated: changed bytes can crash SciPy's compiled reader.
        suffix = b"" if path.suffix == ".mat" else bytes([255 - byte]) + content[index + 1 :]
        path.write_bytes(content[:index] + suffix)
        yield path


def make_small_model(method, **params):
    """A seeded estimator that is fast to fit."""
    defaults = {"max_epochs": 3, "hidden_layer_sizes": (16,)} if method in DEEP_METHODS else {}
    return make_model(method, **{"n_components": 2, "random_state": 0} | defaults | params)


def compute_qr_correlations(X, Y):
    """Canonical correlations by pivoted QR and SVD (Bjorck and Golub)."""

    def compute_basis(view):
        centered = np.asarray(view, np.float64) - np.asarray(view, np.float64).mean(axis=0)
        norms = np.linalg.norm(centered, axis=0)
        q, r, _ = linalg.qr(centered[:, norms > 0] / norms[norms > 0], mode="economic", pivoting=True)
        return q[:, np.abs(np.diag(r)) > 1e-10]

    return linalg.svdvals(compute_basis(X).T @ compute_basis(Y))


def solve_ridge_cca(X, Y, ridges):
    """Singular values and weights from symmetric inverse square roots."""
    covariance = np.cov(X.T, Y.T)
    width = X.shape[1]

    def compute_inverse_sqrt(matrix, ridge):
        values, vectors = np.linalg.eigh(matrix + ridge * np.eye(len(matrix)))
        return vectors / np.sqrt(values) @ vectors.T

    left = compute_inverse_sqrt(covariance[:width, :width], ridges[0])
    right = compute_inverse_sqrt(covariance[width:, width:], ridges[1])
    u, values, vt = np.linalg.svd(left @ covariance[:width, width:] @ right, full_matrices=False)
    return values, left @ u, right @ vt.T


def standardize(view):
    return (view - view.mean(axis=0)) / view.std(axis=0, ddof=1)


def compute_pearson(first, second):
    return np.array([np.corrcoef(a, b)[0, 1] for a, b in zip(first.T, second.T, strict=True)])


def assert_allclose_up_to_sign(actual, expected, atol):
    np.testing.assert_allclose(actual * np.sign((actual * expected).sum(axis=0)), expected, atol=atol, rtol=0)
