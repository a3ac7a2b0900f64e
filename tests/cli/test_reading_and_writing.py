"""Text file options, output encoding, and failed writes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sklearn
from scipy.io import savemat

from coview.runtime.atomic import write_atomically


def test_options_suggested_by_errors_work(run, study):
    text = study.a.rename(columns={"a0": "größe"}).to_csv().splitlines()
    Path("a.csv").write_text("\n".join([*text[:9], "half,1", "", "x,1,2,lost,4,5", *text[9:]]), "cp1252")
    study.b.rename(columns={"b0": "Ál"}).to_csv("b.csv")
    line = "fit a.csv b.csv --method cca -k 1"
    for _ in range(3):
        line += " " + re.search(r"--\S+ a.csv=\w+", run(line, 1).err)[0]
    assert "Paired 150 rows" in run(line).err


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--encoding absent.csv=cp1252", "absent.csv, which does not exist"),
        ("--encoding cp1252 --encoding utf-8", "FILE=VALUE"),
        ("--header-line top", "number of a line"),
        ("--skip-lines 5-2", "as in 2,5-7"),
        ("--skip-lines 999", "no line 999"),
        ("--decimal x", "decimal mark"),
    ],
)
def test_invalid_text_option_is_named(run, study, option, message):
    assert message in run(f"fit a.csv b.csv {option}", 1).err


def test_vector_is_read_as_one_sample(run, fitted):
    row = fitted.a.to_numpy()[:1]
    np.save("row.npy", row)
    np.save("vector.npy", row[0])
    savemat("row.mat", {"x": row})
    np.savetxt("row.txt", row)
    expected = run("transform m.coview row.npy").out
    assert [run(f"transform m.coview {file}").out for file in ("vector.npy", "row.mat", "row.txt")] == [
        expected
    ] * 3


def run_subprocess(line, **options):
    return subprocess.run([sys.executable, "-m", "coview", *line.split()], capture_output=True, **options)


def test_stdout_is_utf8_in_any_code_page(fitted):
    fitted.a.rename(index={"00000": "Łódź"}).to_csv("a.csv")
    result = run_subprocess("transform m.coview a.csv", env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "Łódź" in result.stdout.decode()


@pytest.mark.parametrize("max_bytes", [2000, 12_000])
def test_failed_workbook_write_is_one_error_line(fitted, max_bytes):
    pytest.importorskip("xlsxwriter")
    resource, before = pytest.importorskip("resource"), set(Path().iterdir())
    limit = (resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
    result = run_subprocess(
        "transform m.coview a.csv -o z.xlsx", preexec_fn=lambda: resource.setrlimit(*limit)
    )
    (line,) = result.stderr.decode().splitlines()
    assert result.returncode == 1 and "z.xlsx" in line and set(Path().iterdir()) == before


def test_atomic_write_removes_only_stale_temp_files(tmp_path):
    (stale := tmp_path / ".coview-stale").mkdir()
    (stale / "z [1].csv").touch()
    with write_atomically(target := tmp_path / "z [1].csv") as first, first.open("w") as file:
        with write_atomically(target) as second:
            second.write_text("second")
        file.write("first")
    assert (list(tmp_path.iterdir()), target.read_text()) == ([target], "first")


def test_compare_and_report_under_pandas_output(run, fitted):
    line = "compare a.csv b.csv --methods raw,pca,cca,splitae --labels labels.csv --set max_epochs=2 --json"
    expected = re.sub(r'"seconds.*', "", run(line).out)
    with sklearn.config_context(transform_output="pandas"):
        assert re.sub(r'"seconds.*', "", run(line).out) == expected
        run("report m.coview a.csv b.csv --labels labels.csv")
    assert "<img" in Path("report.html").read_text("utf-8")
