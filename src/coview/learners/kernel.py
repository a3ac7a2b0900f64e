"""The kernel learner: exact, Nystrom and random Fourier kernel CCA."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from coview.data.blocks import get_observed_row_mask
from coview.data.dataset import MultiViewDataset, compute_max_sample_rows
from coview.features.centroids import compute_centroids
from coview.features.fourier import FourierFeatures
from coview.features.kernels import MIN_RIDGE_TIMES_ROWS, KernelFeatures, drop_redundant_landmarks
from coview.fitting.cca_problem import FLOAT32_TOLERANCE, CCAProblem
from coview.fitting.fit_context import FitContext
from coview.fitting.state import FittedState
from coview.fitting.view_pipeline import ViewPipeline
from coview.learners import landmark_count_search
from coview.learners.bandwidth_search import compute_default_gamma, select_bandwidths
from coview.learners.closed_form import ClosedFormLearner, with_features
from coview.preprocessing.scaling import ScalingMethod
from coview.runtime.device import resolve_device
from coview.runtime.limits import MAX_FEATURES, MIN_GROUP_SIZE
from coview.runtime.threads import parallel_map

_DEFAULT_RANK = 1000
# So many columns have 860 linear and quadratic terms, which the default rank spans.
_MAX_COLUMNS_FOR_LOW_RANK = 40


@dataclass(kw_only=True)
class KernelLearner(ClosedFormLearner):
    """The settings of `KernelCCA`, one per view; a gamma or a rank of `None` is chosen from the data."""

    kernels: Sequence[str]
    gammas: Sequence[float | None]
    ranks: Sequence[int | None]
    degree: int = 3
    approximation: str = "auto"

    @property
    def needs_validation(self) -> bool:
        return None in self.ridges or None in self.gammas

    def count_features(self, dataset: MultiViewDataset) -> list[int]:
        row_count = dataset.total_row_count
        if self.approximation == "exact":
            return [row_count] * len(self.ranks)
        default = _DEFAULT_RANK if row_count < 20_000 else 2 * _DEFAULT_RANK
        ranks = [rank or default for rank in self.ranks]
        return ranks if self.approximation == "fourier" else [min(rank, row_count) for rank in ranks]

    def check_size(self, dataset: MultiViewDataset) -> None:
        rank = max(self.count_features(dataset))
        job, remedy = f"KernelCCA of rank {rank:,}", "Use a smaller rank, such as 2000."
        if self.approximation == "exact":
            job, remedy = f"Exact KernelCCA on {rank:,} rows", "Use approximation='nystroem'."
        if rank > MAX_FEATURES:
            raise ValueError(f"{job} is past the limit of {MAX_FEATURES:,}. {remedy}")
        self.check_memory(dataset, job, remedy, uses_landmarks=True)

    def get_scaling_methods(self, context: FitContext) -> list[ScalingMethod]:
        return ["standard" if kernel == "linear" else "robust" for kernel in self.kernels]

    def tune(self, contexts: Sequence[FitContext], scalers: Sequence[list[ViewPipeline]]) -> Self:
        context, pipelines = contexts[0], scalers[0]
        dataset = context.dataset
        initial = []
        for pipeline, name, gamma in zip(pipelines, self.kernels, self.gammas, strict=True):
            variance = pipeline.scaler.variance
            column_count = variance if self.scale else pipeline.input_width
            gamma = gamma or compute_default_gamma(dataset.total_row_count, variance, column_count)
            initial.append(KernelFeatures(np.empty((0, pipeline.input_width)), name, gamma, self.degree))
        is_free = [gamma is None for gamma in self.gammas]
        kernels = select_bandwidths(
            contexts, scalers, initial, is_free, self.ridges, min(self.count_features(dataset))
        )
        ranks = list(self.ranks)
        if self.approximation not in ("exact", "fourier"):
            if not any(ranks) and max(dataset.column_counts) <= _DEFAULT_RANK:
                ranks = [landmark_count_search.select_landmark_count(context, pipelines, kernels)] * len(
                    ranks
                )
            for view, (kernel, start) in enumerate(zip(kernels, initial, strict=True)):
                # A widened RBF kernel spans little but the quadratics.
                is_widened = kernel.kernel == "rbf" and kernel.gamma < start.gamma
                if is_widened and dataset.column_counts[view] <= _MAX_COLUMNS_FOR_LOW_RANK:
                    ranks[view] = ranks[view] or _DEFAULT_RANK
        return replace(self, gammas=[kernel.gamma for kernel in kernels], ranks=ranks)

    def build_problem(self, context: FitContext, pipelines: list[ViewPipeline]) -> CCAProblem:
        row_count = context.dataset.total_row_count
        dataset = context.training_dataset
        ranks = self.count_features(dataset)
        flops = row_count * (sum(ranks) ** 2 + 2 * float(np.dot(ranks, dataset.column_counts)))
        # Of the kernels, only the RBF has bounded values that are smooth in the distance.
        allows_float32 = set(self.kernels) == {"rbf"}
        allows_float32 &= self.can_use_float32(context, flops, [FLOAT32_TOLERANCE] * len(ranks))
        kernels = [
            KernelFeatures(np.empty((0, pipeline.input_width)), kernel, gamma or 0.0, self.degree)
            for pipeline, kernel, gamma in zip(pipelines, self.kernels, self.gammas, strict=True)
        ]
        rng = np.random.default_rng(context.seed)
        penalties = None
        if self.approximation == "fourier":
            feature_maps: Sequence = [
                FourierFeatures.from_kernel(
                    kernel, rank, np.float32 if allows_float32 and width > 50 else np.float64, rng
                )
                for kernel, rank, width in zip(kernels, ranks, dataset.column_counts, strict=True)
            ]
        else:
            landmarks = self._select_landmarks(dataset, pipelines, ranks, rng)
            factorized = [
                drop_redundant_landmarks(replace(kernel, landmarks=points), allows_float32)
                for kernel, points in zip(kernels, landmarks, strict=True)
            ]
            feature_maps, penalties = map(list, zip(*factorized, strict=True))
        return CCAProblem(
            with_features(pipelines, feature_maps),
            penalties,
            min_ridge=MIN_RIDGE_TIMES_ROWS / row_count,
            dtype=np.result_type(*(features.dtype for features in feature_maps)).type,
            device=resolve_device(self.device, flops),
        )

    def complete_state(self, state: FittedState) -> None:
        state.gammas = [gamma or 0.0 for gamma in self.gammas]

    def _select_landmarks(
        self,
        dataset: MultiViewDataset,
        pipelines: list[ViewPipeline],
        ranks: list[int],
        rng: np.random.Generator,
    ) -> list[np.ndarray]:
        """Random rows, or means of similar rows, which carry less noise and reveal no training row."""
        row_count = dataset.total_row_count
        samples, uses_centroids = [], []
        for view, rank in enumerate(ranks):
            max_rows = min(row_count, compute_max_sample_rows([dataset.column_counts[view]]))
            is_affordable = self.approximation == "auto" and MIN_GROUP_SIZE * rank <= max_rows
            uses_centroids.append(is_affordable or self.approximation == "centroids")
            count = min(MIN_GROUP_SIZE * rank, row_count) if uses_centroids[-1] else rank
            indices = np.sort(rng.choice(row_count, count, replace=False))
            (rows,) = dataset.select_views(view).select_rows(indices).gather_views()
            is_observed = get_observed_row_mask(rows)
            samples.append(rows[is_observed] if is_observed.any() else rows)
        generators = rng.spawn(len(ranks))

        def compute_landmarks(view: int) -> np.ndarray:
            points = pipelines[view].preprocess_rows(samples[view])
            return (
                compute_centroids(points, ranks[view], generators[view]) if uses_centroids[view] else points
            )

        # Clustering keeps only one core busy.
        return parallel_map(compute_landmarks, range(len(ranks)))
