"""Run the benchmarks: python -m benchmarks [SUITE ...] [--data-dir DIR] [--device cuda] [--only TEXT]."""

import argparse
from importlib import import_module

from benchmarks.harness import Bench

DEFAULT_SUITES = ["ceilings", "closed_form", "deep", "features"]
OTHER_SUITES = [
    "races",
    "real",
    "analysis",
    "accuracy",
    "tables",
    "scale",
    "crashes",
    "independence",
    "false_links",
    "counts",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    suites_help = f"by default {', '.join(DEFAULT_SUITES)}; also {', '.join(OTHER_SUITES)}"
    parser.add_argument("suites", nargs="*", help=suites_help)
    parser.add_argument("--data-dir", help="the data directory; without it, MNIST is downloaded")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", action="append", help="run only jobs whose name matches this pattern")
    parser.add_argument("-o", "--output", default="coview-results/benchmarks")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - {*DEFAULT_SUITES, *OTHER_SUITES}:
        parser.error(f"unknown suites: {', '.join(unknown)}")
    bench = Bench(arguments.output, arguments.data_dir, arguments.device, arguments.only)
    for suite in arguments.suites or DEFAULT_SUITES:
        import_module(f"benchmarks.{suite}").main(bench)
