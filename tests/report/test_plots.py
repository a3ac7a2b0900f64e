from io import BytesIO

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import make_blobs
from sklearn.neighbors import KNeighborsClassifier

from coview.report import plots

INVALID_MATHTEXT = r"$\nosuchcommand$"


def test_plots_draw_on_the_given_axes():
    first, second, third = Figure().subplots(3)
    assert plots.plot_correlations([0.9, 0.2], training=[1, 0.8], chance=[0.3, 0.3], ax=first) is first
    assert [list(line.get_ydata()) for line in first.lines[:2]] == [[0.9, 0.2], [1, 0.8]]
    assert plots.plot_redundancy([0, 0.7], ax=second) is second
    assert [bar.get_height() for bar in second.patches] == [0, 0.7]
    assert plots.plot_history({"epoch": [1, 2, 3], "loss": [5, np.nan, 4]}, ax=third) is third
    assert third.lines[0].get_xydata().tolist() == [[1, 5], [3, 4]]


def test_plot_columns_shows_the_largest_loadings_without_mathtext():
    ax = plots.plot_columns([0.1, -0.9, 0.5], ["weak", INVALID_MATHTEXT, "middling"], top=2)
    ax.figure.savefig(BytesIO())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["middling", INVALID_MATHTEXT]


def test_legend_has_every_label_except_missing_ones():
    ax = plots.plot_scores(
        range(4),
        range(4),
        [INVALID_MATHTEXT, "_hidden", None, ""],
        names=(INVALID_MATHTEXT, INVALID_MATHTEXT),
    )
    ax.figure.savefig(BytesIO())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [INVALID_MATHTEXT, "_hidden"]
    assert sum(len(collection.get_offsets()) for collection in ax.collections) == 4


def test_tsne_subsample_keeps_rows_and_labels_aligned():
    features, labels = make_blobs(500, 6, centers=3, random_state=0)
    collection = plots.plot_tsne(features, labels, max_points=90).collections[-1]
    points = np.asarray(collection.get_offsets())
    colors = np.unique(collection.get_facecolors(), axis=0, return_inverse=True)[1]
    assert len(points) == 90
    assert KNeighborsClassifier(1).fit(points[::2], colors[::2]).score(points[1::2], colors[1::2]) == 1
