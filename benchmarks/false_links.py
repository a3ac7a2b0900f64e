"""Both error rates of `select_model`'s conclusion, and the coverage of intervals, on simulated data.

`python -m benchmarks false_links` runs everything. For fewer kinds or runs:
`python -m benchmarks.false_links --runs 50 --only "^unrelated" --only "^design, sorted"`.

A simulator maps a random generator to X, Y and optionally the keyword arguments of `select_model`.
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import coview
from benchmarks.harness import Bench
from coview.evaluation import select_model
from coview.evaluation.significance import significance

RUN_COUNT = 200
STATUSES = ("associated", "ambiguous", "unrelated")


def make_noise(rng, row_count=160, widths=(6, 5)):
    return [rng.normal(size=(row_count, width)) for width in widths]


def make_autoregressive(rng, coefficient, row_count=160, widths=(6, 5)):
    return [lfilter([1], [1, -coefficient], view, axis=0) for view in make_noise(rng, row_count, widths)]


def add_shared_factor(rng, views, strength, factor=None):
    factor = rng.normal(size=(len(views[0]), 1)) if factor is None else factor
    return [view + strength * factor for view in views]


def make_associated(rng, strength, row_count=160, widths=(6, 5)):
    return add_shared_factor(rng, make_noise(rng, row_count, widths), strength)


def make_associated_series(rng, coefficient, strength):
    factor = make_autoregressive(rng, coefficient, widths=[1])[0]
    return add_shared_factor(rng, make_autoregressive(rng, coefficient), strength, factor)


def add_time_effect(rng, views, effect):
    """Add to each column a random multiple of `effect(times, phase)`, with a random phase."""
    times = np.arange(len(views[0]))[:, None]
    return [
        view + rng.normal(size=view.shape[1]) * effect(times, rng.random(view.shape[1])) for view in views
    ]


def make_trends(rng):
    return add_time_effect(rng, make_noise(rng), lambda times, phase: 4 * (times / 160) ** (1 + phase))


def make_seasons(rng, period):
    views = make_noise(rng, 240)
    return add_time_effect(
        rng, views, lambda times, phase: 1.5 * np.sin(2 * np.pi * (times / period + phase))
    )


def add_class_effects(rng, views, classes, strength=1):
    return [view + strength * rng.normal(size=(classes.max() + 1, view.shape[1]))[classes] for view in views]


def make_shuffled_dated_series(rng):
    days, order = pd.date_range("2020-01-01", periods=160), rng.permutation(160)
    return [pd.DataFrame(view, days).iloc[order] for view in make_autoregressive(rng, 0.9)]


def make_level_shifts(rng):
    """The views shift at different rows."""
    return [
        add_class_effects(rng, [view], np.sort(rng.integers(9, size=160) ** 2 // 9), 1.5)[0]
        for view in make_noise(rng)
    ]


def make_repeated_subjects(rng, visit_count, noise_std, row_count=160, widths=(6, 5), with_ids=False):
    subjects, visits = np.divmod(rng.permutation(row_count), visit_count)
    views = add_class_effects(
        rng, [noise_std * view for view in make_noise(rng, row_count, widths)], subjects
    )
    ids = [f"S{subject}_visit{visit}" for subject, visit in zip(subjects, visits, strict=True)]
    return [pd.DataFrame(view, ids) for view in views] if with_ids else views


def make_duplicate_rows(rng):
    rows = rng.permutation(np.r_[np.arange(140), rng.choice(140, 20)])
    return [view[rows] for view in make_noise(rng, 140, (40, 30))]


def make_duplicate_column(rng, typo_count=0):
    X, Y = make_noise(rng)
    kilograms = rng.normal(75, 12, 160)
    pounds = (2.2046 * kilograms).round()
    pounds[:typo_count] *= 10
    return np.c_[X, kilograms.round(1)], np.c_[pounds, Y]


def mask_values(rng, views, row_rates):
    return [np.where(rng.random(view.shape) < row_rates[:, None], np.nan, view) for view in views]


def make_shared_sentinels(rng):
    X, Y = make_noise(rng)
    rows = rng.random(160) < 0.04
    X[rows, 0] = Y[rows, 1] = -999
    return X, Y


def add_outlier_rows(rng, views, count, factor):
    gains = np.ones((len(views[0]), 1))
    gains[rng.choice(len(gains), count, replace=False)] = factor
    return [(view + 1) * gains for view in views]


def make_rare_cluster(rng, distance):
    is_member = rng.permutation(1000)[:, None] < 20
    return [view + distance * is_member for view in make_noise(rng, 1000)]


def make_confounded(rng, missing_value):
    """The views share only an age, which is recorded as `missing_value` in a tenth of the rows."""
    age = rng.uniform(20, 80, 160)
    views = add_shared_factor(rng, make_noise(rng), 1 / 15, age[:, None] - 50)
    return *views, {"covariates": {"age": np.where(rng.random(160) < 0.1, missing_value, age)}}


def sort_by_first_column(views):
    return [view[views[0][:, 0].argsort(kind="stable")] for view in views]


def make_sorted_ages(rng):
    age = rng.integers(20, 80, (160, 1))
    X, Y = add_shared_factor(rng, make_noise(rng), 1 / 30, age)
    return sort_by_first_column([np.c_[age, X], Y])


def make_gradient(rng, tolerance, is_recorded=True):
    """Species counts and habitat variables of sites in their order along a gradient."""
    gradient = np.sort(rng.random((50, 1)), axis=0)
    counts = rng.poisson(12 * np.exp(-0.5 * ((gradient - np.linspace(0, 1, 20)) / tolerance) ** 2))
    habitat = np.sin(gradient * rng.uniform(0.5, 1.5, 6) / tolerance + rng.uniform(0, 6, 6))
    habitat += 0.3 * rng.normal(size=habitat.shape)
    return counts, np.c_[habitat, gradient, np.exp(-3 * gradient)] if is_recorded else habitat


def make_factorial(rng):
    design = np.indices((3, 4, 5, 3)).reshape(4, -1).T
    return design, 0.3 * design @ rng.normal(size=(4, 3)) + rng.normal(size=(len(design), 3))


def make_zero_inflated(rng):
    views = make_associated(rng, 1, widths=(20, 15))
    return sort_by_first_column(
        [rng.poisson(np.exp(view)) * (rng.random(view.shape) < 0.4) for view in views]
    )


def make_ordinal(rng):
    return sort_by_first_column([(view + 3).round().clip(1, 5) for view in make_associated(rng, 0.6)])


def make_sorted_batches(rng):
    batches = np.arange(160) // 20
    views = add_class_effects(rng, make_associated(rng, 0.6), batches, 2)
    return *views, {"covariates": {"batch": batches.astype(str)}}


UNRELATED = {
    "independent rows": make_noise,
    "more columns than rows": lambda rng: make_noise(rng, 60, (300, 200)),
    "random walks": lambda rng: make_autoregressive(rng, 1),
    "random walks of 25 rows": lambda rng: make_autoregressive(rng, 1, 25, (3, 3)),
    "autocorrelation 0.9": lambda rng: make_autoregressive(rng, 0.9),
    "autocorrelation 0.5": lambda rng: make_autoregressive(rng, 0.5),
    "autocorrelation in shuffled dated rows": make_shuffled_dated_series,
    "trends": make_trends,
    "a season of 12 rows": lambda rng: make_seasons(rng, 12),
    "a season of 52.2 rows": lambda rng: make_seasons(rng, 52.2),
    "days of the week": lambda rng: add_class_effects(rng, make_noise(rng, 280), np.arange(280) % 7),
    "level shifts at different rows": make_level_shifts,
    "sorted by a column": lambda rng: sort_by_first_column(make_noise(rng)),
    "visits with IDs": lambda rng: make_repeated_subjects(rng, 4, 1, with_ids=True),
    "replicates without IDs": lambda rng: make_repeated_subjects(rng, 4, 0.3),
    "wide replicates without IDs": lambda rng: make_repeated_subjects(rng, 3, 1, 90, (300, 200)),
    "every row twice": lambda rng: make_repeated_subjects(rng, 2, 0),
    "20 duplicate rows": make_duplicate_rows,
    "a duplicate column in two units": make_duplicate_column,
    "a duplicate column with a typo": partial(make_duplicate_column, typo_count=1),
    "missing values in the same rows": lambda rng: mask_values(
        rng, make_noise(rng), 0.8 * (rng.random(160) < 0.25)
    ),
    "missing values at a rate per row": lambda rng: mask_values(
        rng, make_noise(rng, 160, (40, 30)), 0.6 * rng.random(160)
    ),
    "-999 in the same rows": make_shared_sentinels,
    "five outlier rows": lambda rng: add_outlier_rows(rng, make_noise(rng), 5, 30),
    "a covariate with missing values": lambda rng: make_confounded(rng, np.nan),
    "a covariate with -999": lambda rng: make_confounded(rng, -999),
}
ASSOCIATED = {
    "very weak": lambda rng: make_associated(rng, 0.27),
    "weak": lambda rng: make_associated(rng, 0.33),
    "weak and wide": lambda rng: make_associated(rng, 0.13, 60, (300, 200)),
    "autocorrelated series": lambda rng: make_associated_series(rng, 0.8, 1),
    "random walks": lambda rng: make_associated_series(rng, 1, 1.5),
    "under trends": lambda rng: add_shared_factor(rng, make_trends(rng), 0.7),
    "under a season": lambda rng: add_shared_factor(rng, make_seasons(rng, 12), 0.7),
    "in replicates": lambda rng: add_shared_factor(rng, make_repeated_subjects(rng, 4, 0.3), 1),
    "with outlier rows": lambda rng: add_outlier_rows(rng, make_associated(rng, 0.6), 5, -100),
    "a cluster of 2%": lambda rng: make_rare_cluster(rng, 3),
    "a distant cluster of 2%": lambda rng: make_rare_cluster(rng, 30),
}
#: Associated views in a systematic row order, which are compared with the same rows shuffled.
DESIGNS = {
    "sorted by class": lambda rng: add_class_effects(rng, make_noise(rng, 150), np.arange(150) // 50),
    "sorted by a column": lambda rng: sort_by_first_column(make_associated(rng, 0.4)),
    "sorted by an integer age": make_sorted_ages,
    "gradient": lambda rng: make_gradient(rng, 0.35),
    "gradient, nonlinear": lambda rng: make_gradient(rng, 0.1),
    "gradient, not recorded": lambda rng: make_gradient(rng, 0.35, is_recorded=False),
    "factorial": make_factorial,
    "zero-inflated": make_zero_inflated,
    "ordinal": make_ordinal,
    "covariate batches": make_sorted_batches,
}
#: For the 95% interval of `significance`: a simulator, and whether its views are associated.
CORRELATION_INTERVALS = {
    **{
        name: (UNRELATED[name], False)
        for name in ("independent rows", "more columns than rows", "autocorrelation 0.9", "visits with IDs")
    },
    "ten subjects": (lambda rng: make_repeated_subjects(rng, 16, 1, with_ids=True), False),
    "very weak": (ASSOCIATED["very weak"], True),
    "correlation 0.6": (lambda rng: make_associated(rng, 0.55), True),
    "correlation 0.95": (lambda rng: make_associated(rng, 2), True),
}
#: For the 90% interval of `predict_interval`: the association's strength and the number of covariates.
PREDICTION_INTERVALS = {
    "noise, 15 covariates": (0, 15),
    "associated, 15 covariates": (1, 15),
    "associated, 2 covariates": (1, 2),
}


def simulate_status(simulate, seed, method="auto", shuffle=False):
    rng = np.random.default_rng([7, seed])
    X, Y, *options = simulate(rng)
    options = options[0] if options else {}
    if shuffle:
        order = rng.permutation(len(X))
        X, Y = X[order], Y[order]
        options = {
            key: {name: column[order] for name, column in table.items()} for key, table in options.items()
        }
    return select_model(X, Y, method=method, random_state=seed, **options).conclusion.status


def measure_status_rates(simulate, run_count, method="auto", shuffle=False):
    statuses = [simulate_status(simulate, seed, method, shuffle) for seed in range(run_count)]
    return {status: statuses.count(status) / run_count for status in STATUSES}


def is_correlation_covered(simulate, is_associated, seed):
    """Whether the interval contains the correlation that the fold models have on new pairs."""
    rng = np.random.default_rng([8, seed])
    X, Y = simulate(rng)
    result = significance(coview.LinearCCA(1, reg=0.1), X, Y, n_permutations=1, random_state=seed)
    expected = 0.0
    if is_associated:
        new_views = [np.vstack(view) for view in zip(*(simulate(rng) for _ in range(40)), strict=True)]
        heldout, scores = result.heldout, []
        for fold in range(heldout.n_folds):
            rows = heldout.row_indices[heldout.layout.fold_ids == fold]
            model = coview.LinearCCA(1, reg=0.1).fit(np.delete(X, rows, 0), np.delete(Y, rows, 0))
            scores.append(model.score(*new_views))
        expected = np.mean(scores)
    return result.lower[0] <= expected <= result.upper[0]


def measure_prediction_coverage(strength, covariate_count, seed, method="auto"):
    """The fraction of new values inside the 90% intervals of a model of 100 rows."""
    rng = np.random.default_rng([9, seed])
    covariates = rng.normal(size=(500, covariate_count))
    X, Y = (
        view + covariates @ rng.normal(size=(covariate_count, view.shape[1]))
        for view in make_associated(rng, strength, 500, (30, 20))
    )
    model = select_model(
        X[:100], Y[:100], method=method, covariates=covariates[:100], random_state=seed
    ).model
    lower, upper = model.predict_interval(X[100:], 0.9, covariates=covariates[100:])
    return np.mean((lower <= Y[100:]) & (Y[100:] <= upper))


def run_kind(bench, section, name, run_count):
    start = time.process_time()
    seeds = range(run_count)
    if section == "interval":
        result = {
            "covered": np.mean([is_correlation_covered(*CORRELATION_INTERVALS[name], s) for s in seeds])
        }
    elif section == "prediction":
        result = {
            "covered": np.mean([measure_prediction_coverage(*PREDICTION_INTERVALS[name], s) for s in seeds])
        }
    else:
        result = measure_status_rates(SECTIONS[section][name], run_count)
    if section == "design":
        shuffled = measure_status_rates(DESIGNS[name], run_count, shuffle=True)
        result |= {f"shuffled_{status}": rate for status, rate in shuffled.items()}
    return result | {"runs": run_count, "cpu_seconds_per_run": (time.process_time() - start) / run_count}


SECTIONS = {
    "unrelated": UNRELATED,
    "associated": ASSOCIATED,
    "design": DESIGNS,
    "interval": CORRELATION_INTERVALS,
    "prediction": PREDICTION_INTERVALS,
}


def main(bench, run_count=RUN_COUNT):
    for section, kinds in SECTIONS.items():
        for name in kinds:
            bench.run(f"{section}, {name}", run_kind, section, name, run_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=RUN_COUNT, help="simulated data sets per kind")
    parser.add_argument("--only", action="append", help="run only the kinds whose name matches this pattern")
    parser.add_argument("-o", "--output", default="coview-results/benchmarks")
    arguments = parser.parse_args()
    main(Bench(arguments.output, None, "cpu", arguments.only), arguments.runs)
