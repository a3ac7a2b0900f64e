"""Predicting one view from another: a non-negative blend of ridge regressions and a centroid average."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy

from coview.features.centroids import compute_cluster_means, refine_clusters
from coview.heads.infonce import compute_softmax
from coview.heads.out_of_fold import FoldEmbeddings, OutOfFoldEmbeddings, widths_to_slices
from coview.heads.pair_scorer import PairScorer, compute_weighted_embeddings, get_neighborhoods
from coview.heads.ridge_path import InputDecomposition, RidgePath, select_ridge
from coview.linalg.solve import Projection
from coview.runtime.array_api import Array, convert_like, get_namespace, to_numpy
from coview.runtime.limits import BLOCK_VALUES, get_block_row_count
from coview.serialization.records import Serializable

_INVERSE_TEMPERATURE_GRID = (0.35, 0.6, 1.0)


class FeatureBasis(Protocol):
    """Features of a view's preprocessed columns."""

    values: np.ndarray

    def model(self, projection: Projection, /) -> Any:
        """Return an object whose `transform` applies the features and then `projection` to new columns."""


#: Builds feature bases from a view's preprocessed columns and the indices of the training rows. It returns
#: the same kinds of basis, in the same order, for every fold.
BasisBuilder = Callable[[np.ndarray, np.ndarray], Sequence[FeatureBasis]]


class _Centroids(NamedTuple):
    embeddings: np.ndarray
    targets: np.ndarray


@dataclass
class CrossViewRegressor(
    Serializable,
    record="predictor",
    fields="embedding_coefficients:on_codes intercept:offset basis_models:on_columns "
    "centroid_embeddings:partners centroid_targets:values inverse_temperature:sharpness",
):
    """Maps a view's embeddings and preprocessed columns to another view's scaled columns."""

    embedding_coefficients: np.ndarray
    intercept: np.ndarray
    #: The model of each `FeatureBasis` with a positive blend weight.
    basis_models: list[Any]
    #: Cluster means of the target view's training rows: of their embeddings and of their centred columns.
    centroid_embeddings: np.ndarray | None = None
    centroid_targets: np.ndarray | None = None
    inverse_temperature: float = 1.0

    def __call__(
        self, embeddings: Array, columns: Array, scorer: PairScorer | None = None, side: int = 0
    ) -> Array:
        embeddings = convert_like(embeddings, embeddings, get_namespace(embeddings).float64)
        prediction = embeddings @ convert_like(self.embedding_coefficients, embeddings)
        prediction += convert_like(self.intercept, prediction)
        for model in self.basis_models:
            prediction += convert_like(model.transform(columns), prediction)
        if scorer is not None and self.centroid_embeddings is not None and self.centroid_targets is not None:
            centroids = _Centroids(self.centroid_embeddings, self.centroid_targets)
            prediction += _average_centroids(scorer, side, embeddings, centroids, [self.inverse_temperature])[
                0
            ]
        return prediction

    @classmethod
    def fit(
        cls,
        out_of_fold: OutOfFoldEmbeddings,
        scorer: PairScorer | None,
        views: tuple[int, int],
        build_bases: BasisBuilder,
    ) -> tuple["CrossViewRegressor", list[np.ndarray]]:
        """Return the regressor, and each fold's predictions of its validation rows in that fold's columns.

        Args:
            out_of_fold: The embeddings, input columns and target columns.
            scorer: The pair scorer of `views`. `None` omits the centroid average, which is nonlinear.
            views: The input view and the target view.
            build_bases: Gives the features to regress on besides the embeddings.
        """
        view, target = views
        full_fit, folds = out_of_fold.full_fit, out_of_fold.folds
        target_count = full_fit.get_targets(target).shape[1]
        bases = {
            len(out_of_fold.widths) + index: basis
            for index, basis in enumerate(get_bases(out_of_fold, full_fit, view, build_bases))
            if basis.values.shape[1] * target_count <= BLOCK_VALUES
        }
        input_indices = [*range(len(out_of_fold.widths)), *bases]
        decompose = partial(_decompose_inputs, out_of_fold, view, build_bases)

        means = []
        paths = []
        validation_targets = []
        for fold in folds:
            train_targets, mean = _center_train_targets(fold, target)
            means.append(mean)
            paths.append([RidgePath(decompose(fold, index), train_targets) for index in input_indices])
            validation_targets.append(fold.get_targets(target)[fold.validation_indices] - mean)
        ridges = [select_ridge(input_paths, validation_targets) for input_paths in zip(*paths, strict=True)]
        candidates = [
            list(map(RidgePath.predict_validation_rows, fold_paths, ridges)) for fold_paths in paths
        ]

        centroids = [] if scorer is None else [_fit_centroids(out_of_fold, fold, target) for fold in folds]
        if scorer is not None and all(len(fold_centroids.targets) for fold_centroids in centroids):
            for fold, fold_centroids, fold_candidates in zip(folds, centroids, candidates, strict=True):
                embeddings = fold.embeddings[view][fold.validation_indices]
                fold_candidates += _average_centroids(
                    scorer, int(view > target), embeddings, fold_centroids, _INVERSE_TEMPERATURE_GRID
                )
        weights = _fit_blend_weights(candidates, validation_targets, len(ridges))

        train_targets, intercept = _center_train_targets(full_fit, target)
        self = cls(np.zeros((sum(out_of_fold.widths), target_count)), to_numpy(intercept), [])
        for index, ridge, weight in zip(input_indices, ridges, weights, strict=False):
            if weight == 0:
                continue
            decomposition = decompose(full_fit, index)
            coefficients = weight * RidgePath(decomposition, train_targets).compute_coefficients(ridge)
            self.intercept -= to_numpy(decomposition.mean) @ coefficients
            if index in bases:
                self.basis_models.append(bases[index].model(Projection(coefficients, np.zeros(target_count))))
            else:
                self.embedding_coefficients[widths_to_slices(out_of_fold.widths)[index]] = coefficients
        for inverse_temperature, weight in zip(
            _INVERSE_TEMPERATURE_GRID, weights[len(ridges) :], strict=False
        ):
            if weight > 0:
                final_centroids = _fit_centroids(out_of_fold, full_fit, target)
                if len(final_centroids.targets):
                    self.centroid_embeddings = final_centroids.embeddings
                    self.centroid_targets = (weight * final_centroids.targets).astype(np.float32)
                    self.inverse_temperature = inverse_temperature
        predictions = [
            to_numpy(sum(float(weight) * part for weight, part in zip(weights, parts, strict=True)) + mean)
            for parts, mean in zip(candidates, means, strict=True)
        ]
        return self, predictions


def get_bases(
    out_of_fold: OutOfFoldEmbeddings, fold: FoldEmbeddings, view: int, build_bases: BasisBuilder
) -> Sequence[FeatureBasis]:
    """Return a view's feature bases in `fold`, built once per distinct array of columns."""
    if fold.columns[view] is out_of_fold.full_fit.columns[view]:
        fold = out_of_fold.full_fit
    return fold.get_cached(("bases", view), lambda: build_bases(fold.columns[view], fold.train_indices))


def solve_nonnegative(gram: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Return the non-negative least-squares weights from a positive definite Gram matrix."""
    factor = np.linalg.cholesky(gram)
    return scipy.optimize.nnls(factor.T, np.linalg.solve(factor, products))[0]


def _decompose_inputs(
    out_of_fold: OutOfFoldEmbeddings, view: int, build_bases: BasisBuilder, fold: FoldEmbeddings, index: int
) -> InputDecomposition:
    """`index` counts the base models' embeddings and then the feature bases."""
    inputs = [fold.embeddings[view][:, span] for span in widths_to_slices(out_of_fold.widths)]
    inputs += [basis.values for basis in get_bases(out_of_fold, fold, view, build_bases)]
    return fold.get_cached(
        ("decomposition", view, index),
        lambda: InputDecomposition(inputs[index], fold.train_indices, fold.validation_indices),
    )


def _center_train_targets(fold: FoldEmbeddings, view: int) -> tuple[Array, Array]:
    targets = fold.get_targets(view)[fold.train_indices]
    xp = get_namespace(targets)
    mean = xp.mean(targets, axis=0, dtype=xp.float64)
    return targets - convert_like(mean, targets), mean


def _fit_centroids(out_of_fold: OutOfFoldEmbeddings, fold: FoldEmbeddings, view: int) -> _Centroids:
    def compute_centroids() -> _Centroids:
        targets = fold.get_targets(view)
        clusters = get_neighborhoods(out_of_fold, fold, view)[: get_block_row_count(targets.shape[1])]
        if clusters:
            clusters = refine_clusters(compute_weighted_embeddings(out_of_fold, fold, view), clusters)
        return _Centroids(
            compute_cluster_means(fold.embeddings[view], clusters),
            compute_cluster_means(targets, clusters) - targets[fold.train_indices].mean(axis=0),
        )

    return fold.get_cached(("centroids", view), compute_centroids)


def _fit_blend_weights(
    candidates: Sequence[Sequence[Array]], targets: Sequence[Array], regression_count: int
) -> np.ndarray:
    """Weigh each fold's candidate predictions: the first `regression_count`, and the best of the others."""
    xp = get_namespace(targets[0])
    count = len(candidates[0])
    moments = np.zeros((count + 1, count + 1))
    for predictions, fold_targets in zip(candidates, targets, strict=True):
        design = xp.stack([convert_like(part, fold_targets).ravel() for part in (*predictions, fold_targets)])
        moments += to_numpy(design @ design.T)
    norms = np.sqrt(moments.diagonal()[:-1]) + 1e-30
    gram = moments[:-1, :-1] / np.outer(norms, norms) + 1e-6 * np.eye(count)
    products = moments[-1, :-1] / norms
    regressions = list(range(regression_count))
    subsets = [[*regressions, index] for index in range(regression_count, count)] or [regressions]
    blends = np.zeros((len(subsets), count))
    for blend, subset in zip(blends, subsets, strict=True):
        blend[subset] = solve_nonnegative(gram[np.ix_(subset, subset)], products[subset])
    # At a least-squares solution, this inner product is the explained sum of squares.
    return blends[np.argmax(blends @ products)] / norms


def _average_centroids(
    scorer: PairScorer,
    side: int,
    embeddings: Array,
    centroids: _Centroids,
    inverse_temperatures: Sequence[float],
) -> list[Array]:
    """Per inverse temperature: the centroids' targets, averaged by the softmax of their scores with a row."""
    xp = get_namespace(embeddings)
    keys = scorer.compute_uncorrected_keys(side, embeddings)
    centroid_keys = scorer.compute_uncorrected_keys(1 - side, convert_like(centroids.embeddings, keys))
    targets = convert_like(centroids.targets, keys)
    block_size = get_block_row_count(len(targets))
    blocks = []
    for start in range(0, len(keys), block_size):
        scores = keys[start : start + block_size] @ centroid_keys.T
        blocks.append([compute_softmax(scores * factor)[0] @ targets for factor in inverse_temperatures])
    return [xp.concat(parts) for parts in zip(*blocks, strict=True)]
