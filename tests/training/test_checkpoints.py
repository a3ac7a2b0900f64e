import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from references import make_factor_views, make_small_model

import coview
from coview.runtime.limits import TrainingInterrupted
from coview.training import batches, checkpoint
from coview.training.view_networks import ViewNetworks

PARAMS = {"max_epochs": 6, "batch_size": 32}
PRETRAINED_SGD = {"optimizer": "sgd", "pretraining_epochs": 1, "reconstruction_batch_size": 7}


def make_failing_update(update_count, error):
    calls = count()
    update_parameters = ViewNetworks.update_parameters

    def update_or_fail(networks, **options):
        if next(calls) == update_count:
            raise error
        update_parameters(networks, **options)

    return update_or_fail


def fit_until_killed(monkeypatch, model, update_count):
    monkeypatch.setattr(checkpoint, "MIN_INTERVAL_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ViewNetworks, "update_parameters", make_failing_update(update_count, SystemExit))
        model.fit(*make_factor_views())


@pytest.mark.parametrize("update_count", [3, 10, 41])
@pytest.mark.parametrize(
    ("is_streamed", "params"), [(False, {"independence": True}), (True, {}), (True, PRETRAINED_SGD)]
)
def test_resumed_fit_equals_uninterrupted_fit(tmp_path, monkeypatch, update_count, is_streamed, params):
    X, Y = make_factor_views()
    if is_streamed:
        monkeypatch.setattr(batches, "MAX_RESIDENT_BYTES", 0)
        monkeypatch.setattr(batches, "SHUFFLE_BUFFER_BYTES", 3000)
    expected = make_small_model("dccae", **PARAMS | params).fit(X, Y)
    model = make_small_model("dccae", checkpoint_dir=tmp_path, **PARAMS | params)
    fit_until_killed(monkeypatch, model, update_count)
    # A run that restarted would need all 60 updates.
    monkeypatch.setattr(ViewNetworks, "update_parameters", make_failing_update(59, AssertionError))
    np.testing.assert_array_equal(model.fit(X, Y).transform(X), expected.transform(X))
    assert model.history_["loss"] == expected.history_["loss"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the memory mappings from /proc")
def test_checkpoint_is_not_memory_mapped_when_replaced(tmp_path, monkeypatch):
    model = make_small_model("dcca", checkpoint_dir=tmp_path, **PARAMS)
    fit_until_killed(monkeypatch, model, 50)
    is_mapped = []
    replace = Path.replace

    def record_and_replace(source, target):
        is_mapped.append(str(target) in Path("/proc/self/maps").read_text())
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", record_and_replace)
    model.fit(*make_factor_views())
    assert is_mapped == [False] * 5


def test_checkpoint_of_other_data_or_parameters_is_refused(tmp_path):
    X, Y = make_factor_views()
    model = make_small_model("dcca", checkpoint_dir=tmp_path).fit(X, Y)
    with pytest.raises(ValueError, match="differs in: data"):
        model.fit(X, Y[::-1])
    with pytest.raises(ValueError, match="differs in: learning_rate"):
        model.set_params(learning_rate=0.1).fit(X, Y)


def test_checkpoint_of_another_version_is_refused_and_kept(tmp_path, monkeypatch):
    model = make_small_model("dcca", checkpoint_dir=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "__version__", "9.9.9")
        model.fit(*make_factor_views())
    content = (tmp_path / checkpoint.FILE_NAME).read_bytes()
    with pytest.raises(
        ValueError, match=rf"another version of coview \(9.9.9; this is {coview.__version__}\)"
    ):
        model.fit(*make_factor_views())
    assert (tmp_path / checkpoint.FILE_NAME).read_bytes() == content


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"identity": "{}", "run": "{}"}, r"another version of coview \(unknown"),
        ({"coview_version": coview.__version__}, "damaged"),
        (None, "damaged"),
    ],
)
def test_file_without_checkpoint_metadata_is_refused(tmp_path, metadata, message):
    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / checkpoint.FILE_NAME, metadata)
    with pytest.raises(ValueError, match=message):
        make_small_model("dcca", checkpoint_dir=tmp_path).fit(*make_factor_views())


@pytest.mark.parametrize("size", [0, 5, 100, -1])
def test_truncated_checkpoint_is_refused(tmp_path, size):
    model = make_small_model("dcca", checkpoint_dir=tmp_path).fit(*make_factor_views())
    path = tmp_path / checkpoint.FILE_NAME
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match="damaged"):
        model.fit(*make_factor_views())


def test_keyboard_interrupt_keeps_the_best_weights(monkeypatch):
    X, Y = make_factor_views()
    monkeypatch.setattr(ViewNetworks, "update_parameters", make_failing_update(45, KeyboardInterrupt))
    with pytest.raises(TrainingInterrupted) as interruption:
        make_small_model("dcca", **PARAMS).fit(X[:160], Y[:160], X_val=X[160:], y_val=Y[160:])
    model = interruption.value.model
    assert len(model.history_["val_score"]) == 4
    assert model.information(X[160:], Y[160:]) == pytest.approx(max(model.history_["val_score"]), rel=0.15)
