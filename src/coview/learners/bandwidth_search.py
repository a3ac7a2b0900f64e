"""Choosing each kernel's bandwidth (gamma) by cross-validation, with few rows and landmarks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.features.kernels import (
    GAMMA_EXPONENTS,
    MIN_RIDGE_TIMES_ROWS,
    KernelFeatures,
    factorize_landmark_kernel,
)
from coview.fitting.fit_context import FitContext, select_evenly
from coview.fitting.selection_rule import FoldFeatures, score_features
from coview.fitting.view_pipeline import ViewPipeline
from coview.runtime.limits import MIN_ROWS_TO_SELECT, SMALL_SAMPLE_ROWS
from coview.runtime.parameters import UpperBound
from coview.runtime.threads import limit_blas_threads

_GAMMA_FACTOR = 4.0
# Powers of the factor. With a still smaller gamma, rounding hides all but a kernel's linear part.
_STEPS = range(-2, 4)
_MIN_ROWS_FOR_PER_VIEW_GAMMA = 1000
_OPEN_COMPONENT_COUNT = 8


def compute_default_gamma(row_count: int, variance: float, column_count: float) -> float:
    """Few rows per column support only a smooth function, so the kernel widens towards a linear one."""
    return float(np.clip(row_count / (50 * column_count), 0.1, 1)) / variance


def select_bandwidths(
    contexts: Sequence[FitContext],
    scalers: Sequence[list[ViewPipeline]],
    kernels: Sequence[KernelFeatures],
    is_free: Sequence[bool],
    ridges: Sequence[float | None],
    rank: int,
) -> list[KernelFeatures]:
    """The kernels, with the best gamma for each that is free and decays with distance.

    The gammas first move together and then, given enough rows, one at a time.
    """
    dataset = contexts[0].dataset
    exponents = [GAMMA_EXPONENTS.get(k.kernel, 0) * free for k, free in zip(kernels, is_free, strict=True)]
    if not any(exponents) or dataset.total_row_count < MIN_ROWS_TO_SELECT or not contexts[0].fold_count:
        return list(kernels)
    # Fewer landmarks favor wider kernels, so their number grows with the fit's, at a fraction of its cost.
    landmark_count = int(np.clip(rank // 4, np.clip(rank, 16, 64), 256))
    folds = [
        _FoldKernels.from_context(context, fold, pipelines, kernels, landmark_count)
        for context, pipelines in zip(contexts, scalers, strict=True)
        for fold in range(context.fold_count)
    ]
    folds = [fold for fold in folds if len(fold.validation[0]) >= 2]
    if not folds:
        return list(kernels)
    n_components = contexts[0].n_components
    if isinstance(n_components, UpperBound):
        n_components = min(n_components, _OPEN_COMPONENT_COUNT)
    n_components = min(n_components, max(len(folds[0].landmark_indices) // 4, 1))
    min_ridge = MIN_RIDGE_TIMES_ROWS / len(folds[0].train[0])

    @cache
    def score_steps(steps: tuple[int, ...]) -> float:
        powers = [_GAMMA_FACTOR ** (step * exponent) for step, exponent in zip(steps, exponents, strict=True)]
        features = [fold.compute_features(powers) for fold in folds]
        return float(score_features(features, n_components, ridges, min_ridge).mean())

    moves = np.diag(np.sign(exponents)).astype(int)
    best = (0,) * len(kernels)
    with limit_blas_threads(1):
        best = _run_line_search(score_steps, best, moves.sum(axis=0))
        for move in moves if dataset.total_row_count >= _MIN_ROWS_FOR_PER_VIEW_GAMMA else ():
            best = _run_line_search(score_steps, best, move)
    steps = dataset.processes.all_gather(best)[0]
    return [replace(k, gamma=k.gamma * _GAMMA_FACTOR**step) for k, step in zip(kernels, steps, strict=True)]


def _run_line_search(
    score: Callable[[tuple[int, ...]], float], start: tuple[int, ...], move: np.ndarray
) -> tuple[int, ...]:
    """Step along `move`, or against it, for as long as the score rises."""
    while True:
        neighbors = (tuple((start + sign * move).tolist()) for sign in (0, -1, 1))
        best = max((steps for steps in neighbors if set(steps) <= set(_STEPS)), key=score)
        if best == start:
            return best
        start = best


@dataclass
class _FoldKernels:
    """Each view's kernel values of a fold's rows with some of its training rows."""

    train: list[np.ndarray]
    validation: list[np.ndarray]
    landmark_indices: np.ndarray

    @classmethod
    def from_context(
        cls,
        context: FitContext,
        fold: int,
        pipelines: list[ViewPipeline],
        kernels: Sequence[KernelFeatures],
        landmark_count: int,
    ) -> "_FoldKernels":
        indices, validation = context.subsample_fold(fold, SMALL_SAMPLE_ROWS)
        # Rows are read in their stored order, which is the fast one.
        landmark_rows = np.sort(select_evenly(indices, landmark_count))
        indices = np.sort(indices)
        blocks = context.dataset.select_rows(landmark_rows).gather_views()
        pipelines = [
            replace(pipeline, features=replace(kernel, landmarks=pipeline.preprocess_rows(block)))
            for pipeline, kernel, block in zip(pipelines, kernels, blocks, strict=True)
        ]

        def compute_kernel_values(rows: MultiViewDataset) -> list[np.ndarray]:
            local = [
                list(map(ViewPipeline.compute_features, pipelines, views)) for _, views in rows.iter_blocks()
            ]
            return [
                np.concatenate(view) for view in zip(*chain(*rows.processes.all_gather(local)), strict=True)
            ]

        train = compute_kernel_values(context.dataset.select_rows(indices))
        return cls(train, compute_kernel_values(validation), np.searchsorted(indices, landmark_rows))

    def compute_features(self, powers: Sequence[float]) -> FoldFeatures:
        """Whitened Nystrom features. Another gamma only raises the kernel values to a power."""
        train_features, validation_features = [], []
        for train, validation, power in zip(self.train, self.validation, powers, strict=True):
            values = np.vstack([train, validation]) ** power
            features = factorize_landmark_kernel(values[self.landmark_indices]).whiten_columns(values.T).T
            train_features.append(features[: len(train)])
            validation_features.append(features[len(train) :])
        return train_features, validation_features
