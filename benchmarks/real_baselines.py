"""Baseline methods, each with the interface of coview's `transform`, `predict` and `similarity`.

All but totalVI get the field's standard preprocessing, and whatever they tune is tuned on training rows.
"""

import contextlib
import io
from itertools import product

import numpy as np
from scipy import linalg, sparse
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import StandardScaler, normalize

from benchmarks.real_tasks import compute_recall, to_dense

_WIDE_COLUMN_COUNT = 1000
_PCA_COMPONENTS = 100
_VARIABLE_GENES = 2000
_RIDGES = np.logspace(-2, 6, 17)


class Preprocessor:
    """Counts are logged, and divided by their depth if wide. Wide views are reduced, others standardised."""

    def __init__(self, rows, counts, reduce=True):
        self.counts = counts and rows.min() >= 0
        self.wide = rows.shape[1] > _WIDE_COLUMN_COUNT
        self.depth = np.median(np.asarray(rows.sum(axis=1)))
        values = self.log_transform(rows)
        self.column_indices = slice(None)
        if self.wide and reduce:
            self.transformer = PCA(min(_PCA_COMPONENTS, rows.shape[0] - 1), random_state=0)
        else:
            self.transformer = StandardScaler(with_std=not self.wide)
            variances = StandardScaler(with_mean=False).fit(values).var_
            self.column_indices = np.sort(
                np.argsort(-variances)[: min(_VARIABLE_GENES, np.sum(variances > 0))]
            )
        # A common scale for all views, so that the same ridges suit them.
        self.scale = np.sqrt(self.transformer.fit_transform(self.select_columns(values)).var(axis=0).mean())

    def log_transform(self, rows):
        if not self.counts:
            return rows
        if self.wide:
            rows = normalize(rows, "l1") * self.depth
        return rows.log1p() if sparse.issparse(rows) else np.log1p(rows)

    def select_columns(self, values):
        return values if isinstance(self.transformer, PCA) else to_dense(values[:, self.column_indices])

    def __call__(self, rows):
        return (
            self.transformer.transform(self.select_columns(self.log_transform(rows))).astype(np.float64)
            / self.scale
        )


class Baseline:
    """Subclasses implement `fit_views`, `embed_x` and `embed_y`. View 1 is regressed on the embedding."""

    uses_pca = True

    def __init__(self, task, X, Y, seed):
        self.task, self.seed = task, seed
        self.preprocess_x, self.preprocess_y = (
            Preprocessor(view, task.counts, self.uses_pca) for view in (X, Y)
        )
        A = self.preprocess_x(X)
        targets = np.log1p(to_dense(Y)) if self.preprocess_y.counts else to_dense(Y)
        self.fit_views(A, self.preprocess_y(Y))
        self.regression = self.make_regressor().fit(self.get_regression_inputs(A), targets)

    def make_regressor(self):
        return RidgeCV(_RIDGES)

    def get_regression_inputs(self, A):
        return self.embed_x(A)

    def transform(self, X):
        return self.embed_x(self.preprocess_x(X))

    def predict(self, X):
        predictions = self.regression.predict(self.get_regression_inputs(self.preprocess_x(X)))
        return np.expm1(predictions) if self.preprocess_y.counts else predictions

    def similarity(self, X, Y):
        return self.compute_cosines(self.preprocess_x(X), self.preprocess_y(Y))

    def compute_cosines(self, A, B):
        return normalize(self.embed_x(A)) @ normalize(self.embed_y(B)).T

    def embed_y(self, B):
        return B

    def fit_best_option(self, A, B, options, fit):
        """Fit with the option that has the best recall@k on a validation fifth of the rows."""
        validation, train = np.split(
            np.random.default_rng(self.seed).permutation(len(A)), [min(len(A) // 5, 1000)]
        )

        def score_option(option):
            fit(A[train], B[train], option)
            return compute_recall(self.compute_cosines(A[validation], B[validation]), self.task.recall_k)

        fit(A, B, max(options, key=score_option))


class CcaZoo(Baseline):
    """`RidgeCCA` with 8, 32 or 128 components, each weighted by its correlation."""

    def fit_views(self, A, B):
        from cca_zoo.linear import RidgeCCA

        fitted = {}

        def fit(A, B, option):
            shrinkage, count = option
            key = (shrinkage, len(A))
            if key not in fitted:
                model = RidgeCCA(min(128, len(A) // 2, A.shape[1], B.shape[1]), shrinkage=shrinkage)
                a, b = model.fit([A, B]).transform([A, B])
                stds = np.array([a.std(axis=0), b.std(axis=0)]) + 1e-12
                fitted[key] = model, np.mean(a * b, axis=0) / stds.prod(axis=0) / stds
            self.model, gains = fitted[key]
            self.zeros = [A[:1] * 0, B[:1] * 0]
            self.gains = gains * (np.arange(gains.shape[1]) < count)

        self.fit_best_option(A, B, list(product((0.99, 0.9, 0.5, 0.1, 0.01, 0.001), (128, 32, 8))), fit)

    def embed_x(self, A):
        return self.model.transform([A, self.zeros[1].repeat(len(A), axis=0)])[0] * self.gains[0]

    def embed_y(self, B):
        return self.model.transform([self.zeros[0].repeat(len(B), axis=0), B])[1] * self.gains[1]


class Ridge(Baseline):
    """The embedding is the prediction of view 1."""

    def fit_views(self, A, B):
        self.model = self.make_regressor().fit(A, B)

    def embed_x(self, A):
        return self.model.predict(A)

    def get_regression_inputs(self, A):
        return A


class Neighbors(Baseline):
    """The mean of the nearest rows among up to 50 principal components."""

    def fit_views(self, A, B):
        self.pca = PCA(min(50, *A.shape), random_state=0).fit(A)
        self.count = min(30, max(len(A) // 10, 3))
        self.model = self.make_regressor().fit(self.embed_x(A), B)

    def make_regressor(self):
        return KNeighborsRegressor(self.count, weights="distance")

    def embed_x(self, A):
        return self.pca.transform(A)

    def compute_cosines(self, A, B):
        return normalize(self.model.predict(self.embed_x(A))) @ normalize(B).T


class Procrustes(Baseline):
    """The rotation that brings rows of unit length closest."""

    def fit_views(self, A, B):
        self.left, _, right = linalg.svd(normalize(A).T @ normalize(B), full_matrices=False)
        self.right = right.T

    def embed_x(self, A):
        return A @ self.left

    def embed_y(self, B):
        return B @ self.right


class Mofa(Baseline):
    """15 factors of the 2,000 most variable columns. New rows get the factors' posterior mean."""

    uses_pca = False

    def fit_views(self, A, B):
        weights, factors = fit_mofa([A, B], 15, self.seed)
        self.maps = []
        for view, loadings in zip((A, B), weights, strict=True):
            scaled_loadings = loadings / (view - factors @ loadings.T).var(axis=0).clip(1e-6)[:, None]
            self.maps.append(
                scaled_loadings @ np.linalg.inv(loadings.T @ scaled_loadings + np.eye(loadings.shape[1]))
            )

    def embed_x(self, A):
        return A @ self.maps[0]

    def embed_y(self, B):
        return B @ self.maps[1]


def fit_mofa(views, n_factors, seed):
    """Return each view's weights, and the factors, with mofapy2's defaults."""
    from mofapy2.run.entry_point import entry_point

    with contextlib.redirect_stdout(io.StringIO()):
        session = entry_point()
        session.set_data_options()
        session.set_data_matrix([[view] for view in views], likelihoods=["gaussian"] * len(views))
        session.set_model_options(factors=n_factors)
        session.set_train_options(seed=seed + 1)
        session.build()
        session.run()
    nodes = session.model.getExpectations()
    return [node["E"] for node in nodes["W"]], nodes["Z"]["E"]


class TotalVI:
    """As in its guide to imputing proteins: the new cells are a batch without any, and are trained on too."""

    def __init__(self, X, Y, train, seed, minutes):
        import scvi
        from anndata import AnnData

        scvi.settings.seed = seed
        self.counts = sparse.csr_matrix(X)
        paired = np.isin(np.arange(X.shape[0]), train)
        cells = AnnData(
            self.counts[:, Preprocessor(X[train], True, reduce=False).column_indices],
            {"batch": paired.astype(str)},
        )
        cells.obsm["protein"] = to_dense(Y) * paired[:, None]
        scvi.model.TOTALVI.setup_anndata(cells, "protein", batch_key="batch")
        self.model = scvi.model.TOTALVI(cells, latent_distribution="normal", n_layers_decoder=2)
        self.model.train(max_time={"minutes": minutes}, enable_progress_bar=False)
        self.epoch_count = self.model.trainer.current_epoch
        self.latent = self.model.get_latent_representation()
        self.proteins = Preprocessor(Y[train], True)
        self.predictions = self.model.get_normalized_expression(
            transform_batch="True", n_samples=10, include_protein_background=True, return_numpy=True
        )[1]
        self.rows = {self._make_row_key(row): index for index, row in enumerate(self.counts)}

    @staticmethod
    def _make_row_key(row):
        return row.indices.tobytes() + row.data.tobytes()

    def _find_row_indices(self, X):
        return [self.rows[self._make_row_key(row)] for row in sparse.csr_matrix(X)]

    def transform(self, X):
        return self.latent[self._find_row_indices(X)]

    def predict(self, X):
        return self.predictions[self._find_row_indices(X)]

    def similarity(self, X, Y):
        return normalize(self.proteins(self.predict(X))) @ normalize(self.proteins(Y)).T
