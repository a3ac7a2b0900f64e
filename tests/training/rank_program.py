"""The program that each rank of the distributed tests runs."""

import faulthandler
import os
import pickle
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from references import make_factor_views, make_small_model

from coview import Views
from coview.preprocessing import Counts, Reduce
from coview.training import view_sharding
from coview.training.checkpoint import Checkpoint
from coview.training.view_networks import ViewNetworks

TIMEOUT_SECONDS = 300
N_ROWS = 150
SHARD_BOUNDS = [0, 97, 98, 150]
CLOSED_FORM_CASES = {
    "linear": ("cca", {}),
    "unregularized": ("cca", {"reg": 0}),
    "wide": ("cca", {}),
    "sparse": ("cca", {"n_nonzero": 3, "confounds": [0]}),
    "exact": ("kcca", {"approximation": "exact", "reg": 0.01}),
    "nystroem": ("kcca", {"rank": 30}),
    "fourier": ("kcca", {"approximation": "fourier", "rank": 30}),
}
GRADIENT_CASES = {
    "dcca": ("dcca", {}),
    "dcca-ey": ("dcca", {"solver": "ey"}),
    "dcca-batch-norm": ("dcca", {"batch_norm": True, "solver": "ey"}),
    "dcca-trace": ("dcca", {"solver": "trace"}),
    "dcca-independence": ("dcca", {"independence": 1.0}),
    "dcca-conv": ("dcca", {}),
    "dccae": ("dccae", {}),
    "dccae-private": ("dccae", {"n_private": 2}),
    "dccae-chunks": ("dccae", {"chunk_size": 16, "batch_norm": False}),
    "splitae": ("splitae", {}),
    "corrae": ("corrae", {}),
    "distae": ("distae", {}),
}
# Complete runs with augmentation and validation, which one rank per view must reproduce.
VIEW_SHARDING_CASES = {
    "dcca-by-view": ("dcca", {"batch_norm": True}),
    "dccae-by-view": ("dccae", {"n_private": 1, "reconstruction_batch_size": 10, "chunk_size": 16}),
    "corrae-by-view": ("corrae", {"missing": "mean"}),
}
ONE_STEP = {"batch_size": N_ROWS, "max_epochs": 1, "early_stopping": False, "precision": "float64"}
NO_AUGMENTATION = {"input_noise": 0, "input_dropout": 0}


def force_data_parallelism():
    return mock.patch.object(view_sharding, "COMMUNICATION_OPERATIONS", 0)


def compute_resumed_and_uninterrupted_outputs(directory, X, Y):
    params = {"distributed": True, "batch_size": 20, "max_epochs": 8}
    write_state = Checkpoint.write_state

    def write_and_fail(checkpoint, *state):
        write_state(checkpoint, *state)
        raise ConnectionAbortedError

    resumed = make_small_model("dccae", checkpoint_dir=directory, **params)
    with mock.patch.object(Checkpoint, "write_state", write_and_fail), pytest.raises(ConnectionAbortedError):
        resumed.fit(X, Y)
    return [model.fit(X, Y).transform(Y, 1) for model in (resumed, make_small_model("dccae", **params))]


def record_gradients(model, X, Y):
    """Return the concatenated gradients of a one-step fit."""
    gradients = []
    update_parameters = ViewNetworks.update_parameters

    def record_and_update(networks, **options):
        gradients.extend(parameter.grad.flatten().clone() for parameter in networks.parameters)
        update_parameters(networks, **options)

    with mock.patch.object(ViewNetworks, "update_parameters", record_and_update):
        model.fit(X, Y)
    return torch.cat(gradients).cpu().numpy()


def compute_closed_form_results(rows, distributed):
    results = {}
    for name, (method, params) in CLOSED_FORM_CASES.items():
        X, Y = make_factor_views(N_ROWS, (200 if name == "wide" else 6, 5))
        model = make_small_model(method, distributed=distributed, **params).fit(X[rows], Y[rows])
        results[name] = np.hstack([model.transform(X), model.predict(X)])

    X, Y = (np.exp(view / 2) for view in make_factor_views(N_ROWS, (30, 5)))
    site = np.array(["a", "b", "c"])[np.arange(N_ROWS) // 50]
    model = make_small_model("cca", distributed=distributed, preprocess=[[Counts(), Reduce(8)], "auto"])
    model.fit(X[rows], Y[rows], covariates=site[rows])
    results["steps"] = model.transform(X, covariates=site)
    results["steps-predict"] = model.predict(X, covariates=site)

    X, Y, Z = make_factor_views(N_ROWS, (6, 5, 4))
    outcome = X[:, 0] > 0
    X[::7] = np.nan
    Y[3::7] = np.nan
    model = make_small_model("cca", distributed=distributed, missing="mean")
    model.fit(X[rows], Views(Y[rows], Z[rows]), outcome=outcome[rows])
    probabilities = model.predict_outcome(X, Y, Z, probabilities=True)
    results["incomplete"] = np.hstack([model.transform_joint(X, Y, Z), probabilities])
    return results


def compute_results(rows, distributed):
    """Return the outputs that must not depend on the number of ranks."""
    results = compute_closed_form_results(rows, distributed)
    for name, (method, params) in GRADIENT_CASES.items():
        X, Y = make_factor_views(N_ROWS, (16, 5))
        X = X.reshape(-1, 4, 4) if name == "dcca-conv" else X
        model = make_small_model(method, distributed=distributed, **ONE_STEP | NO_AUGMENTATION | params)
        with force_data_parallelism():
            results[name] = record_gradients(model, X[rows], Y[rows])
    for name, (method, params) in VIEW_SHARDING_CASES.items():
        X, Y = make_factor_views(N_ROWS)
        if "missing" in params:
            Y[3::7] = np.nan
        model = make_small_model(
            method, distributed=distributed, batch_size=30, precision="float64", **params
        )
        results[name] = model.fit(X[rows], Y[rows]).predict(X)
    return results


def main(directory, rank, world_size):
    # A deadlock then ends with each rank's stack on standard error.
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    torch.distributed.init_process_group(
        "gloo", f"file://{directory}/rendezvous", timedelta(seconds=120), world_size=world_size, rank=rank
    )
    rows = slice(*SHARD_BOUNDS[rank : rank + 2])
    X, Y = make_factor_views(N_ROWS)
    results = compute_results(rows, distributed=True)
    results["resumed"] = compute_resumed_and_uninterrupted_outputs(directory / "resumed", X[rows], Y[rows])

    model = make_small_model("dccae", distributed=True, batch_size=20, random_state=None, max_epochs=8)
    with force_data_parallelism():
        model.set_params(checkpoint_dir=directory / f"checkpoint{rank}").fit(X[rows], Y[rows])
    results["unseeded"] = model.transform(X)
    results["val_score"] = model.history_["val_score"]
    model.save(directory / f"model{rank}.coview")

    ensemble = make_small_model("autocca", distributed=True).fit(X[rows], Y[rows] ** 2)
    results["ensemble"] = np.hstack([ensemble.predict(X), ensemble.similarity(X, Y**2)])
    if rank == 0:
        results["local"] = make_small_model("dcca").fit(X, Y).transform(X)
    try:
        make_small_model("cca", distributed=True).fit(X[rows] * (np.nan if rank == 1 else 1), Y[rows])
    except ValueError as error:
        results["input_error"] = str(error)
    (directory / f"results{rank}.pickle").write_bytes(pickle.dumps(results))

    if rank == 1:
        ViewNetworks.update_parameters = lambda *_, **__: os._exit(9)
    make_small_model("dcca", distributed=True).fit(X[rows], Y[rows])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
