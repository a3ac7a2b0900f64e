"""Scoring pairs: from two views' embeddings to the log-odds that two rows are the same sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy

from coview.features.centroids import cluster_rows, compute_cluster_means
from coview.heads.infonce import combine_terms, compute_infonce_bits, compute_log_mean_odds, fit_term_weights
from coview.heads.out_of_fold import FoldEmbeddings, OutOfFoldEmbeddings, widths_to_slices
from coview.linalg.moments import compute_pearson
from coview.runtime.array_api import Array, convert_like, get_namespace
from coview.runtime.limits import MIN_GROUP_SIZE
from coview.serialization.records import Serializable

# The lower bound lets a dimension with no held-out correlation still break ties.
_CORRELATION_BOUNDS = (1e-3, 0.9999)
_CONTRASTIVE_BLOCK_ROWS = 700
_MAX_HUB_REFERENCES = 1000
_MAX_NEIGHBORHOODS = 8000
_MAX_CLUSTERING_DIMENSIONS = 128

#: Two views' embeddings of the same validation rows.
EmbeddingPair = Sequence[np.ndarray]


class _TermFactors(NamedTuple):
    """One view's factors of a base model's two terms. A term is an inner product plus both views' biases."""

    vectors: Array
    ratio_bias: Array
    #: Per row: the factor that turns `vectors` into those of the cosine term.
    cosine_scale: Array
    cosine_bias: float


@dataclass
class PairScorer(
    Serializable,
    record="matcher",
    fields="widths correlations scales weights hub_references:references inverse_temperature:sharpness "
    "hub_weight offset",
):
    """A weighted sum of each base model's Gaussian log-likelihood ratio and cosine, minus the rows' hubness.

    The ratio suits embeddings whose norm is informative, and the cosine those whose norm is noise. Hubness is
    a row's log mean odds with the other view's `hub_references`, which are cluster means of training rows.
    """

    widths: list[int]
    #: Per dimension, on validation pairs.
    correlations: np.ndarray
    #: (2, dimensions): the factors that give validation embeddings unit variance.
    scales: np.ndarray
    #: (base models, 2): of the ratio and of the cosine.
    weights: np.ndarray
    hub_references: list[np.ndarray] = field(default_factory=list)
    #: Multiplies the weighted sum when hubness is corrected for.
    inverse_temperature: float = 1.0
    hub_weight: float = 0.0
    offset: float = 0.0

    @classmethod
    def from_correlations(
        cls, widths: list[int], correlations: np.ndarray, scales: np.ndarray
    ) -> "PairScorer":
        """Score by the first base model's log-likelihood ratio alone."""
        weights = np.zeros((len(widths), 2))
        weights[0, 0] = 1
        return cls(widths, correlations.clip(*_CORRELATION_BOUNDS), scales, weights)

    @classmethod
    def fit_weights(
        cls, widths: list[int], folds: Sequence[EmbeddingPair], start: np.ndarray | None = None
    ) -> tuple["PairScorer", np.ndarray]:
        """Return a scorer without hubness correction, and the InfoNCE bits of each validation row."""
        pairs = list(_iter_contrastive_blocks(folds, min_count=2))
        block_sums = [compute_product_sums(*pair) for pair in pairs]
        total = np.sum(block_sums, axis=0)
        scales = (total[1:] / sum(len(first) for first, _ in pairs)).clip(1e-12) ** -0.5

        def build_scorer(sums: np.ndarray) -> PairScorer:
            correlations = [_fit_decreasing_correlations(sums[:, span]) for span in widths_to_slices(widths)]
            return cls.from_correlations(widths, np.concatenate(correlations), scales)

        self = build_scorer(total)
        # Each block is scored with the other blocks' correlations, or unrelated views would get bits too.
        blocks = [
            build_scorer(total - sums)._compute_score_terms(*pair)
            for sums, pair in zip(block_sums, pairs, strict=True)
        ]
        # Newton's method overshoots from above the optimum, so it starts from small weights.
        initial = np.tile([0.2, 0.05], len(widths)) / len(widths)
        if start is not None:
            initial = np.pad(start.ravel(), (0, initial.size - start.size))
        weights = fit_term_weights(blocks, self.weights.ravel(), initial)
        scores = [combine_terms(terms, weights) for terms in blocks]
        self.weights = weights.reshape(-1, 2)
        self.offset = _fit_log_odds_offset(scores)
        return self, np.concatenate([compute_infonce_bits(block + self.offset) for block in scores])

    @classmethod
    def fit(cls, out_of_fold: OutOfFoldEmbeddings, views: tuple[int, int]) -> "PairScorer":
        """Fit the term weights, then the hubness correction and the calibration of the log-odds."""
        uncorrected = _get_uncorrected_scorer(out_of_fold, views)

        def add_hub_references(fold: FoldEmbeddings) -> PairScorer:
            references = [
                compute_cluster_means(
                    fold.embeddings[view], get_neighborhoods(out_of_fold, fold, view)[:_MAX_HUB_REFERENCES]
                )
                for view in views
            ]
            return replace(uncorrected, hub_references=references)

        blocks = []
        for fold in out_of_fold.folds:
            scorer = add_hub_references(fold)
            for pair in _iter_contrastive_blocks([_get_validation_pair(fold, views)], min_count=1):
                keys = [scorer.compute_uncorrected_keys(side, pair[side]) for side in (0, 1)]
                hubness = [scorer._compute_hubness(side, keys[side]) for side in (0, 1)]
                terms = [keys[0] @ keys[1].T, -hubness[0][:, None] - hubness[1]]
                blocks.append(np.stack(terms, dtype=np.float32))
        weights = fit_term_weights(blocks, np.array([1.0, 0.0]), np.array([1.0, 0.3]))
        return replace(
            add_hub_references(out_of_fold.full_fit),
            inverse_temperature=float(weights[0]),
            hub_weight=float(weights[1]),
            offset=_fit_log_odds_offset([combine_terms(terms, weights) for terms in blocks]),
        )

    @property
    def dimension_weights(self) -> np.ndarray:
        """The weight of each embedding dimension in distances."""
        return np.sqrt(np.repeat(self.weights.sum(axis=1) + 1e-6, self.widths) * self._key_variances)

    def compute_keys(self, side: int, embeddings: Array) -> Array:
        """Return float64 vectors whose inner products with those of the other side are the log-odds."""
        embeddings = convert_like(embeddings, embeddings, get_namespace(embeddings).float64)
        keys = self.compute_uncorrected_keys(side, embeddings)
        bias = self.inverse_temperature * keys[:, side - 2] + self.offset / 2
        if self.hub_weight:
            bias = bias - self.hub_weight * self._compute_hubness(side, keys)
        return _append_bias_columns(side, [keys[:, :-2] * self.inverse_temperature**0.5], bias)

    def compute_uncorrected_keys(self, side: int, embeddings: Array) -> Array:
        """Return the keys of the weighted sum alone, in the dtype of `embeddings`."""
        vectors = []
        bias = get_namespace(embeddings).zeros_like(embeddings[:, 0])
        all_factors = self._iter_term_factors(side, embeddings)
        for (ratio_weight, cosine_weight), factors in zip(self.weights.tolist(), all_factors, strict=True):
            if ratio_weight > 0:
                vectors.append(factors.vectors * ratio_weight**0.5)
            if cosine_weight > 0:
                vectors.append(factors.vectors * (factors.cosine_scale[:, None] * cosine_weight**0.5))
            bias = bias + ratio_weight * factors.ratio_bias + cosine_weight * factors.cosine_bias
        return _append_bias_columns(side, vectors, bias)

    @cached_property
    def _key_variances(self) -> np.ndarray:
        return self.correlations / (1 - self.correlations**2)

    @cached_property
    def _key_scales(self) -> np.ndarray:
        return self.scales * np.sqrt(self._key_variances)

    @cached_property
    def _gaussian_constants(self) -> list[tuple[float, float, float]]:
        """Per base model: the ratio's bias at 0, the root mean square key norm, and the ratio's mean bias."""
        constants = []
        for span in widths_to_slices(self.widths):
            correlations = self.correlations[span]
            variances = self._key_variances[span]
            bias = float(-np.log1p(-(correlations**2)).sum() / 4)
            constants.append(
                (bias, float(variances.sum() ** 0.5), bias - float(variances @ correlations) / 2)
            )
        return constants

    def _iter_term_factors(self, side: int, embeddings: Array) -> Iterator[_TermFactors]:
        scaled = embeddings * convert_like(self._key_scales, embeddings)[side]
        correlations = convert_like(self.correlations, scaled)
        spans = widths_to_slices(self.widths)
        for span, (bias, typical_norm, mean_bias) in zip(spans, self._gaussian_constants, strict=True):
            vectors = scaled[:, span]
            squares = vectors**2
            # Scaled so that the cosine term is close to the ratio for rows of the typical norm.
            cosine_scale = typical_norm / (squares.sum(axis=1) ** 0.5).clip(min=1e-12)
            yield _TermFactors(vectors, bias - squares @ correlations[span] / 2, cosine_scale, mean_bias)

    def _compute_score_terms(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        terms = np.empty((len(self.widths), 2, len(first), len(second)), np.float32)
        row_factors = self._iter_term_factors(0, first.astype(np.float32, copy=False))
        column_factors = self._iter_term_factors(1, second.astype(np.float32, copy=False))
        for (ratio, cosine), rows, columns in zip(terms, row_factors, column_factors, strict=True):
            np.matmul(rows.vectors, columns.vectors.T, out=ratio)
            np.multiply(ratio, rows.cosine_scale[:, None], out=cosine)
            cosine *= columns.cosine_scale
            cosine += rows.cosine_bias + columns.cosine_bias
            ratio += rows.ratio_bias[:, None]
            ratio += columns.ratio_bias
        return terms.reshape(-1, len(first), len(second))

    @cached_property
    def _reference_keys(self) -> list[np.ndarray]:
        return [
            self.compute_uncorrected_keys(side, references.astype(np.float64))
            for side, references in enumerate(self.hub_references)
        ]

    def _compute_hubness(self, side: int, keys: Array) -> Array:
        reference_keys = self._reference_keys[1 - side]
        if not len(reference_keys):
            return get_namespace(keys).zeros_like(keys[:, 0])
        return compute_log_mean_odds(keys, convert_like(reference_keys, keys))


def get_neighborhoods(out_of_fold: OutOfFoldEmbeddings, fold: FoldEmbeddings, view: int) -> list[np.ndarray]:
    """Return the indices of small clusters of a fold's training rows, in random order."""

    def compute_neighborhoods() -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        embeddings = compute_weighted_embeddings(out_of_fold, fold, view)[fold.train_indices]
        # Frequent rows should count for more, but their copies must stay a minority of every cluster.
        clusters = cluster_rows(embeddings, _MAX_NEIGHBORHOODS, rng, max_copies=(MIN_GROUP_SIZE - 1) // 2)
        return [fold.train_indices[clusters[index]] for index in rng.permutation(len(clusters))]

    return fold.get_cached(("neighborhoods", view), compute_neighborhoods)


def compute_weighted_embeddings(
    out_of_fold: OutOfFoldEmbeddings, fold: FoldEmbeddings, view: int
) -> np.ndarray:
    """Return the dimensions that count most in the view's pair scores, times their weights."""
    view_pairs = [pair for pair in combinations(range(len(fold.embeddings)), 2) if view in pair]
    squares = [_get_uncorrected_scorer(out_of_fold, pair).dimension_weights ** 2 for pair in view_pairs]
    weights = np.sqrt(np.mean(squares, axis=0), dtype=np.float32)
    strongest = np.argsort(-weights)[:_MAX_CLUSTERING_DIMENSIONS]
    return fold.embeddings[view][:, strongest] * weights[strongest]


def compute_max_correlations(folds: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """From each fold's validation variates per view: each dimension's largest correlation over view pairs."""
    sums = [sum(compute_product_sums(*pair) for pair in pairs) for pairs in _iter_view_pairs(folds)]
    return np.max([_fit_decreasing_correlations(np.asarray(total)) for total in sums], axis=0)


def compute_held_out_bits(folds: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """From each fold's validation variates per view: each row's InfoNCE bits, averaged over view pairs."""
    bits = [PairScorer.fit_weights([pairs[0][0].shape[1]], pairs)[1] for pairs in _iter_view_pairs(folds)]
    return np.mean(bits, axis=0)


def compute_product_sums(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the column sums of first * second, first**2 and second**2."""
    operands = ((first, second), (first, first), (second, second))
    return np.array([np.einsum("ij,ij->j", *pair, dtype=np.float64) for pair in operands])


def _get_uncorrected_scorer(out_of_fold: OutOfFoldEmbeddings, views: tuple[int, int]) -> PairScorer:
    def fit_scorer() -> PairScorer:
        pairs = [_get_validation_pair(fold, views) for fold in out_of_fold.folds]
        return PairScorer.fit_weights(out_of_fold.widths, pairs)[0]

    return out_of_fold.full_fit.get_cached(("scorer", views), fit_scorer)


def _get_validation_pair(fold: FoldEmbeddings, views: tuple[int, int]) -> EmbeddingPair:
    return [fold.embeddings[view][fold.validation_indices] for view in views]


def _iter_view_pairs(folds: Sequence[Sequence[np.ndarray]]) -> Iterator[list[EmbeddingPair]]:
    width = min(views[0].shape[1] for views in folds)
    for pair in combinations(range(len(folds[0])), 2):
        yield [[views[view][:, :width] for view in pair] for views in folds]


def _fit_decreasing_correlations(product_sums: np.ndarray) -> np.ndarray:
    """Canonical correlations are non-increasing, so isotonic regression reduces their noise."""
    return scipy.optimize.isotonic_regression(compute_pearson(*product_sums), increasing=False).x.clip(0)


def _append_bias_columns(side: int, vectors: list[Array], bias: Array) -> Array:
    xp = get_namespace(bias)
    columns = [bias[:, None], xp.ones_like(bias[:, None])]
    return xp.concat([*vectors, *(columns[::-1] if side else columns)], axis=1)


def _iter_contrastive_blocks(folds: Sequence[EmbeddingPair], min_count: int) -> Iterator[EmbeddingPair]:
    """Yield the rows in order, in blocks whose rows are each other's negatives."""
    for first, second in folds:
        count = max(-(-len(first) // _CONTRASTIVE_BLOCK_ROWS), min_count // len(folds))
        yield from zip(np.array_split(first, count), np.array_split(second, count), strict=True)


def _fit_log_odds_offset(blocks: list[np.ndarray]) -> float:
    """Fit the intercept of a penalised logistic regression of "is a positive pair" on the scores."""
    row_count = sum(map(len, blocks))
    stride = -(-row_count // 300)
    positives = []
    negatives = []
    for scores in blocks:
        prior_log_odds = -float(np.log(max(len(scores) - 1, 1)))
        positives.append(scores.diagonal() + prior_log_odds)
        sample = scores[::stride][~np.eye(len(scores), dtype=bool)[::stride]]
        negatives.append(sample + prior_log_odds)
    # The negatives are many, so they are counted in bins of 0.1 nats between -100 and 100.
    counts = np.bincount((np.concatenate(negatives).clip(-100, 100) * 10 + 1000).astype(np.intp))
    bins = np.flatnonzero(counts)
    negative_logits = (bins + 0.5) / 10 - 100
    negative_weights = counts[bins] * row_count / sum(len(scores[::stride]) for scores in blocks)
    positive_logits = np.concatenate(positives).astype(np.float64)

    def compute_gradient(offset: float) -> float:
        false_positives = negative_weights @ scipy.special.expit(negative_logits + offset)
        return false_positives - scipy.special.expit(-positive_logits - offset).sum() + offset / 4

    bounds = (-4 * (negative_weights.sum() + 1), 4 * (row_count + 1))
    return float(scipy.optimize.brentq(compute_gradient, *bounds, xtol=1e-4))
