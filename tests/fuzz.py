"""Fuzz one of the project's parsers: python tests/fuzz.py tables|arrays|models|speech|words SECONDS.

It needs `pip install atheris`. A parser may return or raise ValueError; anything else is printed once, with
the input that caused it.
"""

import contextlib
import io
import json
import random
import sys
import tempfile
import traceback
from functools import partial
from operator import itemgetter
from pathlib import Path

import atheris
import h5py
import numpy as np
import polars as pl
from scipy.io import savemat

with atheris.instrument_imports(include=["coview"]):
    import coview
    from coview.datasets.speech import read_frames, read_xrmb
    from coview.datasets.word_vectors import read_word_vectors
    from coview.datasets.words import read_phrase_ratings, read_word_ratings
    from coview.estimators import storage
    from coview.io.pairing.identifiers import find_ids
    from coview.io.reading import read_table
    from coview.serialization import container

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("*.coview"))
EDGE_CASE_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    10**12,
    0.5,
    "",
    "x",
    [],
    [1],
    [10**9],
    {},
    {"tuple": []},
    {"dict": {}},
]
ARRAY_MUTATORS = [
    *(
        partial(np.asarray, dtype=dtype)
        for dtype in (str, bytes, bool, complex, object, "f2", "u8", "i1", ">f8")
    ),
    *(partial(np.multiply, factor) for factor in (0, -1, 0.5, np.nan, np.inf, 1e300, 2**62)),
    *(itemgetter(key) for key in (0, None, (..., None), slice(0), slice(1), slice(1, None))),
    np.transpose,
    np.flip,
    np.sum,
]
SEEDS = {
    "tables": [
        b"id,a,b\n001,1.5,NA\n002,2,3\n003,4,5\n",
        b'\xef\xbb\xbfTitle\r\n\r\nid;"a;b";date\r\nx;1,5;2020-01-02\r\ny;1.234,5;\r\nTotal;3;\r\n',
        b"# note\n1 2\t3\n4 5\t6\n",
        b'"a" "b"\n"r1" 1 TRUE\n"r2" 2e3 FALSE\n',
        b'!Series\t"a"\n!series_matrix_table_begin\nID_REF\tG1\tG2\n7\t1\t2\n9\t3\t4\n!series_matrix_table_end\n',
        b'id,share,cost\n,%,USD\na,12%,"$1,200"\nb,3.5%,($5)\nc,1%,$7\n\nSource: us\n',
        b"#one\n#OTU ID\ta\tb\tc\n11\t1.200\t2\t3\n12\t5\t6\t7\n13\t1\t2\t4\n",
        '"x"\n"a" 1\n"b" 2\n"c" 4\n'.encode("utf-16"),
    ],
    "words": [b"2 2\na 0.1 2\nb c 1e3 -4\n", b"a\tb\t1.5\n", b"p1 verbobjects 0 a b c d 3\n"],
    **{name: [bytes(12)] for name in ("arrays", "models", "speech")},
}


def fuzz_tables(content, directory):
    (path := directory / "table.csv").write_bytes(content)
    rng = random.Random(content)
    options = {
        "header_line": rng.randrange(4),
        "skip_lines": [rng.randint(4, 6)],
        "decimal": rng.choice(".,"),
    }
    table = read_table(path, **{name: value for name, value in options.items() if rng.random() < 0.1})
    (table,) = find_ids([table])
    table.validate_features().find_missing_values()


def fuzz_words(content, directory):
    (path := directory / "words.txt").write_bytes(content)
    for read in (read_word_vectors, read_word_ratings, lambda p: read_phrase_ratings(p, "verbobjects")):
        with contextlib.suppress(ValueError):
            read(path)


def fuzz_models(content, directory):
    """Random bytes never pass the checksum, so this edits a real model's JSON and recomputes the checksum."""
    rng = random.Random(content)
    *header, arrays = container.read_model_file(rng.choice(FIXTURES))
    for _ in range(rng.randint(1, 2)):
        entries = list(iter_json_entries(header))
        parent, key = rng.choice(entries)
        other, other_key = rng.choice(entries)
        parent[key] = json.loads(json.dumps(rng.choice([*EDGE_CASE_VALUES, *[other[other_key]] * 5])))
    container.write_model_file(path := directory / "model.coview", *header, arrays)
    container.describe(path)
    storage.load(path)


def fuzz_arrays(content, directory):
    rng = random.Random(content)
    arrays = {"x": np.ones((6, 2)), "x_ids": np.array(list("abcdef")), "x_columns": np.array(["p", "q"])}
    # Each MATLAB file before version 7.3 costs a subprocess.
    (suffix,) = rng.choices(
        ["npz", "mat", "h5", "7.3.mat", "10x.h5", "h5ad", "parquet"], [20, 2, 20, 20, 20, 10, 20]
    )
    if suffix in ("10x.h5", "h5ad"):
        counts = {"data": np.ones(6), "indices": np.arange(6) % 2, "indptr": np.arange(7)}
        if suffix == "h5ad":
            arrays = {f"X/{key}": value for key, value in (counts | {"shape": np.array([6, 2])}).items()}
            arrays |= {
                key: np.rec.fromarrays([np.arange(n)], names="index") for key, n in (("obs", 6), ("var", 2))
            }
        else:
            counts |= {
                "shape": np.array([2, 6]),
                "barcodes": arrays["x_ids"],
                "features/name": arrays["x_columns"],
            }
            arrays = {f"matrix/{key}": value for key, value in counts.items()}
            arrays["matrix/features/feature_type"] = np.array(["Peaks"] * 2)
    path = write_mutated(arrays, directory / f"table.{suffix}", rng, mutate_legacy_matlab=True)
    find_ids([read_table(path)])[0].find_missing_values()


def fuzz_speech(content, directory):
    rng = random.Random(content)
    if rng.random() < 0.7:
        frames = {"mfcc": np.ones((12, 2)), "ema": np.ones((12, 1)), "phone": np.arange(12) // 2}
        arrays = frames | {"segment": np.arange(12), "offsets": np.arange(0, 13, 4), "speaker": np.arange(3)}
        read_frames(write_mutated(arrays, directory / "frames.npz", rng)).normalised()
    else:
        arrays = {name: np.ones((2357, 1), np.uint8) for name in ("MFCCS", "ARTICS", "LABELS", "LENGTHS")}
        read_xrmb(write_mutated(arrays, directory / "xrmb.mat", rng)).normalised()


def write_mutated(arrays, path, rng, mutate_legacy_matlab=False):
    """Random bytes are never an archive, so this mutates the arrays of a valid one, or a few of its bytes."""
    for _ in range(rng.randint(0, 2)):
        name = rng.choice(list(arrays))
        with contextlib.suppress(ValueError, TypeError, IndexError):
            arrays[name] = np.asarray(rng.choice(ARRAY_MUTATORS)(arrays[name]))
    stream, compressed = io.BytesIO(), rng.random() < 0.5
    hdf5 = path.name.endswith((".h5", ".h5ad", "7.3.mat"))
    if hdf5 or path.suffix == ".parquet":
        with contextlib.suppress(Exception):
            (write_hdf5 if hdf5 else write_parquet)(stream, arrays, path)
    elif path.suffix == ".mat":
        savemat(
            stream,
            rng.choice([arrays, {"data": arrays}]) if mutate_legacy_matlab else arrays,
            do_compression=compressed,
        )
    else:
        (np.savez_compressed if compressed else np.savez)(stream, **arrays)
    content = bytearray(stream.getvalue())
    # Changed bytes would test the compiled readers of HDF5 and Parquet, and not this project's code.
    mutate_bytes = path.suffix == ".npz" or (path.suffix == ".mat" and mutate_legacy_matlab and not hdf5)
    for _ in range(rng.choice([0, 0, 1, 3]) * mutate_bytes):
        content[rng.randrange(len(content))] = rng.randrange(256)
    # HDF5 would reuse the handle of the previous file, which is still open.
    path.unlink(missing_ok=True)
    path.write_bytes(content[: rng.choice([None] * 9 + [rng.randrange(len(content) + 1)])])
    return path


def write_hdf5(stream, arrays, path):
    matlab = path.suffix == ".mat"
    with h5py.File(stream, "w", userblock_size=512 * matlab) as file:
        for name, array in arrays.items():
            text = array.dtype.dtype == "U"
            if matlab:
                file[name] = np.atleast_2d(array.astype("U1").view("u4").astype("u2") if text else array.T)
                file[name].attrs["MATLAB_class"] = np.bytes_("char" if text else "double")
            else:
                file[name] = array.astype(bytes) if text else array
    if matlab:
        stream.seek(0)
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_parquet(stream, arrays, path):
    columns = {name: array.tolist() for name, array in arrays.items() if name != "x_columns"}
    pl.DataFrame(columns).with_columns(inner=pl.struct("x")).write_parquet(stream)


def iter_json_entries(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from iter_json_entries(child)


def main(name, seconds):
    directory, seen = Path(tempfile.mkdtemp(prefix=f"{coview.__name__}-fuzz-")), set()
    (corpus := directory / "corpus").mkdir()
    for number, seed in enumerate(SEEDS[name]):
        (corpus / str(number)).write_bytes(seed)

    def run_target(content):
        try:
            globals()[f"fuzz_{name}"](content, directory)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            # A ValueError that does not name the file comes from a library, and tells the user nothing.
            if isinstance(error, ValueError | OSError) and any(
                file.name in str(error) for file in directory.glob("*.*")
            ):
                return
            frames = [
                frame for frame in traceback.extract_tb(error.__traceback__) if "coview" in frame.filename
            ]
            if frames and (signature := (frames[-1].filename, frames[-1].lineno, type(error))) not in seen:
                seen.add(signature)
                print("FAILURE", signature, repr(error)[:200], content, flush=True)

    atheris.Setup(
        [
            sys.argv[0],
            str(corpus),
            f"-max_total_time={seconds}",
            "-max_len=400",
            # atheris keeps every array that a traced comparison returns: 2 GB in ten minutes of `speech`.
            "-rss_limit_mb=6000",
            "-verbosity=0",
            f"-artifact_prefix={directory}/",
            "-print_final_stats=1",
        ],
        run_target,
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
