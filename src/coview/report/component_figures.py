"""The embeddings and loadings of a model on a subsample, and the figures drawn from them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coview.data.dataset import MultiViewDataset
from coview.estimators import get_method
from coview.evaluation.heldout import HeldOutResult
from coview.evaluation.loadings import column_strengths
from coview.evaluation.model_utils import get_metadata_kwargs, transform_view, with_imputation
from coview.evaluation.stability import Stability
from coview.preprocessing.step import apply_steps
from coview.report import figures
from coview.report.plot_utils import format_label

MAX_PLOTTED_COMPONENTS = 3
_MAX_HEATMAP_COLUMNS = 36


@dataclass
class ComponentFigures:
    """The inputs of the component figures. `labels` covers the whole dataset, not only `subsample`."""

    model: Any
    subsample: MultiViewDataset
    view_titles: list[str]
    labels: np.ma.MaskedArray | None
    stability: Stability | None

    @cached_property
    def view_embeddings(self) -> dict[int, np.ndarray]:
        views = self.model.encoded_views_
        return {view: np.nan_to_num(transform_view(self.model, self.subsample, view)) for view in views}

    @cached_property
    def joint_embedding(self) -> np.ndarray:
        metadata = get_metadata_kwargs(self.subsample)
        return np.nan_to_num(with_imputation(self.model).transform_joint(*self.subsample.sources, **metadata))

    @cached_property
    def column_names(self) -> list[list[str]]:
        return [self.model.named_columns(view).names for view in range(len(self.view_titles))]

    @cached_property
    def column_values(self) -> list[np.ndarray]:
        """Each view after the last preprocessing step whose output columns have names."""
        pipelines = [
            steps[: self.model.named_columns(view).n_steps]
            for view, steps in enumerate(self.model.preprocess_)
        ]
        return apply_steps(self.subsample, pipelines).read_rows()

    @property
    def subsample_labels(self) -> np.ma.MaskedArray | None:
        return None if self.labels is None else self.labels[self.subsample.row_indices]

    def compute_loadings(self, view: int, *, nonlinear: bool = False, count: int | None = None) -> np.ndarray:
        """The loadings on the first `count` components, from the rows that have the view."""
        embedding = self.view_embeddings.get(view, self.view_embeddings[0])
        has_view = ~np.isnan(self.column_values[view]).all(axis=1)
        return column_strengths(
            self.column_values[view][has_view], embedding[has_view, :count], curved=nonlinear
        )

    def compute_masked_loadings(self, view: int, *, nonlinear: bool = False) -> np.ndarray:
        """The loadings on the plotted components, with 0 for the columns that have no weight."""
        loadings = self.compute_loadings(view, nonlinear=nonlinear, count=MAX_PLOTTED_COMPONENTS)
        return np.where(self._get_nonzero_weight_mask(view), loadings, 0)

    def get_selection_frequencies(self, view: int, component: int) -> np.ndarray | None:
        return None if self.stability is None else self.stability.frequencies[view][:, component]

    def plot_overview(self) -> dict[str, Axes]:
        """The figures that combine all views, by name."""
        views = range(len(self.view_titles))
        loadings = [self.compute_loadings(view) for view in views]
        axes = {}
        if self.model.n_components_ > 1:
            axes["components"] = figures.plot_components(self.joint_embedding, self.subsample_labels)
            masks = [self._get_nonzero_weight_mask(view)[:, :2].any(axis=1, keepdims=True) for view in views]
            points = [np.where(masks[view], loadings[view], 0) for view in views]
            axes["correlation-circle"] = figures.plot_correlation_circle(
                points, self.column_names, self.view_titles
            )
        explained = [np.sum(matrix**2, axis=0) / max(matrix.any(axis=1).sum(), 1) for matrix in loadings]
        axes["variance-explained"] = figures.plot_variance_explained(explained, self.view_titles)
        tabular_views = [view for view in views if len(self.model.view_shapes_[view]) == 1]
        columns = []
        names = []
        for view in tabular_views:
            count = _MAX_HEATMAP_COLUMNS // len(tabular_views)
            for index in _select_columns_round_robin(self.compute_masked_loadings(view), count):
                columns.append(self.column_values[view][:, index])
                names.append(f"{self.column_names[view][index]} ({self.view_titles[view]})")
        if columns:
            axes["heatmap"] = figures.plot_heatmap(np.column_stack(columns), names, self.subsample_labels)
        return axes

    def plot_all_figures(self, heldout: HeldOutResult) -> dict[str, Figure]:
        """Every figure, by the stem of its file name."""
        axes: dict[str, Any] = self.plot_overview()
        for view in self.view_embeddings:
            for component, loadings in enumerate(self.compute_masked_loadings(view).T):
                frequencies = self.get_selection_frequencies(view, component)
                ax = figures.plot_loadings(loadings, self.column_names[view], frequencies)
                title = f"{format_label(self.view_titles[view])}, component {component + 1}"
                ax.set_title(title, fontsize="medium", parse_math=False)
                axes[f"loadings-view{view}-component{component + 1}"] = ax
        result = {name: ax.get_figure(root=True) for name, ax in axes.items()}
        if not get_method(self.model).one_sided:
            labels = None if self.labels is None else self.labels[heldout.row_indices]
            for component in range(min(MAX_PLOTTED_COMPONENTS, len(heldout.correlations))):
                figure = figures.plot_view_pairs(
                    heldout.scores, self.view_titles, labels, component=component
                )
                result[f"views-component{component + 1}"] = figure
        return result

    def _get_nonzero_weight_mask(self, view: int) -> np.ndarray:
        weights = self.model.column_weights(view)
        return np.ones((1, 1), bool) if weights is None else weights[:, :MAX_PLOTTED_COMPONENTS] != 0


def _select_columns_round_robin(loadings: np.ndarray, count: int) -> list[int]:
    """Each component's strongest column, then each one's second strongest, and so on."""
    order = np.argsort(-np.abs(loadings), axis=0, kind="stable")[:count]
    return list(dict.fromkeys(order[np.take_along_axis(loadings, order, axis=0) != 0].tolist()))[:count]
