import re
from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from evaluation.planted_views import TINY_NETWORK, make_linear_views

import coview
from coview.estimators import METHODS, make_model
from coview.report import write_report


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.urls = []
        self.fragments = []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.fragments).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.fragments.append(data)


def test_user_text_is_escaped_and_no_resource_is_loaded(tmp_path):
    X, Y = make_linear_views(120)
    names = ["<script>", "=1+1", r"$\bad$", "基因", '"><iframe>']
    X, labels = pd.DataFrame(X, columns=names), np.resize(["<video>", "類"], 120)
    model = coview.LinearCCA(2).fit(X, Y)
    options = {"labels": labels, "view_titles": ["<embed>", "乙"], "title": "<object>", "notes": ["<audio>"]}
    test = write_report(model, X[names[::-1]], Y, tmp_path / "r.html", **options)
    page = Page(tmp_path / "r.html")
    assert not page.tags & {"script", "iframe", "video", "embed", "object", "audio"}
    assert all(text in page.text for text in [*names, "<video>", "<embed>", "<object>", "<audio>"])
    assert all(url.startswith("data:") for url in page.urls)
    assert "2 of 2 components are significant" in page.text
    assert f"{model.correlations_[1]:.2f} {test.heldout.correlations[1]:.2f} {test.lower[1]:.2f}" in page.text
    strongest = X.corrwith(pd.Series(model.transform(X)[:, 0])).abs().idxmax()
    assert re.search(f"<embed> Component 1: . of 5 columns stable {re.escape(strongest)}", page.text)


def test_overfitted_noise_is_not_significant(tmp_path):
    X, Y = np.random.default_rng(0).normal(size=(2, 40, 100))
    write_report(coview.LinearCCA(1).fit(X, Y), X, Y, tmp_path / "r.html")
    assert "No component is significant" in Page(tmp_path / "r.html").text


def test_redundant_components_get_a_recommendation(tmp_path):
    X, Y = make_linear_views(300, [0.99], widths=(2, 2))
    model = coview.KernelCCA(2, random_state=0).fit(X[:200], Y[:200])
    write_report(model, X[200:], Y[200:], tmp_path / "r.html", new_pairs=True)
    text = Page(tmp_path / "r.html").text
    assert "stronger ones: component 2." in text
    assert "independence=True" in text


@pytest.mark.parametrize("method", [method for method in METHODS if "cca" not in method] + ["dcca", "dccae"])
def test_every_deep_method_has_a_report_on_images_and_three_views(method, tmp_path):
    X, Y, Z = make_linear_views(60, widths=(64, 3, 4))
    X, others = X.reshape(-1, 8, 8), coview.Views(Y, Z)
    model = make_model(method, n_components=1, random_state=0, **TINY_NETWORK).fit(X, others)
    write_report(model, X, others, tmp_path / "r.html", groups=np.arange(60) // 2)
    text = Page(tmp_path / "r.html").text
    assert "Training loss" in text
    assert ("encodes only View 0" if method == "splitae" else "View 2 against View 0") in text


def test_failure_leaves_no_file(tmp_path):
    X, Y = make_linear_views(50)
    with pytest.raises(ValueError, match="expecting 5"):
        write_report(coview.LinearCCA().fit(X, Y), X[:, :3], Y, tmp_path / "r.html")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("figure_format", ["svg", "pdf"])
def test_control_characters_and_markup_leave_every_file_valid(figure_format, tmp_path):
    names = ["a\x00b", "c\x1bd", "e\udcfff", "g\uffffh", r"$\bad$ <&]]>"]
    X, Y = make_linear_views(40)
    X = pd.DataFrame(X, columns=names)
    options = {"labels": np.resize(names[1:2] + names[3:], 40), "view_titles": names[1:3], "notes": names}
    model = coview.LinearCCA(2).fit(X, Y)
    write_report(model, X, Y, tmp_path / "r.html", figures=tmp_path, figure_format=figure_format, **options)
    page = Page(tmp_path / "r.html")
    assert "a\ufffdb c\ufffdd e\ufffdf g\ufffdh" in page.text
    files = [path.read_bytes() for path in tmp_path.glob(f"*.{figure_format}")]
    assert len(files) == 10
    if figure_format == "pdf":
        assert all(file.rstrip().endswith(b"%%EOF") for file in files)
        return
    images = [b64decode(url.partition(",")[2]) for url in page.urls if "svg" in url[:20]]
    for documents in (files, images):
        texts = {text for document in documents for text in ElementTree.fromstring(document).itertext()}
        assert {"c\ufffdd", names[-1]} <= texts


def test_label_series_is_aligned_by_index(tmp_path):
    index = [f"s{row}" for row in range(40)]
    X, Y = (pd.DataFrame(view, index) for view in make_linear_views(40))
    labels = pd.Series(np.resize(["a", "b", "c"], 40), index)
    model = coview.LinearCCA(1).fit(X, Y)
    write_report(model, X, Y, tmp_path / "expected.html", labels=labels.to_numpy())
    write_report(model, X, Y, tmp_path / "actual.html", labels=labels.sample(frac=1, random_state=0))
    assert (tmp_path / "actual.html").read_bytes() == (tmp_path / "expected.html").read_bytes()
