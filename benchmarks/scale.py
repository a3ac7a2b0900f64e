"""Data on disk and several processes: memory, growth with the rows, and speed-up."""

import os
import shutil
from datetime import timedelta

import numpy as np

import coview
from benchmarks.harness import make_correlated_views, measure_fastest

# Two float32 views of 250 columns make 8 GB at 4 million rows.
WIDTH = 250
ROWS = 4_000_000
MODELS = {
    "LinearCCA": {},
    "KernelCCA": {"approximation": "nystroem", "rank": 500},
    "DCCAE": {"max_epochs": 1},
}


def write_views(bench):
    directory = bench.output_directory / "large"
    directory.mkdir(exist_ok=True)
    files = [
        np.lib.format.open_memmap(directory / f"{name}.npy", "w+", np.float32, (ROWS, WIDTH)) for name in "xy"
    ]
    for start in range(0, ROWS, 100_000):
        for file, block in zip(
            files, make_correlated_views(100_000, (WIDTH, WIDTH), seed=start + 1), strict=True
        ):
            file[start : start + 100_000] = block
    for file in files:
        file.flush()
    return {"gigabytes": sum(file.nbytes for file in files) / 1e9}


def fit_from_disk(bench, name, rows):
    X, Y = (np.load(bench.output_directory / "large" / f"{view}.npy", mmap_mode="r")[:rows] for view in "xy")
    model = getattr(coview, name)(5, random_state=0, device=bench.device, **MODELS[name])
    _, measurement = measure_fastest(lambda: model.fit(X, Y))
    return measurement | {"held_out_total": model.score(*make_correlated_views(5000, (WIDTH, WIDTH)))}


def fit_sorted_digits(bench, streamed):
    """MNIST would be loaded whole, so the limits are lowered until the shuffle buffer holds a tenth."""
    from coview.training import batches

    X, Y, labels = bench.load_mnist("train")
    if streamed:
        batches.MAX_DISK_CACHE_BYTES = 0
        batches.SHUFFLE_BUFFER_BYTES = 5000 * 1568 * 2
        for name, view in zip("xy", (X, Y), strict=True):
            np.save(bench.output_directory / f"sorted-{name}.npy", view[np.argsort(labels, kind="stable")])
        X, Y = (np.load(bench.output_directory / f"sorted-{name}.npy", mmap_mode="r") for name in "xy")
    model, measurement = measure_fastest(
        lambda: coview.DCCA(10, random_state=0, device=bench.device).fit(X, Y)
    )
    return measurement | bench.compute_svm_errors(model.transform)


def fit_on_rank(rank, world_size, bench, name, repeat_count, params, times):
    import torch
    from threadpoolctl import threadpool_limits

    model = getattr(coview, name)(10, distributed=world_size > 1, random_state=0, device="cpu", **params)
    torch.set_num_threads(1)
    threadpool_limits(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    address = f"file://{bench.output_directory.resolve()}/rendezvous"
    torch.distributed.init_process_group("gloo", address, timedelta(minutes=5), world_size, rank)
    X, Y = (
        np.tile(np.array_split(view, world_size)[rank], (repeat_count, 1))
        for view in bench.load_mnist("train")[:2]
    )
    torch.distributed.barrier()
    times[rank] = measure_fastest(lambda: model.fit(X, Y))[1]["seconds"]
    torch.distributed.destroy_process_group()


def measure_speedup(bench, name, repeat_count, **params):
    import torch

    seconds = []
    for world_size in (1, 2):
        (bench.output_directory / "rendezvous").unlink(missing_ok=True)
        times = torch.zeros(world_size).share_memory_()
        torch.multiprocessing.spawn(
            fit_on_rank, (world_size, bench, name, repeat_count, params, times), world_size
        )
        seconds.append(float(times.max()))
    return {"one_process": seconds[0], "two_processes": seconds[1], "speed_up": seconds[0] / seconds[1]}


def main(bench):
    bench.run("disk files", write_views)
    for name in MODELS:
        for rows in (ROWS // 10, ROWS):
            bench.run(f"disk {name}, {rows} rows", fit_from_disk, name, rows)
    shutil.rmtree(bench.output_directory / "large", ignore_errors=True)
    bench.run("sorted digits in memory", fit_sorted_digits, False)
    bench.run("sorted digits streamed", fit_sorted_digits, True)
    bench.run("processes LinearCCA", measure_speedup, "LinearCCA", 8, reg=0.1)
    bench.run("processes KernelCCA", measure_speedup, "KernelCCA", 4, reg=1e-4, rank=1000)
    bench.run("processes DCCA, default", measure_speedup, "DCCA", 1, max_epochs=8)
    large = {"hidden_layer_sizes": (1024, 1024, 1024), "batch_size": 8000, "max_epochs": 3}
    bench.run("processes DCCA, large", measure_speedup, "DCCA", 1, **large)
