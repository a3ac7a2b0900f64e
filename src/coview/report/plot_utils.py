"""Helpers shared by the plots: colors, axes, text labels, legends and scatter plots."""

import re
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from coview.evaluation.labels import validate_labels

MAX_LEGEND_ENTRIES = 20
BLUE, ORANGE, GRAY, LIGHT_GRAY = "#1f6fb2", "#c8601a", "#6b7280", "#dcdfe4"
# XML and HTML forbid control characters and noncharacters, and UTF-8 cannot encode a surrogate.
_INVALID_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# Without a date or version, the same figure gives the same file.
_METADATA_BY_FORMAT: dict[str, dict[str, Any]] = {
    "svg": {"Date": None, "Creator": None},
    "pdf": {"CreationDate": None},
    "png": {"Software": None},
}
FIGURE_FORMATS = tuple(_METADATA_BY_FORMAT)


def replace_invalid_characters(text: str) -> str:
    return _INVALID_CHARACTER_PATTERN.sub("\N{REPLACEMENT CHARACTER}", text)


def format_label(text: object, max_length: int = 32) -> str:
    """A user's text as one short line that is valid in any format. Draw it with `parse_math=False`."""
    line = replace_invalid_characters(" ".join(str(text).split()))
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def get_or_create_axes(ax: Axes | None, size: tuple[float, float] = (4.4, 3.3)) -> Axes:
    if ax is None:
        ax = Figure(figsize=size, layout="constrained").add_subplot()
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def set_integer_ticks(ax: Axes) -> None:
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def set_row_labels(ax: Axes, labels: Iterable[object], **style: Any) -> None:
    texts = list(map(format_label, labels))
    ax.set_yticks(range(len(texts)), texts, parse_math=False, **style)


def draw_legend(ax: Axes, handles: Iterable[Any], labels: Iterable[object], **style: Any) -> None:
    legend = ax.legend(list(handles), list(map(format_label, labels)), frameon=False, **style)
    for text in legend.get_texts():
        text.set_parse_math(False)


def find_largest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of up to `count` nonzero values, by decreasing magnitude."""
    return np.argsort(-np.abs(values), kind="stable")[: min(count, np.count_nonzero(values))]


def subsample_points(
    row_count: int, labels: ArrayLike | None, max_count: int, random_state: int | None = 0
) -> tuple[np.ndarray, np.ma.MaskedArray | None]:
    """The indices of at most `max_count` random rows, and their labels."""
    indices = np.random.default_rng(random_state).permutation(row_count)[:max_count]
    return indices, None if labels is None else validate_labels(labels, row_count)[indices]


def is_continuous(labels: np.ma.MaskedArray) -> bool:
    """Whether labels need a color map rather than a legend."""
    return labels.dtype.kind in "iuf" and len(np.unique(labels.compressed())) > MAX_LEGEND_ENTRIES


def assign_class_colors(labels: np.ndarray, marker: str) -> tuple[np.ndarray, list[Line2D], list[str]]:
    """A color per label, and legend handles and names. All but the most frequent classes are gray."""
    classes, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    frequent = np.sort(find_largest(counts, MAX_LEGEND_ENTRIES))
    colors = to_rgba_array([LIGHT_GRAY] * len(classes))
    colors[frequent] = colormaps["tab10" if len(frequent) <= 10 else "tab20"](np.arange(len(frequent)))
    handles = [Line2D([], [], marker=marker, linestyle="", color=color) for color in colors[frequent]]
    names = [f"{name:.10g}" if labels.dtype.kind in "iuf" else name for name in classes[frequent]]
    return colors[class_indices], handles, names


def draw_scatter(ax: Axes, points: np.ndarray, labels: np.ma.MaskedArray | None, legend: bool = True) -> None:
    size = float(np.clip(8000 / len(points), 3, 24))
    style: dict[str, Any] = {"s": size, "linewidths": 0, "alpha": 0.85, "rasterized": True}
    if labels is None or labels.mask.all():
        ax.scatter(*points.T, color=BLUE, **style)
        return
    ax.scatter(*points[labels.mask].T, color=LIGHT_GRAY, **style)
    x, y = points[~labels.mask].T
    if is_continuous(labels):
        collection = ax.scatter(x, y, c=labels.compressed(), **style)
        if legend:
            ax.figure.colorbar(collection, ax=ax)
        return
    colors, handles, names = assign_class_colors(labels.compressed(), "o")
    ax.scatter(x, y, c=colors, **style)
    if legend:
        layout = {
            "loc": "center left",
            "bbox_to_anchor": (1, 0.5),
            "handletextpad": 0.1,
            "labelspacing": 0.25,
        }
        draw_legend(ax, handles, names, fontsize="small", **layout)


def save_figure(figure: Figure, target: Any, file_format: str) -> None:
    """Write "svg", "pdf" or "png". Text in the first two stays editable."""
    with (
        rc_context({"svg.fonttype": "none", "pdf.fonttype": 42, "svg.hashsalt": "coview"}),
        warnings.catch_warnings(),
    ):
        if file_format == "svg":
            # The viewer supplies the fonts.
            warnings.filterwarnings("ignore", "Glyph .* missing")
        dpi = 300 if file_format == "png" else 200
        figure.savefig(target, format=file_format, dpi=dpi, metadata=_METADATA_BY_FORMAT[file_format])
