"""Noisy MNIST over three seeds, by the protocol of `coview reproduce mnist`."""

from itertools import product

from coview.datasets.mnist import noisy_mnist
from coview.experiments.mnist import run_mnist
from coview.experiments.mnist.presets import PAIRS_SEED, get_candidate_params
from coview.experiments.mnist.run import evaluate_method

SEEDS = (0, 1, 2)


def summarize_row(row):
    percent = {name: 100 * row[name] for name in ("error", "tuning_error", "clustering_accuracy")}
    return percent | {"seconds": row["seconds"]}


def evaluate_params(bench, method, images, params, seed):
    splits = noisy_mnist(bench.data_dir, seed=PAIRS_SEED)
    row, _ = evaluate_method(method, [params | {"device": bench.device}], splits, images, seed)
    return summarize_row(row)


def evaluate_best_preset(bench, method, seed):
    store = run_mnist(bench.output_directory, bench.data_dir, preset="best", seed=seed, only=[method])
    return summarize_row(store.rows[method])


def evaluate_paper_recipe(bench, method, pretraining_epochs, seed):
    """The authors' recipe for DCCA's number of steps, with layers a quarter as wide."""
    equal_budget = {
        "max_epochs": 50,
        "pretraining_epochs": pretraining_epochs,
        "hidden_layer_sizes": (256,) * 3,
    }
    return evaluate_params(
        bench, method, False, get_candidate_params(method, "paper", False)[0] | equal_budget, seed
    )


def main(bench):
    for seed, method, epochs in product(SEEDS, ("dcca", "dccae"), (0, 5)):
        name = f"recipe {method}, {epochs} epochs of pretraining, seed {seed}"
        bench.run(name, evaluate_paper_recipe, method, epochs, seed)
    for seed in SEEDS:
        for method in ("dcca", "dccae"):
            bench.run(f"flat {method}, seed {seed}", evaluate_params, method, False, {}, seed)
        for method in ("dcca", "corrae", "distae", "splitae"):
            bench.run(f"flat best {method}, seed {seed}", evaluate_best_preset, method, seed)
        bench.run(f"images, seed {seed}", evaluate_params, "dcca", True, {}, seed)
        [best_params] = get_candidate_params("dcca", "best", True)
        bench.run(f"images best, seed {seed}", evaluate_params, "dcca", True, best_params, seed)
