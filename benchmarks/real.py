"""Default coview beside baseline methods on real tasks, and default `DCCA` beside `LinearCCA`."""

import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import coview
from benchmarks import real_baselines, real_tasks
from benchmarks.real_tasks import TASKS
from coview.evaluation import select_model
from coview.preprocessing import Lags

SEEDS = (0, 1, 2)
BASELINES = {
    "cca-zoo": real_baselines.CcaZoo,
    "PCA and neighbours": real_baselines.Neighbors,
    "ridge": real_baselines.Ridge,
    "Procrustes": real_baselines.Procrustes,
    "MOFA+": real_baselines.Mofa,
}
#: The package that a baseline needs, and the tasks of its field if it has one.
REQUIREMENTS = {
    "cca-zoo": ("cca_zoo", TASKS),
    "MOFA+": ("mofapy2", ("pbmc10k", "pbmc1k", "snareseq", "microbiome", "liver")),
    "totalVI": ("scvi", ("pbmc10k", "pbmc1k")),
}
TOTALVI_MINUTES = 5
TRAINING_TRIALS = 60
SEGMENT_COUNT = 10


def average_over_splits(bench, name, seed, evaluate_split):
    task = TASKS[name]
    runs = []
    X, Y, labels, groups = real_tasks.load_task(bench.data_dir, task)
    for train, test in real_tasks.make_splits(X.shape[0], groups, seed):
        runs.append(
            evaluate_split(task, X, Y, labels, None if groups is None else groups[train], train, test)
        )
    return {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}


def evaluate_method(bench, name, method, seed):
    def evaluate_split(task, X, Y, labels, groups, train, test):
        started = time.perf_counter()
        if method == "coview":
            params = {"device": bench.device}
            model = select_model(X[train], Y[train], groups=groups, params=params, random_state=seed).model
        elif method == "totalVI":
            model = real_baselines.TotalVI(X, Y, train, seed, TOTALVI_MINUTES)
        else:
            model = BASELINES[method](task, X[train], Y[train], seed)
        result = {"seconds": time.perf_counter() - started}
        if method == "coview":
            lower, upper = model.predict_interval(X[test])
            truth = real_tasks.to_dense(Y[test])
            marginal_interval = np.quantile(real_tasks.to_dense(Y[train]), [0.05, 0.95], axis=0)
            result["covered"] = 100 * np.mean((lower <= truth) & (truth <= upper))
            marginal_width = np.ptp(marginal_interval, axis=0)
            is_variable = marginal_width > 0
            result["width"] = np.mean((upper - lower).mean(axis=0)[is_variable] / marginal_width[is_variable])
        if method == "totalVI":
            result["epochs"] = model.epoch_count
        return result | real_tasks.compute_metrics(task, model, X, Y, labels, train, test)

    return average_over_splits(bench, name, seed, evaluate_split)


def compare_deep_with_linear(bench, name):
    def evaluate_split(task, X, Y, labels, groups, train, test):
        count = min(16, Y.shape[1] - 1, len(train) // 10)
        result = {}
        for estimator_class in (coview.LinearCCA, coview.DCCA):
            model = estimator_class(count, preprocess="auto", random_state=0, device=bench.device)
            model.fit(X[train], Y[train], groups=groups)
            result[estimator_class.__name__] = real_tasks.compute_recall(
                model.similarity(X[test], Y[test]), task.recall_k
            )
        return result

    return average_over_splits(bench, name, 0, evaluate_split)


def fit_coview_decoder(trials, shown, codes, seed):
    X, Y = np.vstack(trials), codes[shown].reshape(-1, 1).astype(np.float32)
    steps = [Lags(0, 12), Lags(17, 2)]
    sequences = np.arange(len(trials)).repeat(trials.shape[1])
    model = select_model(X, Y, sequences=sequences, params={"preprocess": steps}, random_state=seed).model
    keys = np.stack([model.match_keys(code[:, None].astype(np.float32), view=1) for code in codes])
    return lambda trial: (
        np.einsum("tk,ctk->ct", model.match_keys(trial), keys).reshape(len(codes), SEGMENT_COUNT, -1).sum(2)
    )


def fit_rcca_decoder(trials, shown, codes, seed):
    from pyntbci.classifiers import rCCA

    model = rCCA(codes, 60, event="duration", onset_event=True, encoding_length=0.3)
    model.fit(trials.transpose(0, 2, 1), shown)

    def normalize_segments(series):
        segments = series.reshape(*series.shape[:-1], SEGMENT_COUNT, -1)
        segments = segments - segments.mean(axis=-1, keepdims=True)
        return segments / np.linalg.norm(segments, axis=-1, keepdims=True)

    # The response to a code's first cycle differs from that to the later ones.
    cycles = np.concatenate([model.Ts_, np.tile(model.Tw_, trials.shape[1] // codes.shape[1])], axis=2)
    templates = normalize_segments(cycles[:, 0, : trials.shape[1]])
    return lambda trial: np.sum(templates * normalize_segments(trial @ model.w_[:, 0]), axis=-1)


def evaluate_eeg(bench, fit_decoder, seed):
    """The percentage of segments of 1.05 s in which the attended one of 20 flash codes is identified."""
    stored = np.load(Path(bench.data_dir) / "real" / "cvep_eeg.npz")
    is_correct = []
    seconds = []
    for trials, shown in zip(stored["eeg"], stored["shown"], strict=True):
        order = np.roll(np.arange(len(trials)), seed * len(trials) // len(SEEDS))
        train, test = np.split(order, [TRAINING_TRIALS])
        started = time.perf_counter()
        score_codes = fit_decoder(trials[train], shown[train], stored["codes"], seed)
        seconds.append(time.perf_counter() - started)
        is_correct += [score_codes(trials[index]).argmax(axis=0) == shown[index] for index in test]
    return {"seconds": float(np.mean(seconds)), "match": 100 * float(np.mean(is_correct))}


def write_table(bench):
    """Write the means over the seeds, with the best of each metric in bold."""
    methods = ["coview", *BASELINES, "totalVI", "pyntbci"]
    results = bench.results
    lines = []
    for metric, digits in {"match": 1, "predict": 3, "label": 1, "seconds": 1}.items():
        lines += ["", f"| {metric} | {' | '.join(methods)} |", "|---" * (len(methods) + 1) + "|"]
        for name in (*TASKS, "eeg"):
            means = {}
            for method in methods:
                runs = [results.get(f"{name}, {method}, seed {seed}", {}) for seed in SEEDS]
                if values := [run[metric] for run in runs if metric in run]:
                    means[method] = round(float(np.mean(values)), digits)
            cells = dict.fromkeys(methods, "")
            for method, mean in means.items():
                cells[method] = f"{mean:.{digits}f}"
                if metric != "seconds" and mean == max(means.values()):
                    cells[method] = f"**{cells[method]}**"
            if means:
                lines.append(f"| {name} | {' | '.join(cells.values())} |")
    (bench.output_directory / "real.md").write_text("\n".join(lines) + "\n")


def main(bench):
    if bench.data_dir is None:
        raise SystemExit("The real suite needs --data-dir; docs/real-data.md lists its files.")
    for seed in SEEDS:
        for name in TASKS:
            for method in ("coview", *BASELINES, "totalVI"):
                package, tasks = REQUIREMENTS.get(method, ("coview", TASKS))
                if name in tasks and find_spec(package):
                    bench.run(f"{name}, {method}, seed {seed}", evaluate_method, name, method, seed)
        bench.run(f"eeg, coview, seed {seed}", evaluate_eeg, fit_coview_decoder, seed)
        if find_spec("pyntbci"):
            bench.run(f"eeg, pyntbci, seed {seed}", evaluate_eeg, fit_rcca_decoder, seed)
    for name in TASKS:
        bench.run(f"{name}, deep beside linear", compare_deep_with_linear, name)
    write_table(bench)
