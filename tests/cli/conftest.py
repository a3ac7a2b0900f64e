from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from coview.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty directory; it must succeed unless another status is given."""
    monkeypatch.chdir(tmp_path)

    def run_command(line, status=0):
        actual = main(line.split())
        out, err = capsys.readouterr()
        assert actual == status, err
        return SimpleNamespace(out=out, err=err)

    return run_command


@pytest.fixture
def study(run):
    """Three views that share two factors. `a.csv`, `b.csv` and `c.csv` hold the first 90 rows, each in a
    different order; `a_new.csv` and so on hold the other 60. The frames are in one order."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(150, 2))
    index = pd.Index([f"{row:05}" for row in range(149)] + ["=1+1"], name="id")
    views = {}
    for name, width in {"a": 5, "b": 4, "c": 3}.items():
        values = factors @ np.linalg.qr(rng.normal(size=(width, 2)))[0].T + rng.normal(0, 0.25, (150, width))
        views[name] = frame = pd.DataFrame(values * 3 + 50, index, [f"{name}{j}" for j in range(width)])
        frame[:90].sample(frac=1, random_state=width).to_csv(f"{name}.csv")
        frame[90:].sample(frac=1, random_state=width).to_csv(f"{name}_new.csv")
    classes = pd.Series(np.where(factors[:, 0] > 0, "high", "low"), index, name="kind")
    classes[::-1].to_csv("labels.csv")
    return SimpleNamespace(**views, classes=classes)


@pytest.fixture
def fitted(run, study):
    """The study, with a linear model of `a.csv` and `b.csv` in `m.coview`."""
    run("fit a.csv b.csv -o m.coview --method cca -k 2 --set reg=0")
    return study
