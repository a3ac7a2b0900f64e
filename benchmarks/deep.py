"""The deep methods beside cca-zoo's, on noisy MNIST: epochs at the paper's size."""

from importlib.util import find_spec
from itertools import pairwise

import coview
from benchmarks.ceilings import compute_ceiling_fraction, get_network_precisions
from benchmarks.harness import measure_fastest

PAPER_LAYERS = (1024, 1024, 1024)
PAPER_BATCH = 800
PAPER_EPOCHS = 4


def count_operations(autoencoder):
    widths = [784, *PAPER_LAYERS, 10]
    weights = sum(a * b for a, b in pairwise(widths))
    return 2 * 49_600 * PAPER_EPOCHS * (6 * weights * (1 + autoencoder) - 2 * 784 * PAPER_LAYERS[0])


def train_coview(bench, name, precision):
    X, Y, _ = bench.load_mnist("train")
    settings = {"hidden_layer_sizes": PAPER_LAYERS, "batch_size": PAPER_BATCH, "max_epochs": PAPER_EPOCHS}
    model = getattr(coview, name)(10, precision=precision, device=bench.device, random_state=0, **settings)
    _, measurement = measure_fastest(lambda: model.fit(X, Y))
    measurement |= {
        "epoch_seconds": measurement["seconds"] / PAPER_EPOCHS,
        "loop_epoch_seconds": model.history_["seconds"][-1] / PAPER_EPOCHS,
    }
    measurement |= compute_ceiling_fraction(
        bench, precision, count_operations(name == "DCCAE"), measurement["seconds"]
    )
    return measurement | bench.compute_svm_errors(model.transform)


def train_cca_zoo(bench, name, tuned):
    import torch

    from benchmarks import cca_zoo_training
    from coview.nn import MLP

    torch.manual_seed(0)
    views = bench.load_mnist("train")[:2]
    params = {"decoders": [MLP(10, 784, PAPER_LAYERS) for _ in views]} if name == "DCCAE" else {}
    params |= {"epochs": PAPER_EPOCHS, "batch_size": PAPER_BATCH, "tuned": tuned, "device": bench.device}
    encoders = [MLP(784, 10, PAPER_LAYERS) for _ in views]
    model, measurement = measure_fastest(
        lambda: cca_zoo_training.train_model(name, encoders, views, **params)
    )
    transform = cca_zoo_training.make_canonical_transform(model, views)
    return (
        measurement
        | {"epoch_seconds": measurement["seconds"] / PAPER_EPOCHS}
        | bench.compute_svm_errors(transform)
    )


def main(bench):
    has_cca_zoo = find_spec("cca_zoo") and find_spec("lightning")
    for name in ("DCCA", "DCCAE"):
        for precision in get_network_precisions(bench):
            bench.run(f"epochs {name} {precision}", train_coview, name, precision)
        if has_cca_zoo:
            bench.run(f"epochs {name}, peer", train_cca_zoo, name, False)
            bench.run(f"epochs {name}, peer tuned", train_cca_zoo, name, True)
