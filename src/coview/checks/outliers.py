"""Outliers: a few rows or values so extreme that they would determine every correlation."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np

from coview.checks import get_check_sample_size
from coview.data.dataset import MultiViewDataset
from coview.data.sources import LazyArray, RowIndexer, RowSource
from coview.data.standardization import compute_column_quantiles
from coview.preprocessing import Blank, Log, Step
from coview.preprocessing.candidates import propose_pipelines
from coview.preprocessing.step import apply_steps
from coview.runtime.parameters import is_auto

_MIN_ROWS = 30
_MIN_Z_SCORE = 6
# Tukey's fence on the logarithms of the rows' largest z-scores, so that heavy tails raise the threshold.
_IQR_MULTIPLIER = 2.5
_MAX_OUTLIER_FRACTION = 0.1
_MIN_CLUSTER_ROWS, _MIN_COSINE_SIMILARITY = 8, 0.7
_MAX_COMPARED_ROWS = 1000


@dataclass(frozen=True)
class _RobustScaler:
    """Robust z-scores of one view, and the z-score above which a value may be an outlier."""

    center: np.ndarray
    inverse_scale: np.ndarray
    threshold: float = np.inf

    @classmethod
    def fit(cls, table: np.ndarray) -> "_RobustScaler":
        low, q1, median, q3, high = compute_column_quantiles(table, [0.1, 0.25, 0.5, 0.75, 0.9])
        # A mostly constant or zero-inflated column has no scale.
        has_scale = (q1 < q3) & (low < median) & (median < high)
        # The outer deciles of a Gaussian are 2.56 standard deviations apart.
        scaler = cls(np.nan_to_num(median), 2.56 / np.where(has_scale, high - low, np.inf))
        lower, upper = np.quantile(np.abs(scaler.transform(table)).max(axis=1), [0.25, 0.75])
        if len(table) < _MIN_ROWS or lower == 0:
            return scaler
        return replace(scaler, threshold=max(upper * (upper / lower) ** _IQR_MULTIPLIER, _MIN_Z_SCORE))

    def transform(self, rows: np.ndarray) -> np.ndarray:
        return np.nan_to_num((rows - self.center) * self.inverse_scale)


class OutlierDetector:
    """Finds outliers after the transforms that the model will use, and clips values or excludes rows."""

    def __init__(self, sample: MultiViewDataset, chains: list[list[Any]]) -> None:
        self._sample = sample.subsample_rows(get_check_sample_size(sample.column_counts))
        self._transforms = [_fit_transforms(self._sample, view, chain) for view, chain in enumerate(chains)]
        self._tables = self._transform(self._sample).read_rows()
        self._scalers = list(map(_RobustScaler.fit, self._tables))

    def clean_dataset(
        self, dataset: MultiViewDataset, masked: MultiViewDataset
    ) -> tuple[MultiViewDataset, np.ndarray, list[str]]:
        """The clipped dataset, the rows to exclude, and notes. `masked` is the same without sentinels."""

        def format_rows(rows: np.ndarray) -> str:
            listed = ", ".join(str(dataset.row_indices[row]) for row in rows[:5])
            return f"{listed}{', ...' if len(rows) > 5 else ''} (counted from 0)"

        excluded, clipped, masks = self._find_outliers(self._transform(masked))
        notes = []
        if len(excluded):
            notes.append(f"Excluded {len(excluded):,} outlier row(s): {format_rows(excluded)}.")
        if len(clipped):
            count = sum(mask.sum() for mask in masks)
            notes.append(
                f"Clipped {count:,} outlier value(s) to the column's range, in row(s) {format_rows(clipped)}."
            )
            sources = [
                self._clip_values(s, view, clipped, masks[view]) for view, s in enumerate(dataset.sources)
            ]
            dataset = replace(dataset, sources=sources)
        return dataset, excluded, notes

    def _find_outliers(self, dataset: MultiViewDataset) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """The rows to exclude, the rows to clip, and per view the (those rows, columns) mask to clip.

        A row is excluded if two views are extreme, or over half of the columns of one.
        """
        thresholds = np.array([[scaler.threshold] for scaler in self._scalers])
        distances = np.hstack(
            [[np.abs(z).max(axis=1) for z in self._compute_z_scores(b)] for _, b in dataset.iter_blocks()]
        )
        cutoffs = np.array([[_find_gap(view)] for view in distances / thresholds]) * thresholds
        candidates = np.flatnonzero((distances >= cutoffs).any(axis=0))
        if len(candidates) == 0:
            return candidates, candidates, []
        references = np.flatnonzero((2 * distances > thresholds).any(axis=0))
        references = np.sort(np.random.default_rng(0).permutation(references)[:_MAX_COMPARED_ROWS])
        reference_scores = self._compute_z_scores(dataset.read_rows(references))
        excluded, clipped, masks = [], [], []
        for rows in np.array_split(candidates, -(-len(candidates) // _MAX_COMPARED_ROWS)):
            scores = self._compute_z_scores(dataset.read_rows(rows))
            is_isolated = ~_is_clustered(
                scores, reference_scores, (distances[:, rows] / thresholds).argmax(0)
            )
            is_extreme = [np.abs(z) > threshold for z, threshold in zip(scores, thresholds, strict=True)]
            is_corrupt = np.sum([mask.any(axis=1) for mask in is_extreme], axis=0) >= 2
            for mask, scaler in zip(is_extreme, self._scalers, strict=True):
                is_corrupt |= mask.sum(axis=1) > max(np.count_nonzero(scaler.inverse_scale) / 2, 1)
            excluded.append(rows[is_isolated & is_corrupt])
            clipped.append(rows[is_isolated & ~is_corrupt])
            masks.append([mask[is_isolated & ~is_corrupt] for mask in is_extreme])
        return np.hstack(excluded), np.hstack(clipped), list(map(np.vstack, zip(*masks, strict=True)))

    def _clip_values(self, source: RowSource, view: int, rows: np.ndarray, mask: np.ndarray) -> RowSource:
        """The source with the masked values of these rows clipped to the range of their columns' inliers."""
        if not mask.any():
            return source
        scaler = self._scalers[view]
        scores = scaler.transform(self._tables[view])
        inliers = np.where(np.abs(scores) > scaler.threshold, np.nan, self._sample.sources[view].read_dense())
        low, high = np.fmin.reduce(inliers), np.fmax.reduce(inliers)

        def read_clipped(indexer: RowIndexer) -> np.ndarray:
            block = source.read_dense(indexer).copy()
            indices = np.arange(indexer.start, indexer.stop) if isinstance(indexer, slice) else indexer
            hits = np.isin(indices, rows)
            is_clipped = mask[np.searchsorted(rows, indices[hits])]
            block[hits] = np.where(is_clipped, block[hits].clip(low, high), block[hits])
            return block

        values = LazyArray(source.shape, source.dtype, read_clipped)
        return RowSource(values, source.columns, category_labels=source.category_labels, steps=source.steps)

    def _transform(self, dataset: MultiViewDataset) -> MultiViewDataset:
        return replace_sparse_views(apply_steps(dataset, self._transforms), self._sample)

    def _compute_z_scores(self, blocks: list[np.ndarray]) -> list[np.ndarray]:
        return [scaler.transform(block) for scaler, block in zip(self._scalers, blocks, strict=True)]


def replace_sparse_views(dataset: MultiViewDataset, sample: MultiViewDataset) -> MultiViewDataset:
    """The dataset with one column of zeros for each view that is sparse in `sample`, and so not checked."""
    placeholder = RowSource(np.zeros((len(dataset), 1)))
    sources = zip(dataset.sources, sample.sources, strict=True)
    return replace(dataset, sources=[placeholder if probe.is_sparse else source for source, probe in sources])


def _fit_transforms(sample: MultiViewDataset, view: int, chain: list[Any]) -> list[Step]:
    """The leading steps that keep the view's columns. "auto" is its default proposal, or else a logarithm."""
    source = sample.sources[view]
    if source.is_sparse:
        return []
    steps = [step for step in chain if not is_auto(step)]
    if len(steps) < len(chain):
        steps += [s for s in propose_pipelines(sample, view, 1)[1][0] if not s.sets_scale] or [
            Log(only_skewed=True)
        ]
    # Category codes have no outliers.
    masks = [Blank(None, list(source.category_labels))] if source.category_labels else []
    transforms: list[Step] = []
    for step in takewhile(lambda step: not (step.sets_scale or step.reach), steps):
        fitted = step.fit(apply_steps(sample, [[]] * view + [transforms]), view)
        if fitted.output(source.schema).column_count != source.column_count:
            break
        transforms.append(fitted)
    return transforms + masks


def _find_gap(distances: np.ndarray) -> float:
    """The smallest distance above 1 that is twice the next smaller one; a heavy tail has no such gap."""
    top = np.sort(distances)[-int(_MAX_OUTLIER_FRACTION * len(distances)) - 1 :]
    return top[1:][top[1:] > np.maximum(2 * top[:-1], 1)].min(initial=np.inf)


def _is_clustered(
    scores: list[np.ndarray], references: list[np.ndarray], extreme_views: np.ndarray
) -> np.ndarray:
    """Whether enough reference rows are extreme in each row's direction, and alike in another view too."""
    is_clustered = np.zeros(len(extreme_views), bool)
    for view, (rows, others) in enumerate(zip(scores, references, strict=True)):
        norms = np.linalg.norm(rows, axis=1, keepdims=True)
        other_norms = np.linalg.norm(others, axis=1)
        is_similar = (rows @ others.T > _MIN_COSINE_SIMILARITY * norms * other_norms) & (
            3 * other_norms > norms
        )
        counts = is_similar.sum(axis=1)
        for other_view in references[:view] + references[view + 1 :]:
            agreement = np.abs(is_similar @ np.sign(other_view)).max(axis=1)
            # A view without a scale is no evidence against a cluster.
            agrees = (agreement >= np.minimum(3.5 * np.sqrt(counts), 0.9 * counts)) | (not other_view.any())
            is_clustered |= (extreme_views == view) & (counts >= _MIN_CLUSTER_ROWS) & agrees
    return is_clustered
