"""Three processes on the loopback interface, with unequal shards; one has a single row."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from references import make_factor_views, make_small_model
from training import rank_program

CASE_NAMES = [
    *rank_program.CLOSED_FORM_CASES,
    "steps",
    "steps-predict",
    "incomplete",
    *rank_program.GRADIENT_CASES,
    *rank_program.VIEW_SHARDING_CASES,
]


@pytest.fixture(scope="module")
def single_process_results():
    return rank_program.compute_results(slice(None), distributed=False)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    world_size = len(rank_program.SHARD_BOUNDS) - 1
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    processes = []
    try:
        for rank in range(world_size):
            command = [sys.executable, rank_program.__file__, directory, str(rank), str(world_size)]
            processes.append(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True))
        errors = [process.communicate(timeout=2 * rank_program.TIMEOUT_SECONDS)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    paths = [directory / f"results{rank}.pickle" for rank in range(world_size)]
    assert all(path.exists() for path in paths), "\n".join(errors)
    return SimpleNamespace(
        directory=directory,
        results=[pickle.loads(path.read_bytes()) for path in paths],
        errors=errors,
        exit_codes=[process.returncode for process in processes],
    )


@pytest.mark.parametrize("name", CASE_NAMES)
def test_outputs_and_gradients_match_single_process(ranks, single_process_results, name):
    expected = single_process_results[name]
    assert np.abs(expected).max() > 1e-3
    # The summation order differs. Nearly collinear landmarks amplify that, and heads are fitted on the
    # steps' outputs after rounding to float32.
    rtol = {"nystroem": 1e-8, "steps-predict": 1e-6}.get(name, 0)
    for results in ranks.results:
        np.testing.assert_allclose(results[name], expected, atol=1e-8, rtol=rtol)


def test_all_ranks_fit_the_same_model(ranks):
    expected, *others = ranks.results
    for results in others:
        np.testing.assert_array_equal(results["unseeded"], expected["unseeded"])
        np.testing.assert_allclose(results["ensemble"], expected["ensemble"], atol=1e-5)
        assert results["val_score"] == expected["val_score"]


def test_only_rank_zero_writes_files(ranks):
    paths = [*ranks.directory.glob("checkpoint*"), *ranks.directory.glob("model*")]
    assert [path.name for path in paths] == ["checkpoint0", "model0.coview"]


def test_checkpoint_holds_the_networks_of_every_rank(ranks):
    for results in ranks.results:
        np.testing.assert_array_equal(*results["resumed"])


def test_non_distributed_fit_ignores_the_process_group(ranks):
    expected = make_small_model("dcca").fit_transform(*make_factor_views(rank_program.N_ROWS))
    np.testing.assert_allclose(ranks.results[0]["local"], expected, atol=1e-4)


def test_invalid_input_on_one_rank_raises_on_all(ranks):
    assert all("has NaN at row 0" in results["input_error"] for results in ranks.results)


def test_crashed_rank_makes_the_others_fail(ranks):
    assert ranks.exit_codes[1] == 9
    for rank in (0, 2):
        assert ranks.exit_codes[rank] != 0
        assert "Connection" in ranks.errors[rank]
