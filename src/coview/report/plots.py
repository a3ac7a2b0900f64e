"""Plots that draw on the given Matplotlib axes and return them.

Without `ax`, each creates a figure outside pyplot: save it with `ax.figure.savefig`.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from coview.report.plot_utils import (
    BLUE,
    GRAY,
    LIGHT_GRAY,
    MAX_LEGEND_ENTRIES,
    ORANGE,
    draw_legend,
    draw_scatter,
    find_largest,
    format_label,
    get_or_create_axes,
    set_integer_ticks,
    set_row_labels,
    subsample_points,
)


def plot_correlations(
    heldout: ArrayLike,
    *,
    training: ArrayLike | None = None,
    chance: ArrayLike | None = None,
    interval: tuple[ArrayLike, ArrayLike] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each component's held-out correlation, with its training value and the permutation null.

    Args:
        heldout: A correlation per component, such as `held_out(...).correlations`.
        training: The training correlations, such as `model.correlations_`.
        chance: The 95th percentile of the permutation null, per component.
        interval: The lower and upper confidence bounds of `heldout`.
        ax: The axes to draw on.
    """
    ax = get_or_create_axes(ax)
    values = np.asarray(heldout)
    numbers = np.arange(1, len(values) + 1)
    size = float(np.clip(120 / len(values), 2, 6))
    if interval is not None:
        ax.vlines(numbers, *interval, color=BLUE)
    ax.plot(numbers, values, "o", color=BLUE, markersize=size, label="held out", zorder=3)
    if training is not None:
        ax.plot(numbers, training, "D", color=ORANGE, markersize=size, fillstyle="none", label="training")
    if chance is not None:
        edges = np.arange(len(values) + 1) + 0.5
        ax.stairs(chance, edges, fill=True, color=LIGHT_GRAY, label="null (95%)", zorder=0)
    ax.axhline(0, color=GRAY, linewidth=0.6)
    ax.set(xlabel="component", ylabel="correlation", xlim=(0.5, len(values) + 0.5))
    ax.set_ylim(min(ax.get_ylim()[0], -0.05), 1.05)
    set_integer_ticks(ax)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, columnspacing=1)
    return ax


def plot_scores(
    first: ArrayLike,
    second: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
    names: tuple[str, str] = ("view 0", "view 1"),
    max_points: int = 2000,
    legend: bool = True,
) -> Axes:
    """Scatter one component's scores in one view against its scores in another.

    Args:
        first: A score per row, such as `model.transform(X)[:, 0]`.
        second: The scores of the other view.
        labels: A class or a number per row, which colors the points.
        ax: The axes to draw on.
        names: The axis labels.
        max_points: More rows than this are subsampled.
        legend: Whether to draw a legend or color bar.
    """
    points = np.column_stack([first, second])
    if points.shape[1] != 2:
        raise ValueError("plot_scores draws one component: pass one column of each view's features.")
    indices, point_labels = subsample_points(len(points), labels, max_points)
    ax = get_or_create_axes(ax)
    draw_scatter(ax, points[indices], point_labels, legend)
    ax.set_xlabel(format_label(names[0]), parse_math=False)
    ax.set_ylabel(format_label(names[1]), parse_math=False)
    return ax


def plot_tsne(
    features: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    ax: Axes | None = None,
    max_points: int = 2000,
    legend: bool = True,
    random_state: int | None = 0,
) -> Axes:
    """Plot a t-SNE embedding of `features`.

    Args:
        features: A row, or an image, per sample.
        labels: A class or a number per row, which colors the points.
        ax: The axes to draw on.
        max_points: More rows than this are subsampled; equal row counts and seeds give the same rows.
        legend: Whether to draw a legend or color bar.
        random_state: Seeds the subsample and t-SNE.
    """
    from sklearn.decomposition import PCA
    from sklearn.manifold import TSNE

    points = np.asarray(features)
    if len(points) < 4:
        raise ValueError(f"t-SNE needs at least 4 rows; features has {len(points)}.")
    indices, point_labels = subsample_points(len(points), labels, max_points, random_state)
    points = points[indices].reshape(len(indices), -1)
    if min(points.shape) > 50:
        points = np.asarray(PCA(50, random_state=random_state).fit_transform(points))
    init = "pca" if points.shape[1] > 1 else "random"
    perplexity = min(30, (len(points) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, init=init, max_iter=500, angle=0.7, random_state=random_state)
    ax = get_or_create_axes(ax)
    draw_scatter(ax, np.asarray(tsne.fit_transform(points)), point_labels, legend)
    ax.set(xticks=[], yticks=[])
    return ax


def plot_columns(
    strengths: ArrayLike, names: Sequence[str] | None = None, *, ax: Axes | None = None, top: int = 10
) -> Axes:
    """Plot the largest loadings of one component as bars, or the loadings of pixels as an image.

    Args:
        strengths: A value per column, such as `model.loadings_[0][:, 0]`, or per pixel with the shape
            (h, w) or (c, h, w). A pixel shows its channel of largest magnitude.
        names: The column names; by default their indices.
        ax: The axes to draw on.
        top: The maximum number of bars.
    """
    ax = get_or_create_axes(ax)
    values = np.asarray(strengths)
    if values.ndim > 1:
        channels = values.reshape(-1, *values.shape[-2:])
        image = np.take_along_axis(channels, np.abs(channels).argmax(axis=0)[None], axis=0)[0]
        vmax = np.abs(image).max() or 1
        colormap, vmin = ("RdBu", -vmax) if image.min() < 0 else ("Blues", 0)
        ax.figure.colorbar(ax.imshow(image, cmap=colormap, vmin=vmin, vmax=vmax), ax=ax)
        ax.set(xticks=[], yticks=[])
        return ax
    indices = find_largest(values, top)[::-1]
    ax.barh(range(len(indices)), values[indices], color=np.where(values[indices] < 0, ORANGE, BLUE))
    set_row_labels(ax, [f"column {index}" if names is None else names[index] for index in indices])
    ax.axvline(0, color=GRAY, linewidth=0.6)
    ax.set_xlabel("correlation with the component")
    return ax


def plot_lags(
    lags: ArrayLike,
    weights: ArrayLike,
    names: Sequence[str] | None = None,
    *,
    component: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Plot a linear component's weights by lag, one line per column: `plot_lags(*model.weights_by_lag())`.

    Args:
        lags: The lag of each set of weights in rows; divide by the sampling rate to get seconds.
        weights: An array of shape (lags, columns, components).
        names: The column names, for a legend.
        component: The zero-based component index.
        ax: The axes to draw on.
    """
    ax = get_or_create_axes(ax)
    lines = ax.plot(lags, np.asarray(weights)[:, :, component], marker=".")
    ax.axhline(0, color=GRAY, linewidth=0.6)
    ax.set(xlabel="lag", ylabel=f"weight in component {component + 1}")
    if names is not None:
        draw_legend(ax, lines[:MAX_LEGEND_ENTRIES], names[:MAX_LEGEND_ENTRIES])
    return ax


def plot_history(
    history: Mapping[str, Sequence[float]], curves: Sequence[str] = ("loss",), *, ax: Axes | None = None
) -> Axes:
    """Plot training curves by epoch.

    Args:
        history: A deep model's `history_`.
        curves: The keys to plot, such as "loss" or "val_score".
        ax: The axes to draw on.
    """
    ax = get_or_create_axes(ax)
    lines = []
    for name in curves:
        if name not in history:
            raise ValueError(f"The history has no {name!r}; it has {', '.join(history)}.")
        values = np.asarray(history[name], dtype=float)
        is_finite = np.isfinite(values)
        epochs = np.asarray(history["epoch"])[is_finite]
        lines += ax.plot(epochs, values[is_finite], marker="o" if len(epochs) < 20 else "", markersize=3)
    ax.set_xlabel("epoch")
    set_integer_ticks(ax)
    draw_legend(ax, lines, curves)
    return ax


def plot_redundancy(shares: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot `redundancy(features)`: the fraction of each component's variance that stronger ones predict."""
    ax = get_or_create_axes(ax)
    values = np.asarray(shares)
    ax.bar(np.arange(1, len(values) + 1), values, color=BLUE)
    ax.set(xlabel="component", ylabel="R² from stronger components", ylim=(0, 1))
    set_integer_ticks(ax)
    return ax
