"""Figures of components and their loadings. As in `plots`, they draw on axes and return them."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike
from scipy.cluster import hierarchy

from coview.data.standardization import standardize_columns
from coview.evaluation.stability import MIN_STABLE_FREQUENCY
from coview.report.plot_utils import (
    BLUE,
    GRAY,
    LIGHT_GRAY,
    ORANGE,
    assign_class_colors,
    draw_legend,
    draw_scatter,
    find_largest,
    format_label,
    get_or_create_axes,
    is_continuous,
    set_integer_ticks,
    set_row_labels,
    subsample_points,
)
from coview.report.plots import plot_scores

_MARKERS = "os^Dv<>p"
_MAX_ANNOTATIONS_PER_VIEW = 4
_MAX_HEATMAP_ROWS = 500


def plot_components(
    features: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    components: tuple[int, int] = (0, 1),
    ax: Axes | None = None,
    max_points: int = 5000,
) -> Axes:
    """Scatter one component against another.

    Args:
        features: An embedding, such as `model.transform_joint(X, Y)`.
        labels: A class or a number per row, which colors the points.
        components: The zero-based component indices.
        ax: The axes to draw on.
        max_points: More rows than this are subsampled.
    """
    points = _select_component_pair(features, components)
    indices, point_labels = subsample_points(len(points), labels, max_points)
    ax = get_or_create_axes(ax, (5, 3.5))
    draw_scatter(ax, points[indices], point_labels)
    ax.set(xlabel=f"component {components[0] + 1}", ylabel=f"component {components[1] + 1}")
    return ax


def plot_correlation_circle(
    loadings: Sequence[ArrayLike],
    names: Sequence[Sequence[str]],
    titles: Sequence[str],
    *,
    components: tuple[int, int] = (0, 1),
    top: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """Scatter each view's strongest columns by their correlations with two components.

    Args:
        loadings: Per view, `model.column_loadings(view)`.
        names: Per view, the column names. The outermost points are annotated, unless names would overlap.
        titles: The view names.
        components: The zero-based component indices.
        top: The maximum number of columns per view.
        ax: The axes to draw on.
    """
    ax = get_or_create_axes(ax, (4.8, 4.8))
    for radius in (0.5, 1):
        ax.add_patch(Circle((0, 0), radius, fill=False, color=LIGHT_GRAY))
    ax.plot([-1, 1, np.nan, 0, 0], [0, 0, np.nan, -1, 1], color=LIGHT_GRAY, linewidth=0.8, zorder=0)
    style: dict[str, Any] = {
        "ha": "center",
        "fontsize": 7,
        "parse_math": False,
        "textcoords": "offset points",
    }
    handles = []
    annotated_points = np.empty((0, 2))
    for view, (view_loadings, view_names) in enumerate(zip(loadings, names, strict=True)):
        points = _select_component_pair(view_loadings, components)
        indices = find_largest(np.hypot(*points.T), top)
        color = colormaps["tab10"](view % 10)
        marker = _MARKERS[view % len(_MARKERS)]
        x, y = points[indices].T
        handles.append(ax.scatter(x, y, s=14, color=color, marker=marker, alpha=0.8, linewidths=0))
        max_count = len(annotated_points) + _MAX_ANNOTATIONS_PER_VIEW
        for index in indices:
            overlaps = (np.abs(annotated_points - points[index]) <= (0.45, 0.08)).all(axis=1)
            if len(annotated_points) < max_count and not overlaps.any():
                annotated_points = np.vstack([annotated_points, points[index]])
                text = format_label(view_names[index], 16)
                ax.annotate(text, points[index], (0, 4), color=np.multiply(color[:3], 0.7), **style)
    ticks = np.linspace(-1, 1, 5)
    ax.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect="equal", xticks=ticks, yticks=ticks)
    ax.set_xlabel(f"correlation with component {components[0] + 1}")
    ax.set_ylabel(f"correlation with component {components[1] + 1}")
    _draw_legend_above(ax, handles, titles)
    return ax


def plot_variance_explained(
    shares: ArrayLike, titles: Sequence[str], *, most: int = 12, ax: Axes | None = None
) -> Axes:
    """Plot `model.variance_explained_` as a bar per view, for the first `most` components."""
    ax = get_or_create_axes(ax, (5, 3.5))
    values = np.asarray(shares)[:, :most]
    width = 0.8 / len(values)
    numbers = np.arange(1, values.shape[1] + 1)
    bars = [
        ax.bar(numbers - 0.4 + (view + 0.5) * width, heights, width, color=colormaps["tab10"](view % 10))
        for view, heights in enumerate(values)
    ]
    ax.set(xlabel="component", ylabel="variance explained", xlim=(0.5, len(numbers) + 0.5))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    set_integer_ticks(ax)
    _draw_legend_above(ax, bars, titles)
    return ax


def plot_loadings(
    loadings: ArrayLike,
    names: Sequence[str],
    frequencies: ArrayLike | None = None,
    *,
    top: int = 15,
    ax: Axes | None = None,
) -> Axes:
    """Plot the largest signed loadings of one component. The bars of unstable columns are hollow.

    Args:
        loadings: One per column, such as `model.column_loadings(0)[:, 0]`. Zeros are omitted.
        names: The column names.
        frequencies: Selection frequencies, such as `stability(...).frequencies[0][:, 0]`.
        top: The maximum number of bars.
        ax: The axes to draw on.
    """
    values = np.asarray(loadings)
    indices = find_largest(values, top)[::-1]
    positions = range(len(indices))
    ax = get_or_create_axes(ax, (4.4, 1.2 + 0.19 * len(indices)))
    bar_frequencies = np.ones(len(indices)) if frequencies is None else np.asarray(frequencies)[indices]
    edge_colors = np.where(values[indices] < 0, ORANGE, BLUE)
    face_colors = np.where(bar_frequencies >= MIN_STABLE_FREQUENCY, edge_colors, "#ffffff")
    ax.barh(positions, values[indices], 0.7, color=face_colors, edgecolor=edge_colors)
    set_row_labels(ax, [names[index] for index in indices], fontsize=8)
    ax.axvline(0, color=GRAY, linewidth=0.6)
    ax.set(xlabel="correlation with the component", xlim=(-1, 1), ylim=(-0.6, max(len(indices), 1) - 0.4))
    if frequencies is not None:
        right_axis = ax.secondary_yaxis("right")
        right_axis.set_yticks(positions, [f"{frequency:.0%}" for frequency in bar_frequencies], fontsize=8)
        right_axis.set_ylabel("selection frequency")
    return ax


def plot_heatmap(
    values: ArrayLike, names: Sequence[str], labels: ArrayLike | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot a heatmap of standardized columns, with samples and columns ordered by hierarchical clustering.

    Args:
        values: A matrix, such as the strongest columns of each view. At most 500 rows are drawn.
        names: The column names.
        labels: A class or a number per row, drawn as a strip above the heatmap.
        ax: The axes to draw on.
    """
    matrix = np.asarray(values, np.float64)
    indices, sample_labels = subsample_points(len(matrix), labels, _MAX_HEATMAP_ROWS)
    matrix = standardize_columns(matrix[indices])
    ax = get_or_create_axes(ax, (6.4, 2 + 0.14 * matrix.shape[1]))
    sample_order = _draw_dendrogram(matrix, ax.inset_axes((0, 1.05, 1, 0.12)), "top")
    column_order = _draw_dendrogram(matrix.T, ax.inset_axes((-0.09, 0, 0.085, 1)), "left")
    pixels = matrix[sample_order].T[column_order]
    image = ax.imshow(
        pixels, "RdBu_r", vmin=-2.5, vmax=2.5, aspect="auto", origin="lower", interpolation="nearest"
    )
    set_row_labels(ax, [names[index] for index in column_order], fontsize=7)
    ax.tick_params(left=False, labelleft=False, labelright=True, bottom=False, labelbottom=False)
    ax.spines[:].set_visible(False)
    ax.figure.colorbar(image, ax=ax, location="bottom", shrink=0.4, pad=0.02, label="z-score")
    if sample_labels is not None and not sample_labels.mask.all():
        _draw_label_strip(ax, sample_labels[sample_order])
    return ax


def plot_view_pairs(
    scores: Sequence[ArrayLike], titles: Sequence[str], labels: ArrayLike | None = None, *, component: int = 0
) -> Figure:
    """Scatter one component for every pair of views, on a new figure.

    Args:
        scores: Each view's embedding of the same rows. Use `held_out(...).scores` to avoid overfitting bias.
        titles: The view names.
        labels: A class or a number per row, which colors the points.
        component: The zero-based component index.
    """
    view_pairs = list(combinations(range(len(scores)), 2))
    column_count = min(len(view_pairs), 3)
    row_count = math.ceil(len(view_pairs) / column_count)
    figure = Figure(figsize=(3 * column_count + 1.2, 3 * row_count), layout="constrained")
    for number, (i, j) in enumerate(view_pairs, 1):
        ax = figure.add_subplot(row_count, column_count, number)
        first, second = (np.asarray(scores[view])[:, component] for view in (i, j))
        plot_scores(first, second, labels, ax=ax, names=(titles[i], titles[j]), legend=number == column_count)
        correlation = np.mean(standardize_columns(np.column_stack([first, second])).prod(axis=1))
        ax.set_title(f"component {component + 1}, r = {correlation:z.2f}", fontsize="medium")
        ax.spines[["top", "right"]].set_visible(False)
    return figure


def _select_component_pair(values: ArrayLike, components: tuple[int, int]) -> np.ndarray:
    matrix = np.asarray(values)
    if matrix.ndim != 2 or max(components) >= matrix.shape[1]:
        raise ValueError(
            f"components={components} must be column indices of a matrix; got shape {matrix.shape}."
        )
    return matrix[:, list(components)]


def _draw_legend_above(ax: Axes, handles: Sequence[Any], titles: Sequence[object], y: float = 1.0) -> None:
    entry_width = max(len(format_label(title)) for title in titles) + 5
    layout = {"loc": "lower center", "bbox_to_anchor": (0.5, y), "ncols": max(48 // entry_width, 1)}
    draw_legend(ax, handles, titles, fontsize="small", columnspacing=1, handletextpad=0.3, **layout)


def _draw_dendrogram(rows: np.ndarray, ax: Axes, orientation: str) -> np.ndarray:
    """Draw the Ward dendrogram of the rows, and return the order of its leaves."""
    ax.set_axis_off()
    if len(rows) < 2:
        return np.arange(len(rows))
    tree = hierarchy.dendrogram(
        hierarchy.ward(rows), ax=ax, orientation=orientation, no_labels=True, link_color_func=lambda _: GRAY
    )
    for lines in ax.collections:
        lines.set_linewidth(0.6)
    return np.array(tree["leaves"])


def _draw_label_strip(ax: Axes, labels: np.ma.MaskedArray) -> None:
    strip = ax.inset_axes((0, 1.008, 1, 0.035))
    strip.set_axis_off()
    pixels: np.ndarray = labels
    if not is_continuous(labels):
        colors, handles, names = assign_class_colors(labels.compressed(), "s")
        pixels = np.ones((len(labels), 4))
        pixels[~labels.mask] = colors
        _draw_legend_above(ax, handles, names, 1.17)
    strip.imshow(pixels[None], aspect="auto", interpolation="nearest")
