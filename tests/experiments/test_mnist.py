import gzip
import hashlib
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from itertools import product

import numpy as np
import pytest
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.svm import SVC

import coview
from coview.cli import main
from coview.datasets import mnist
from coview.datasets.noisy_digits import pair_digits
from coview.estimators import make_model
from coview.evaluation.probes import svm_error
from coview.experiments.mnist import presets, run
from coview.experiments.result_store import METHOD_NAMES

DIGITS = load_digits()


@pytest.fixture
def mnist_directory(tmp_path, monkeypatch):
    """scikit-learn's digits, enlarged and written as MNIST's four files."""
    images = np.pad(np.kron(DIGITS.images * 15, np.ones((3, 3))), ((0, 0), (2, 2), (2, 2))).astype(np.uint8)
    mnist_directory = tmp_path / "mnist"
    mnist_directory.mkdir()
    for part, rows in (("train", slice(600)), ("t10k", slice(600, 700))):
        contents = {
            "images-idx3": bytes(16) + images[rows].tobytes(),
            "labels-idx1": bytes(8) + bytes(DIGITS.target[rows].tolist()),
        }
        for kind, content in contents.items():
            path = mnist_directory / f"{part}-{kind}-ubyte.gz"
            path.write_bytes(gzip.compress(content))
            monkeypatch.setitem(mnist.CHECKSUMS, path.name, hashlib.sha256(path.read_bytes()).hexdigest())
    monkeypatch.setattr(mnist, "_TUNING_PAIR_COUNT", 100)
    return mnist_directory


def test_views_are_rotated_and_noisy():
    images = ndimage.gaussian_filter(
        np.pad(np.kron(DIGITS.images[:40] / 16, np.ones((2, 2))), ((0, 0), (6, 6), (6, 6))), (0, 1, 1)
    )
    pairs = pair_digits(images, DIGITS.target[:40], np.random.default_rng(0))
    assert 0.7 < np.abs(pairs.angles).max() <= np.pi / 4
    for image, angle, rotated in zip(images, pairs.angles, pairs.rotated, strict=True):
        np.testing.assert_allclose(
            rotated, ndimage.rotate(image, np.degrees(angle), reshape=False), atol=0.03
        )
    # Noise only adds, so a noisy image lies above its source everywhere.
    is_upper_bound = (pairs.noisy[:, None] >= images[None] - 1e-6).all(axis=(2, 3))
    assert all(
        label in pairs.labels[sources] for label, sources in zip(pairs.labels, is_upper_bound, strict=True)
    )
    assert pairs.noisy.max() == 1 and pairs.noisy[:, 0].mean() == pytest.approx(0.5, abs=0.03)


def test_hinge_probe_matches_libsvm():
    train, test = ((DIGITS.data[rows] / 16, DIGITS.target[rows]) for rows in (slice(1000), slice(1000, None)))
    expected = 1 - SVC(kernel="linear", C=0.1).fit(*train).score(*test)
    assert svm_error(train, test, test, costs=[0.1], hinge=True).error == pytest.approx(expected, abs=0.01)


def test_download_is_verified_and_cached(mnist_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(mnist.pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=mnist_directory)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            monkeypatch.setattr(mnist, "MIRROR_URL", f"http://127.0.0.1:{server.server_port}/")
            downloaded = mnist.noisy_mnist()
        finally:
            server.shutdown()
    for other in (mnist.noisy_mnist(), mnist.noisy_mnist(tmp_path)):
        np.testing.assert_array_equal(other["test"].noisy, downloaded["test"].noisy)
    assert [len(split.labels) for split in downloaded.values()] == [500, 100, 100]
    (mnist_directory / "train-labels-idx1-ubyte.gz").write_bytes(b"other")
    with pytest.raises(ValueError, match="checksum"):
        mnist.noisy_mnist(mnist_directory)


def test_interrupted_run_resumes_from_stored_rows(mnist_directory, tmp_path, monkeypatch, capsys):
    command = ["reproduce", "mnist", f"--data-dir={mnist_directory}", f"--output={tmp_path}"]
    command += ["--only=raw", "--only=cca", "--only=dcca"]
    fitted = []

    def make_model_or_interrupt(method, **params):
        fitted.append(method)
        if fitted == ["cca", "cca", "dcca"]:
            raise KeyboardInterrupt
        return make_model(method, **params)

    monkeypatch.setattr(run, "make_model", make_model_or_interrupt)
    assert main(command) == 130
    results = tmp_path / "mnist-quick-flat-seed0.json"
    assert list(json.loads(results.read_text())["rows"]) == ["raw", "cca"]
    assert main(command) == 0
    assert fitted == ["cca", "cca", "dcca", "dcca"]
    rows = json.loads(results.read_text())["rows"]
    assert rows["cca"]["tuning_error"] == min(trial["tuning_error"] for trial in rows["cca"]["trials"])
    assert f"{100 * rows['dcca']['error']:.2f}" in capsys.readouterr().out and rows["dcca"]["error"] < 0.5
    assert results.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("preset", ["quick", "paper", "best"])
def test_preset_params_are_estimator_params(preset):
    for method, images in product(METHOD_NAMES, (False, True)):
        for params in presets.get_candidate_params(method, preset, images):
            assert params.items() <= make_model(method, **params).get_params().items()


def test_short_run_on_real_mnist_has_low_error(data_dir):
    splits = mnist.noisy_mnist(data_dir / "mnist")
    model = coview.DCCA(10, max_epochs=3, random_state=0).fit(*splits["train"].get_views(flat=True))
    train, tune = (
        (model.transform(splits[s].get_views(flat=True)[0]), splits[s].labels) for s in ("train", "tune")
    )
    assert svm_error((train[0][:5000], train[1][:5000]), tune, tune).error < 0.06
