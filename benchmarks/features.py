"""Every other feature, through the library and the command, on small, tall and wide inputs."""

import subprocess
import sys

import numpy as np
import psutil

import coview
from benchmarks.harness import make_correlated_views, measure_fastest, measure_resources

SHAPES = {"small": (200, (20, 15)), "tall": (1_000_000, (30, 20)), "wide": (300, (50_000, 2000))}
COMMANDS = {
    "fit cca": "fit x.csv y.csv --method cca -k 3 -o m.coview",
    "fit auto": "fit x.csv y.csv -o auto.coview",
    "transform": "transform m.coview x.csv -o features.csv",
    "score": "score m.coview x.csv y.csv",
    "predict": "predict m.coview x.csv -o predicted.csv",
    "match": "match m.coview few.csv y.csv -o matches.csv",
    "report": "report m.coview x.csv y.csv -o report.html",
    "compare": "compare x.csv y.csv -k 3",
    "export": "export m.coview",
    "info": "info m.coview",
}


def write_inputs(bench, shape):
    import polars as pl

    directory = bench.output_directory / shape
    directory.mkdir(exist_ok=True)
    for name, view in zip("xy", make_correlated_views(*SHAPES[shape]), strict=True):
        frame = pl.DataFrame(view, [f"{name}{j}" for j in range(view.shape[1])], orient="row")
        frame.insert_column(0, pl.Series("id", [f"s{i}" for i in range(len(view))]))
        frame.write_csv(directory / f"{name}.csv", float_precision=4)
        if name == "x":
            frame.head(200).write_csv(directory / "few.csv", float_precision=4)
    return {}


def measure_library(bench, shape):
    """Seconds and added megabytes of each call."""
    from coview.evaluation import compare
    from coview.evaluation.significance import significance
    from coview.io import read_pairs
    from coview.report import write_report

    directory = bench.output_directory / shape
    X, Y = make_correlated_views(*SHAPES[shape])
    results = {}

    def record_call(name, job, repeats=1):
        value, measurement = measure_fastest(job, repeats)
        results[name] = (float(f"{measurement['seconds']:.3g}"), round(measurement["added_mb"]))
        return value

    record_call("read and pair", lambda: read_pairs(directory / "x.csv", directory / "y.csv"))
    for estimator_class in (coview.DCCA, coview.KernelCCA, coview.LinearCCA):
        name = estimator_class.__name__
        model = estimator_class(3, random_state=0, device=bench.device)
        record_call(f"{name} fit", lambda model=model: model.fit(X, Y))
        record_call(f"{name} transform", lambda model=model: model.transform(X))
        record_call(f"{name} transform 1 row", lambda model=model: model.transform(X[:1]), 20)
        model.save(directory / "library.coview")
        record_call(f"{name} load", lambda: coview.load(directory / "library.coview"), 3)
    record_call("sparse fit", lambda: coview.LinearCCA(3, n_nonzero=5).fit(X, Y))
    record_call("confounds fit", lambda: coview.LinearCCA(3, confounds=[0]).fit(X, Y))
    record_call("significance", lambda: significance(model, X, Y))
    record_call("report", lambda: write_report(model, X, Y, directory / "library.html"))
    record_call("compare", lambda: compare(X, Y, n_components=3))
    return results


def run_python(directory, *arguments, repeats=1):
    """Seconds and peak megabytes of a program's fastest run, start-up included."""
    runs = []
    for _ in range(repeats):
        process = psutil.Popen(
            [sys.executable, *arguments], cwd=directory, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        with measure_resources(process) as measurement:
            error = process.communicate()[1]
        if process.returncode:
            raise RuntimeError(f"{' '.join(arguments)}: {error.decode()}")
        runs.append((float(np.round(measurement["seconds"], 2)), round(measurement["peak_mb"])))
    return min(runs)


def measure_commands(bench, shape):
    return {
        name: run_python(bench.output_directory / shape, "-m", "coview", *line.split())
        for name, line in COMMANDS.items()
    }


def measure_startup(bench):
    """The commands on small files, beside the imports that any such program needs."""
    programs = {"imports": ["-c", "import numpy, polars, typer"]}
    for name in ("fit cca", "fit auto", "transform", "score", "predict", "match"):
        programs[name] = ["-m", "coview", *COMMANDS[name].split()]
    return {
        name: run_python(bench.output_directory / "small", *arguments, repeats=3)[0]
        for name, arguments in programs.items()
    }


def fit_square_views(bench):
    """A linear fit of two views with as many columns as rows, and its quality on new ones."""
    views = make_correlated_views(6000, (5000, 5000))
    for name, view in zip("xy", views, strict=True):
        np.save(bench.output_directory / f"square-{name}.npy", view[:5000])
    line = "fit square-x.npy square-y.npy --method cca -o square.coview"
    seconds, peak = run_python(bench.output_directory, "-m", "coview", *line.split())
    correlations = coview.load(bench.output_directory / "square.coview").correlations(
        *(view[5000:] for view in views)
    )
    return {"seconds": seconds, "peak_mb": peak, "held_out": correlations.round(4).tolist()}


def main(bench):
    for shape in SHAPES:
        bench.run(f"{shape} files", write_inputs, shape)
        bench.run(f"{shape} library", measure_library, shape)
        bench.run(f"{shape} command", measure_commands, shape)
    bench.run("start-up", measure_startup)
    bench.run("square", fit_square_views)
