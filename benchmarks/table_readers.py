"""Time table libraries on a tall and a wide CSV file, from the file to IDs and a float64 matrix.

    python benchmarks/table_readers.py DIRECTORY [--readers coview polars] [--shapes tall]

The two files (0.9 GB in all) are written into DIRECTORY once. Each reading runs in a fresh process.
"""

import argparse
import importlib
import multiprocessing
import resource
import time
from pathlib import Path

SHAPES = {"tall": (1_000_000, 100), "wide": (500, 50_000)}
MODULES = {"polars": "polars", "pyarrow": "pyarrow.csv", "pandas": "pandas", "coview": "coview.io.reading"}


def write_file(path, rows, columns):
    import numpy as np
    import polars as pl

    values = np.random.default_rng(0).standard_normal((rows, columns), dtype=np.float32)
    frame = pl.DataFrame(values, schema=[f"c{j}" for j in range(columns)], orient="row")
    frame.insert_column(0, pl.Series("id", [f"s{i}" for i in range(rows)])).write_csv(path, float_precision=4)


def read_file(reader, path):
    import numpy as np

    library = importlib.import_module(MODULES[reader])
    start = time.perf_counter()
    if reader == "polars":
        values = library.read_csv(path).drop("id").to_numpy()
    elif reader == "pyarrow":
        # The default block of 1 MB holds only two rows of the wide file.
        table = library.read_csv(path, library.ReadOptions(block_size=1 << 26))
        values = np.array([column.to_numpy() for column in table.columns[1:]]).T
    elif reader == "pandas":
        values = library.read_csv(path, index_col="id").to_numpy()
    else:
        values = library.read_table(path).values
    seconds = time.perf_counter() - start
    return values.shape, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--readers", nargs="*", default=list(MODULES), choices=list(MODULES))
    parser.add_argument("--shapes", nargs="*", default=list(SHAPES), choices=list(SHAPES))
    options = parser.parse_args()
    options.output_directory.mkdir(exist_ok=True)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_process:
        for shape in options.shapes:
            path = options.output_directory / f"{shape}.csv"
            if not path.exists():
                fresh_process.apply(write_file, (path, *SHAPES[shape]))
            for reader in options.readers:
                actual_shape, seconds, peak = fresh_process.apply(read_file, (reader, path))
                assert actual_shape == SHAPES[shape]
                print(f"{shape:5} {reader:8} {seconds:5.1f} s {peak:5.1f} GB", flush=True)


if __name__ == "__main__":
    main()
