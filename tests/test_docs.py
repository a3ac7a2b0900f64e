"""The manual's Python blocks, its tutorials and the example scripts run."""

import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from coview.cli import main

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text("utf-8"))
]

assert ROOT / "README.md" in PAGES


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.filterwarnings("error::RuntimeWarning", "error::sklearn.exceptions.ConvergenceWarning")
def test_page_code_blocks_run(page):
    namespace = {}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 1


@pytest.mark.parametrize(
    ("name", "min_correlation"), [("tables", 0.6), ("custom_encoder", 0.7), ("custom_training_loop", 0.95)]
)
def test_example_recovers_correlation(name, min_correlation, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    correlation = re.search(r"held-out correlations: \[ *([\d.]+)", capsys.readouterr().out)[1]
    assert float(correlation) > min_correlation


@pytest.mark.parametrize(
    ("name", "file"), [("citeseq", "pbmc1k/filtered_feature_bc_matrix.h5"), ("eeg", "cvep_eeg.npz")]
)
def test_tutorial_fits_model_and_saves_plot(name, file, data_dir):
    shutil.copy(data_dir / "real" / file, ".")
    code = re.search(r"^```py\n(.*?)^```", (ROOT / "docs" / f"{name}.md").read_text("utf-8"), re.M | re.S)[1]
    namespace = {}
    exec(code, namespace)
    assert namespace["model"].correlations_[0] > 0.2
    assert Path(f"{name}.png").exists()


def test_multiomics_tutorial_predicts_subtypes_and_saves_plots(data_dir):
    stored = np.load(data_dir / "tables" / "breast_tcga.npz")
    ids = pd.RangeIndex(150).map("T{:03}".format)
    for name in ("mrna", "mirna", "protein"):
        table = pd.DataFrame(stored[f"{name}_train"], ids, stored[f"{name}_names"])
        table.sample(frac=1, random_state=len(name)).to_csv(f"{name}.csv", index_label="sample")
    subtypes = pd.Series(stored["subtype_train"], ids, name="subtype")
    subtypes.to_csv("clinical.csv", index_label="sample")
    for line in re.findall(r"^coview (.*)", (ROOT / "docs" / "multiomics.md").read_text("utf-8"), re.M):
        assert main(line.split()) == 0
    assert (pd.read_csv("subtypes.csv", index_col="sample")["subtype"][ids] == subtypes).mean() > 0.9
    assert Path("figures/heatmap.png").exists()


def test_architecture_terms_occur_in_their_files():
    section = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("## Look-ups")[1]
    rows = re.findall(r"^\| (.+) \| `(.+\.py)` \|$", section, re.M)
    assert rows
    for term, path in rows:
        assert term.lower() in (ROOT / "src" / "coview" / path).read_text("utf-8").lower()
