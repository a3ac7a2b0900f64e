"""Sparse counts against proteins: beside a short scikit-learn script, and a million cells from disk."""

import numpy as np
from scipy import sparse

import coview
from benchmarks.harness import measure_fastest
from coview.evaluation import select_model
from coview.linalg.moments import compute_column_correlations

GENES = 20_000
PROTEINS = 20
TYPES = 12
MOLECULES = 1200


def simulate_cells(n, seed):
    """Each cell mixes a few of 12 programmes, which set its genes' and its proteins' rates."""
    parameter_rng = np.random.default_rng(0)
    rng = np.random.default_rng(seed + 1)
    programs = parameter_rng.lognormal(0, 1.5, GENES) * parameter_rng.lognormal(0, 0.6, (TYPES, GENES))
    pools = np.array(
        [parameter_rng.choice(GENES, 2**20, p=rates / rates.sum()) for rates in programs], np.int32
    )
    mixes = rng.dirichlet(np.full(TYPES, 0.3), n)
    molecule_counts = rng.poisson(MOLECULES * rng.lognormal(0, 0.4, (n, 1)) * mixes)
    genes = pools[
        np.repeat(np.tile(np.arange(TYPES, dtype=np.int8), n), molecule_counts.ravel()),
        rng.integers(2**20, size=molecule_counts.sum(), dtype=np.int32),
    ]
    indptr = np.r_[0, molecule_counts.sum(axis=1).cumsum()].astype(np.int32)
    X = sparse.csr_matrix((np.ones(len(genes), np.float32), genes, indptr), shape=(n, GENES))
    X.sum_duplicates()
    rates = 50 * np.exp(
        mixes @ parameter_rng.normal(0, 2, (TYPES, PROTEINS)) + rng.normal(0, 0.3, (n, PROTEINS))
    )
    return X, rng.poisson(rates).astype(np.float32)


def fit_sklearn_pipeline(X, Y, tuned=False):
    """Normalise, take 50 principal components, and fit a CCA; return a transform of the two views.

    Tuned, it keeps the 2,000 most variable genes, makes them dense and solves their covariance.
    """
    from sklearn.cross_decomposition import CCA
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import normalize
    from sklearn.utils.sparsefuncs import mean_variance_axis

    def log_normalize(counts):
        return (normalize(counts, "l1") * MOLECULES).log1p()

    rows = log_normalize(X)
    genes = slice(None)
    if tuned:
        genes = np.sort(np.argsort(-mean_variance_axis(rows, 0)[1])[:2000])
    pca = PCA(50, svd_solver="covariance_eigh" if tuned else "auto", random_state=0)
    cca = CCA(10).fit(pca.fit_transform(rows[:, genes].toarray() if tuned else rows), np.log1p(Y))
    return lambda X, Y: cca.transform(pca.transform(log_normalize(X)[:, genes]), np.log1p(Y))


def make_transform(model):
    return lambda X, Y: (model.transform(X)[:, :10], model.transform(Y, view=1)[:, :10])


FITS = {
    "scikit-learn script": fit_sklearn_pipeline,
    "scikit-learn script, tuned": lambda X, Y: fit_sklearn_pipeline(X, Y, tuned=True),
    "LinearCCA": lambda X, Y: make_transform(coview.LinearCCA(10, preprocess="auto").fit(X, Y)),
    "select_model": lambda X, Y: make_transform(select_model(X, Y).model),
}


def fit_in_memory(bench, name):
    X, Y = simulate_cells(50_000, 0)
    transform_views, measurement = measure_fastest(lambda: FITS[name](X, Y))
    return measurement | {
        "held_out_total": float(compute_column_correlations(*transform_views(*simulate_cells(5000, 1))).sum())
    }


def write_file(bench, n):
    """Repeat the same 50,000 cells, which takes as long to fit as distinct cells would."""
    import anndata
    import h5py

    X, Y = simulate_cells(50_000, 0)
    anndata.AnnData(sparse.csr_matrix((n, GENES), dtype=np.float32)).write_h5ad(
        bench.output_directory / f"rna{n}.h5ad"
    )
    with h5py.File(bench.output_directory / f"rna{n}.h5ad", "r+") as file:
        copies = n // X.shape[0]
        matrix = file["X"]
        for name, part in (("data", X.data), ("indices", X.indices)):
            del matrix[name]
            stored = matrix.create_dataset(name, (copies * X.nnz,), part.dtype)
            for copy in range(copies):
                stored[copy * X.nnz : (copy + 1) * X.nnz] = part
        del matrix["indptr"]
        matrix["indptr"] = np.r_[0, np.tile(np.diff(X.indptr).astype(np.int64), copies).cumsum()]
    np.save(bench.output_directory / f"protein{n}.npy", np.tile(Y, (copies, 1)))
    return {}


def fit_from_disk(bench, n):
    from coview.io import read_pairs

    files = [bench.output_directory / f"rna{n}.h5ad", bench.output_directory / f"protein{n}.npy"]
    model = coview.LinearCCA(10, preprocess="auto")
    _, measurement = measure_fastest(lambda: model.fit(*read_pairs(*files).views()))
    for path in files:
        path.unlink()
    return measurement | {"held_out_total": model.score(*simulate_cells(5000, 1))}


def main(bench):
    for name in FITS:
        bench.run(f"50,000 cells, {name}", fit_in_memory, name)
    for n in (250_000, 1_000_000):
        bench.run(f"{n:,} cells on disk, writing", write_file, n)
        bench.run(f"{n:,} cells on disk", fit_from_disk, n)
