"""Timing, peak memory, and results that are saved as they finish."""

import json
import multiprocessing
import re
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from coview.runtime.atomic import write_atomically


def get_private_bytes(process):
    """Return the resident memory that is not file-backed."""
    info = process.memory_info()
    return info.rss - getattr(info, "shared", 0)


@contextmanager
def measure_resources(process=None):
    """Yield a dict that receives the block's "seconds" and private memory: "peak_mb" and "added_mb"."""
    process = process or psutil.Process()
    result = {}
    done = threading.Event()
    samples = [get_private_bytes(process)]

    def sample_memory():
        while not done.wait(0.02):
            try:
                samples.append(get_private_bytes(process))
            except psutil.Error:
                return

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    started = time.perf_counter()
    try:
        yield result
    finally:
        result["seconds"] = time.perf_counter() - started
        done.set()
        sampler.join()
        result |= {"peak_mb": max(samples) / 1e6, "added_mb": (max(samples) - samples[0]) / 1e6}


def measure_fastest(job, repeats=1):
    """Return the job's last value, and the time of its fastest run with the memory of its first."""
    runs = []
    for _ in range(repeats):
        with measure_resources() as run:
            value = job()
        runs.append(run)
    return value, runs[0] | {"seconds": min(run["seconds"] for run in runs)}


class Bench:
    """Runs each job in a fresh process, so that none inherits another's memory or threads."""

    def __init__(self, output_directory, data_dir, device, only):
        self.output_directory = Path(output_directory)
        self.data_dir = data_dir
        self.device = device
        self.only = only
        self.output_directory.mkdir(parents=True, exist_ok=True)
        self.path = self.output_directory / "results.json"

    @property
    def results(self):
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def run(self, name, job, *args, **kwargs):
        if self.only and not any(re.search(pattern, name) for pattern in self.only):
            return
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(job, self, *args, **kwargs).result()
        with write_atomically(self.path) as path:
            path.write_text(json.dumps(self.results | {name: result}, indent=1))
        rounded = {key: float(f"{value:.4g}") for key, value in result.items() if isinstance(value, float)}
        print(name, result | rounded, flush=True)

    def load_mnist(self, split, *, dtype=np.float32):
        """Return the two flattened views and the labels of a split of noisy MNIST."""
        cache_path = self.output_directory / f"mnist-flat-{split}.npz"
        if not cache_path.exists():
            from coview.datasets.mnist import noisy_mnist

            for name, pairs in noisy_mnist(self.data_dir).items():
                np.savez(
                    self.output_directory / f"mnist-flat-{name}.npz",
                    *pairs.get_views(flat=True),
                    pairs.labels,
                )
        X, Y, labels = np.load(cache_path).values()
        return X.astype(dtype, copy=False), Y.astype(dtype, copy=False), labels

    def compute_svm_errors(self, transform):
        """Return the SVM's error in percent on the tuning and the test split of noisy MNIST."""
        from coview.evaluation.probes import svm_error

        splits = [self.load_mnist(split) for split in ("train", "tune", "test")]
        result = svm_error(*((transform(X), labels) for X, _, labels in splits))
        return {"tuning_error": 100 * result.tuning_error, "error": 100 * result.error}


def make_correlated_views(n, widths, seed=0, dtype=np.float32):
    """Noisy mixtures of five shared factors. The mixing is the same for every seed."""
    rng = np.random.default_rng(seed + 1)
    mixing = np.random.default_rng(0)
    shared = rng.standard_normal((n, 5), dtype)
    return [
        shared @ mixing.standard_normal((5, d), dtype) + 2 * rng.standard_normal((n, d), dtype)
        for d in widths
    ]
