"""The linear learner: ridge CCA of the scaled columns."""

from dataclasses import dataclass

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.features.kernels import KernelFeatures, drop_redundant_landmarks
from coview.fitting.cca_problem import CCAProblem
from coview.fitting.fit_context import FitContext
from coview.fitting.head_training import Prediction
from coview.fitting.view_pipeline import ViewPipeline
from coview.learners.closed_form import ClosedFormLearner, with_features
from coview.preprocessing.outliers import fit_robust_scaler
from coview.runtime.device import resolve_device
from coview.runtime.limits import MAX_FEATURES


@dataclass(kw_only=True)
class LinearLearner(ClosedFormLearner):
    """With `clips_outliers`, a view that has outlying values is winsorized, as it is for networks."""

    clips_outliers: bool = False

    @property
    def prediction(self) -> Prediction:
        # A ridge that the user chose asks for the textbook's model and its prediction.
        return "linear" if self.needs_validation else "components"

    def count_features(self, dataset: MultiViewDataset) -> list[int]:
        return [min(count, dataset.total_row_count) for count in dataset.column_counts]

    def check_size(self, dataset: MultiViewDataset) -> None:
        row_count = dataset.total_row_count
        job = f"LinearCCA on {row_count:,} rows of {sum(dataset.column_counts):,} columns"
        remedy = "Reduce the columns first, as with preprocess=coview.preprocessing.Reduce(200)."
        if max(self.count_features(dataset)) > MAX_FEATURES:
            raise ValueError(f"{job} is past the limit of {MAX_FEATURES:,} of both in one view. {remedy}")
        self.check_memory(dataset, job, remedy, uses_landmarks=max(dataset.column_counts) > row_count)

    def fit_scalers(self, context: FitContext, clip_rare_columns: bool = True) -> list[ViewPipeline]:
        if not (self.clips_outliers and self.scale):
            # The textbook's model is linear everywhere.
            return super().fit_scalers(context, clip_rare_columns=None in self.ridges)
        has_outliers = []
        for view, summary in enumerate(context.summaries):
            extremes = np.stack([summary.minimum, summary.maximum]).astype(np.float64)
            clipped = fit_robust_scaler(context.dataset.select_views(view), summary).clip_and_impute(extremes)
            has_outliers.append(not np.allclose(clipped, np.nan_to_num(extremes)))
        return context.fit_scalers(
            ["robust" if clips else "standard" for clips in has_outliers], self.confounds
        )

    def build_problem(self, context: FitContext, pipelines: list[ViewPipeline]) -> CCAProblem:
        dataset = context.dataset
        flops = dataset.total_row_count * sum(self.count_features(dataset)) * sum(dataset.column_counts)
        device = resolve_device(self.device, flops)
        if max(dataset.column_counts) > dataset.total_row_count:
            spans = [
                _build_row_span(dataset.select_views(view), pipeline)
                for view, pipeline in enumerate(pipelines)
            ]
            feature_maps, penalties = zip(*spans, strict=True)
            return CCAProblem(with_features(pipelines, feature_maps), list(penalties), device=device)
        min_ridges = [1e-4 * pipeline.scaler.variance / pipeline.input_width for pipeline in pipelines]
        uses_float32 = self.can_use_float32(context, flops, min_ridges)
        uses_float32 &= all(pipeline.scaler.suits_float32 for pipeline in pipelines)
        has_missing_values = any(summary.has_missing_values for summary in context.summaries)
        return CCAProblem(
            pipelines,
            dtype=np.float32 if uses_float32 else np.float64,
            device=device,
            uses_raw_moments=self.confounds is None and not has_missing_values and not self.clips_outliers,
        )


def _build_row_span(
    view: MultiViewDataset, pipeline: ViewPipeline
) -> tuple[KernelFeatures | None, np.ndarray | None]:
    """For a wide view, one feature per row and their ridge penalty: no matrix is columns x columns."""
    if view.column_counts[0] <= view.total_row_count:
        return None, None
    return drop_redundant_landmarks(
        KernelFeatures(pipeline.preprocess_rows(view.gather_views()[0], np.float64))
    )
