"""The best rate of large matrix products that the machine's libraries reach, in GFLOP/s."""

import numpy as np

from benchmarks.harness import measure_fastest

SIZE = 2048


def measure_ceiling(bench, precision):
    import torch

    square = torch.rand(SIZE, SIZE, dtype=getattr(torch, precision), device=bench.device)
    image, kernel = square[None, :, None].permute(0, 3, 1, 2), square[:, :, None, None]
    implementations = {"torch": lambda: float((square @ square)[0, 0])}
    if precision != "float64":
        implementations["torch convolution"] = lambda: float(torch.conv2d(image, kernel)[0, 0, 0, 0])
    if precision != "bfloat16" and bench.device == "cpu":
        implementations["numpy"] = lambda: np.matmul(square.numpy(), square.numpy())
    rates = {
        name: 2 * SIZE**3 / measure_fastest(multiply, 8)[1]["seconds"] / 1e9
        for name, multiply in implementations.items()
    }
    return rates | {"best": max(rates.values())}


def compute_ceiling_fraction(bench, precision, operations, seconds):
    """Return a job's matrix product FLOP rate, over its whole time, as a fraction of the peak rate."""
    peak = bench.results.get(f"ceiling {precision}")
    return {"share_of_ceiling": operations / seconds / 1e9 / peak["best"]} if peak else {}


def get_network_precisions(bench):
    """Exclude bfloat16 where it is emulated, which is far slower than float32."""
    import torch

    from coview.training.config import has_bfloat16

    return ("float32", "bfloat16") if has_bfloat16(torch.device(bench.device)) else ("float32",)


def main(bench):
    for precision in ("float64", *get_network_precisions(bench)):
        bench.run(f"ceiling {precision}", measure_ceiling, precision)
