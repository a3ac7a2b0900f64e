"""The self-contained HTML report of a model's held-out correlations, embeddings and loadings."""

from base64 import b64encode
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import combinations
from math import prod
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

import coview
from coview.data.dataset import MultiViewDataset, compute_max_sample_rows
from coview.estimators import get_method
from coview.evaluation.heldout import HeldOutResult
from coview.evaluation.labels import validate_labels
from coview.evaluation.model_utils import align_columns_to_model, get_component_order
from coview.evaluation.p_values import ALPHA
from coview.evaluation.redundancy import MIN_ROWS, redundancy
from coview.evaluation.significance import SignificanceResult, describe_unrelated_views, significance
from coview.evaluation.stability import MIN_STABLE_FREQUENCY, Stability, stability
from coview.report import plots
from coview.report.component_figures import MAX_PLOTTED_COMPONENTS, ComponentFigures
from coview.report.plot_utils import FIGURE_FORMATS, find_largest, replace_invalid_characters, save_figure
from coview.runtime.atomic import write_atomically
from coview.runtime.limits import SMALL_SAMPLE_ROWS
from coview.runtime.parameters import validate_choice

_TOP_COLUMN_COUNT = 8
_MAX_REDUNDANCY_COMPONENTS = 32
_REDUNDANCY_THRESHOLD = 0.5
_CAPTIONS = {
    "components": "The first two components of the joint embedding",
    "correlation-circle": "The columns of each view with the largest loadings",
    "variance-explained": "The fraction of each view's variance that a component explains",
    "heatmap": "The columns with the largest loadings, ordered by hierarchical clustering",
}
_CURVE_TITLES = {
    "loss": "Training loss (lower is better)",
    "val_score": "Validation score (higher is better)",
}


@dataclass(frozen=True)
class _InlineImage:
    """A plot as a data URI, with its caption and the (color, text) entries of its legend."""

    data_uri: str
    caption: str
    legend_entries: list[tuple[str, str]]

    @classmethod
    def from_axes(cls, ax: Axes, caption: str, *, html_legend: bool = False) -> "_InlineImage":
        entries = []
        legend = ax.get_legend()
        # The browser can wrap a long legend.
        if html_legend and legend:
            for line, text in zip(legend.get_lines(), legend.get_texts(), strict=True):
                entries.append((to_hex(line.get_color()), text.get_text()))
            legend.remove()
        figure = ax.get_figure(root=True)
        assert figure is not None
        buffer = BytesIO()
        save_figure(figure, buffer, "svg")
        return cls("data:image/svg+xml;base64," + b64encode(buffer.getvalue()).decode(), caption, entries)


def write_report(
    model: Any,
    X: Any,
    y: Any,
    path: str | Path,
    *,
    new_pairs: bool = False,
    labels: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    sequences: ArrayLike | None = None,
    covariates: Any = None,
    outcome: Any = None,
    allow: Collection[str] = (),
    view_titles: Sequence[str] | None = None,
    title: str | None = None,
    notes: Sequence[str] = (),
    figures: str | Path | None = None,
    figure_format: str = "svg",
    random_state: int | None = 0,
) -> SignificanceResult:
    """Write the HTML report of a fitted model, and return the significance test that it shows.

    Args:
        model: Any fitted coview estimator; it is not modified.
        X: View 0.
        y: View 1, or `coview.Views` of the other views.
        path: The HTML file. It embeds all its images, runs no script and loads no resource.
        new_pairs: True if the model was fitted on none of these rows or groups. Otherwise the held-out
            metrics come from cross-validation.
        labels: A class or a number per row, which colors the points; by default the outcome. A pandas
            Series is aligned by its index.
        groups: A label per row. Splits, permutations and resamples keep each group together.
        sequences: As in an estimator's `fit`.
        covariates: As in an estimator's `fit`.
        outcome: As in `held_out`.
        allow: As in `held_out`.
        view_titles: The view names.
        title: The page heading.
        notes: Sentences to show under the summary.
        figures: A directory in which to save each figure as a separate file.
        figure_format: "svg", "pdf" or "png".
        random_state: Seeds the subsamples, folds, permutations and t-SNE.
    """
    check_is_fitted(model)
    validate_choice("figure_format", figure_format, FIGURE_FORMATS)
    dataset = MultiViewDataset.from_inputs(
        X, y, groups, sequences=sequences, covariates=covariates, outcome=outcome
    )
    labels = dataset.outcome if labels is None else labels
    row_labels = None if labels is None else validate_labels(labels, len(dataset), dataset.index)
    dataset = align_columns_to_model(dataset, model)
    titles = list(view_titles or dataset.view_names or (f"View {view}" for view in range(model.n_views_)))
    if len(titles) != model.n_views_:
        raise ValueError(
            f"view_titles must have a title for each of {model.n_views_} views, not {len(titles)}."
        )

    # Opened first, so that an invalid path raises before the computation.
    with write_atomically(path) as temp_path:
        row_count = min(SMALL_SAMPLE_ROWS, compute_max_sample_rows(dataset.column_counts))
        subsample = dataset.load_subsample(row_count, np.random.default_rng(random_state))
        subsample.validate_values(model.missing != "error")
        titled_dataset = replace(dataset, view_names=titles)
        test = significance(
            model, titled_dataset, new_pairs=new_pairs, allow=allow, random_state=random_state
        )
        column_stability = _compute_optional_stability(model, dataset, allow, random_state)
        components = ComponentFigures(model, subsample, titles, row_labels, column_stability)
        page = _render_page(components, test, title, notes, random_state)
        temp_path.write_text(replace_invalid_characters(page), encoding="utf-8")
        if figures is not None:
            Path(figures).mkdir(parents=True, exist_ok=True)
            for name, figure in components.plot_all_figures(test.heldout).items():
                with write_atomically(Path(figures) / f"{name}.{figure_format}") as figure_path:
                    save_figure(figure, figure_path, figure_format)
    return test


def _render_page(
    components: ComponentFigures,
    test: SignificanceResult,
    title: str | None,
    notes: Sequence[str],
    seed: int | None,
) -> str:
    model = components.model
    titles = components.view_titles
    heldout = test.heldout
    training = None if heldout.from_predictions else model.correlations_
    correlation_axes = plots.plot_correlations(
        heldout.correlations, training=training, chance=heldout.chance, interval=(test.lower, test.upper)
    )
    environment = Environment(
        loader=PackageLoader("coview.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"decimal": "{:z.2f}".format, "thousands": "{:,}".format}
    # The summary states the conclusion.
    check_notes = [note for note in heldout.notes if not test.conclusion or note != test.conclusion.message]
    return environment.get_template("report.html").render(
        title=title or f"{type(model).__name__} report",
        notes=[*describe_unrelated_views(heldout, titles), *check_notes, *notes],
        model=model,
        method=type(model).__name__,
        version=coview.__version__,
        titles=titles,
        column_counts=components.subsample.column_counts,
        parameters=_format_model_params(model),
        has_groups=heldout.layout.group_ids.max() + 1 < heldout.n_pairs,
        test=test,
        heldout=heldout,
        training=training,
        alpha=ALPHA,
        correlations=_InlineImage.from_axes(correlation_axes, "Correlation of each component"),
        scores=_render_score_images(heldout, components.labels, titles),
        overview={
            name: _InlineImage.from_axes(ax, _CAPTIONS[name], html_legend=name == "components")
            for name, ax in components.plot_overview().items()
        },
        tsne=_render_tsne_image(components, seed),
        loadings=[_build_loadings_section(components, view) for view in components.view_embeddings],
        stability=components.stability,
        min_frequency=MIN_STABLE_FREQUENCY,
        outcome=_format_outcome_rows(model, titles),
        is_linear=get_method(model).linear,
        redundancy=_build_redundancy_section(components, seed),
        curves=_render_training_curves(getattr(model, "history_", None) or {}),
    )


def _format_model_params(model: Any) -> dict[str, str]:
    # A checkpoint path describes the user's machine, not the model.
    params = {name: value for name, value in model.get_params(deep=False).items() if name != "checkpoint_dir"}
    return {name: shorten(str(value), 80, placeholder=" …") for name, value in params.items()}


def _render_score_images(
    heldout: HeldOutResult, labels: np.ma.MaskedArray | None, titles: list[str]
) -> list[_InlineImage]:
    point_labels = None if labels is None else labels[heldout.row_indices]
    noun = "Direction" if heldout.from_predictions else "Component"
    images = []
    for i, j in combinations(range(len(heldout.scores)), 2):
        names = ("predicted", "true") if heldout.from_predictions else (titles[i], titles[j])
        subject = " and ".join(titles[1:]) if heldout.from_predictions else f"{titles[j]} against {titles[i]}"
        for component in range(min(MAX_PLOTTED_COMPONENTS, heldout.scores[0].shape[1])):
            first, second = heldout.scores[i][:, component], heldout.scores[j][:, component]
            caption = f"{noun} {component + 1}: {subject}, r\u00a0=\u00a0{np.mean(first * second):z.2f}"
            ax = plots.plot_scores(first, second, point_labels, names=names)
            images.append(_InlineImage.from_axes(ax, caption, html_legend=True))
    return images


def _render_tsne_image(components: ComponentFigures, seed: int | None) -> _InlineImage | None:
    embedding = components.joint_embedding
    # Two components are already plotted directly.
    if len(embedding) < MIN_ROWS or embedding.shape[1] <= 2:
        return None
    # t-SNE is the slowest part of the report.
    row_count = min(len(embedding), SMALL_SAMPLE_ROWS // 2)
    ax = plots.plot_tsne(embedding, components.subsample_labels, max_points=row_count, random_state=seed)
    ax.set_axis_off()
    return _InlineImage.from_axes(ax, f"t-SNE of all components, {row_count:,} rows", html_legend=True)


def _compute_optional_stability(
    model: Any, dataset: MultiViewDataset, allow: Collection[str], seed: int | None
) -> Stability | None:
    """None if stability selection would retrain networks, or is not possible on this dataset."""
    if get_method(model).deep or "deep" in getattr(model, "members_", ()):
        return None
    with suppress(ValueError):
        return stability(model, dataset, allow=allow, random_state=seed)
    return None


def _format_outcome_rows(model: Any, titles: list[str]) -> list[tuple[str, str]]:
    format_spec = ".1%" if getattr(model, "outcome_classes_", None) else ".4g"
    return [
        (" and ".join(titles[view] for view in views) or "no view", format(error, format_spec))
        for views, error in getattr(model, "outcome_errors_", {}).items()
    ]


def _build_loadings_section(components: ComponentFigures, view: int) -> dict[str, Any]:
    """Per plotted component, an image of the pixel loadings or a table of the largest column loadings."""
    loadings = components.compute_masked_loadings(view, nonlinear=not get_method(components.model).linear)
    shape = components.model.view_shapes_[view]
    names = components.column_names[view]
    images = []
    tables = []
    for component, values in enumerate(loadings.T):
        if len(shape) > 1 and len(names) == prod(shape):
            ax = plots.plot_columns(values.reshape(shape))
            images.append(_InlineImage.from_axes(ax, f"Component {component + 1}"))
            continue
        frequencies = components.get_selection_frequencies(view, component)
        rows = [
            (names[index], values[index], None if frequencies is None else frequencies[index])
            for index in find_largest(values, _TOP_COLUMN_COUNT)
        ]
        caption = f"Component {component + 1}"
        if frequencies is not None:
            is_stable = frequencies[values != 0] >= MIN_STABLE_FREQUENCY
            caption += f": {is_stable.sum():,} of {len(is_stable):,} columns stable"
        tables.append({"caption": caption, "rows": rows})
    return {"title": components.view_titles[view], "images": images, "tables": tables}


def _build_redundancy_section(components: ComponentFigures, seed: int | None) -> dict[str, Any] | None:
    embedding = components.view_embeddings[0]
    if embedding.shape[1] < 2 or len(embedding) < MIN_ROWS:
        return None
    order = get_component_order(components.model)[:_MAX_REDUNDANCY_COMPONENTS]
    scores = np.full(order.max() + 1, np.nan)
    scores[order] = redundancy(embedding[:, order], groups=components.subsample.groups, random_state=seed)
    return {
        "image": _InlineImage.from_axes(plots.plot_redundancy(scores), "Redundancy of each component"),
        "measured_count": len(order),
        "redundant_components": (np.flatnonzero(scores >= _REDUNDANCY_THRESHOLD) + 1).tolist(),
        "has_penalty": bool(components.model.get_params(deep=False).get("independence")),
    }


def _render_training_curves(history: dict[str, list[float]]) -> list[_InlineImage]:
    curves = {caption: [name] for name, caption in _CURVE_TITLES.items() if name in history}
    terms = [name for name in history if name not in ("epoch", "seconds", *_CURVE_TITLES)]
    if len(terms) > 1:
        curves["Loss terms"] = terms
    return [
        _InlineImage.from_axes(plots.plot_history(history, names), caption)
        for caption, names in curves.items()
    ]
