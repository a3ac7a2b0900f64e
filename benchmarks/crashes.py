"""Kill a fit at 20 random moments, half of them during a write, and resume it each time."""

import os
import shutil
import signal
import time

import numpy as np

import coview
from benchmarks.harness import make_correlated_views

KILLS = 20


def fit_with_checkpoints(directory):
    X, Y = make_correlated_views(2000, (30, 20))
    model = coview.DCCAE(3, max_epochs=10, random_state=0, checkpoint_dir=directory, device="cpu")
    return model.fit_transform(X, Y)


def kill_and_resume(bench):
    import torch

    from coview.training import checkpoint

    torch.set_num_threads(1)
    # A checkpoint after every step makes the resumed runs start from many different steps.
    checkpoint.MIN_INTERVAL_SECONDS = 0
    directory = bench.output_directory / "checkpoints"
    rng = np.random.default_rng(0)
    shutil.rmtree(directory, ignore_errors=True)
    expected = fit_with_checkpoints(None)
    started = time.perf_counter()
    fit_with_checkpoints(directory)
    fit_seconds = time.perf_counter() - started
    counts = {"killed": 0, "during_a_write": 0, "same_model": 0}
    while counts["killed"] < KILLS:
        shutil.rmtree(directory)
        pid = os.fork()
        if pid == 0:
            fit_with_checkpoints(directory)
            os._exit(0)
        time.sleep(rng.uniform(0.05, 0.9) * fit_seconds)
        deadline = time.monotonic() + 0.1 * fit_seconds
        while counts["killed"] % 2 and time.monotonic() < deadline and not list(directory.glob(".coview-*")):
            time.sleep(0.0002)
        os.kill(pid, signal.SIGKILL)
        if os.WIFSIGNALED(os.waitpid(pid, 0)[1]):
            counts["killed"] += 1
            counts["during_a_write"] += bool(list(directory.glob(".coview-*")))
            counts["same_model"] += np.array_equal(fit_with_checkpoints(directory), expected)
    return counts


def main(bench):
    bench.run("kill and resume", kill_and_resume)
