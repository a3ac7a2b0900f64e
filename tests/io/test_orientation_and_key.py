"""Detection of table orientation and ID columns from the names that files share."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from coview import LinearCCA
from coview.io import pair_tables
from coview.io.formats.delimited import parse_delimited

ROW_COUNT = 40
ROWS, SHUFFLED = np.arange(ROW_COUNT), np.random.default_rng(0).permutation(ROW_COUNT)
IDS = np.array([f"{row // 10 + 1}-AB-{row:03}" for row in ROWS])
DAYS = pd.date_range("2024-01-01", periods=ROW_COUNT)
SPELLINGS = [
    str,
    str.lower,
    lambda name: "X" + name.replace("-", "."),
    lambda name: name.replace("-", " "),
    lambda name: name.replace("-0", "-"),
    "rna_{}".format,
]


def pair_frames(*frames, index=False, separator=",", **options):
    texts = [frame.to_csv(index=index, sep=separator).encode() for frame in frames]
    return pair_tables([parse_delimited(f"{i}.csv", text) for i, text in enumerate(texts)], **options)


def make_frames(first, second):
    """Two frames, the second shuffled, in which correctly paired rows have x == y."""
    return pd.DataFrame({**first, "x": ROWS + 0.5}), pd.DataFrame({**second, "y": ROWS + 0.5}).iloc[SHUFFLED]


def assert_paired(paired, row_count=ROW_COUNT):
    x, y = paired.views()
    assert (x.columns, y.columns, len(paired)) == (["x"], ["y"], row_count)
    assert_array_equal(x.read_shaped(), y.read_shaped())


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.integers(0, 2**16),
    st.lists(st.booleans(), min_size=2, max_size=2),
    st.lists(st.sampled_from(SPELLINGS), min_size=2, max_size=2),
    st.sampled_from(",;\t|"),
    st.sampled_from([None, "name", "thing"]),
)
def test_model_is_invariant_to_file_layout(seed, is_transposed, spellings, separator, index_name):
    rng = np.random.default_rng(seed)
    factor = rng.normal(size=(ROW_COUNT, 1))
    views = [
        pd.DataFrame(factor + rng.normal(size=(ROW_COUNT, 5)), IDS, [f"{prefix}{j}" for j in range(5)])
        for prefix in ("fat", "sugar")
    ]
    files = []
    for view, transpose, spell in zip(views, is_transposed, spellings, strict=True):
        shuffled = view.rename(index=spell).iloc[rng.permutation(ROW_COUNT), rng.permutation(5)]
        files.append((shuffled.T if transpose else shuffled).rename_axis(index_name))
    expected = LinearCCA(2, reg=0.1).fit(*views)
    model = LinearCCA(2, reg=0.1).fit(*pair_frames(*files, index=True, separator=separator).views())
    assert_allclose(model.correlations_, expected.correlations_, atol=1e-9)
    assert_allclose(
        pd.DataFrame(model.predict(views[0]), columns=model.view_names_[1])[views[1].columns],
        expected.predict(views[0]),
        atol=1e-8,
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([f"{row:05}" for row in ROWS], ROWS),
        ([f"sub-{row:02}" for row in ROWS], [f"{row:02}" for row in ROWS]),
        ([f"RNA_P{row}" for row in ROWS], [f"PROT_P{row}" for row in ROWS]),
        ([f"P {row}" for row in ROWS], [f"p{row:03}" for row in ROWS]),
        (list(map(str, DAYS)), DAYS.strftime("%Y/%m/%d")),
        (["ab", "AB", *IDS[2:]], ["ab", "AB", *np.char.lower(IDS[2:])]),
    ],
)
def test_normalized_ids_pair_with_a_note(first, second):
    assert_paired(paired := pair_frames(*make_frames({"id": first}, {"id": second})))
    assert "spells differently" in paired.notes[1]


@pytest.mark.parametrize("prefixes", [("case_", "control_"), ("A", "B")])
def test_cohort_prefixes_are_not_removed(prefixes):
    with pytest.raises(ValueError, match="share no ID") as error:
        pair_frames(*make_frames(*({"id": [f"{prefix}{row}" for row in ROWS]} for prefix in prefixes)))
    assert "--by-position" not in str(error.value)


@pytest.mark.parametrize("counter", ["id", "index", "Unnamed: 0", "row"])
@pytest.mark.parametrize("key", [IDS, ROWS * 7 + 900])
def test_natural_key_has_priority_over_row_numbers(counter, key):
    first, second = make_frames({"mrn": key}, {"mrn": key})
    first.insert(0, counter, ROWS + 1)
    second.insert(0, counter, np.roll(ROWS + 1, 1))
    assert_paired(pair_frames(first, second))


def test_row_numbers_from_0_are_not_ids_from_1():
    first, second = make_frames({"Unnamed: 0": ROWS}, {"id": ROWS + 1})
    with pytest.raises(ValueError, match="only row numbers"):
        pair_frames(first, second)


def make_gene_frame(seed, names):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(np.linspace(2, 14, 30)[:, None] + rng.normal(size=(30, ROW_COUNT)), names, IDS)


def test_the_same_genes_in_both_files_are_never_taken_for_samples():
    accessions = [make_gene_frame(seed, [f"ENSG{j:011}" for j in range(30)]) for seed in (0, 1)]
    assert len(pair_frames(*accessions, index=True)) == ROW_COUNT
    symbols = [make_gene_frame(seed, [f"ZNF{j}" for j in range(30)]) for seed in (0, 1)]
    with pytest.raises(ValueError, match=r"use --transpose.*use --id 'Unnamed: 0'"):
        pair_frames(*symbols, index=True)
    assert len(pair_frames(*symbols, index=True, transpose=True)) == ROW_COUNT
    assert len(pair_frames(*symbols, index=True, id_columns=["Unnamed: 0"])) == 30
    assert len(pair_frames(*(frame.T for frame in symbols), index=True)) == ROW_COUNT


def test_cohorts_with_the_same_features_are_not_transposed():
    cohort = make_gene_frame(0, [f"ZNF{j}" for j in range(30)]).T
    with pytest.raises(ValueError, match="share no ID"):
        pair_frames(cohort[:20], cohort[20:], index=True)


@pytest.mark.parametrize("header", ["OTU", "#OTU ID", "wavelength", None])
def test_features_named_by_numbers_keep_their_names(header):
    numbers = ROWS[:30] * 13 + 400
    transposed = make_gene_frame(0, pd.Index(numbers, name=header))
    transposed = transposed.assign(taxonomy="Bacteria") if header and "OTU" in header else transposed
    paired = pair_frames(transposed, pd.DataFrame({"y": ROWS + 0.5}, IDS), index=True)
    assert (paired.tables[0].columns, len(paired)) == (list(map(str, numbers)), ROW_COUNT)


def test_genes_do_not_pair_files_whose_samples_differ():
    first, second = (
        make_gene_frame(seed, pd.Index([f"ZNF{j}" for j in range(30)], name="gene")) for seed in (0, 1)
    )
    with pytest.raises(ValueError, match=r"share no sample.*--id 'gene'"):
        pair_frames(first, second.add_suffix("-11R"), index=True)
    assert len(pair_frames(first, second.add_suffix("-11R"), index=True, id_columns=["gene"])) == 30


def test_gene_symbols_under_an_id_header_are_not_samples():
    symbols = pd.Index([f"{'ABCDEF'[j % 6]}RT{j}" for j in range(30)], name="ID")
    with pytest.raises(ValueError, match="--transpose"):
        pair_frames(make_gene_frame(0, symbols), make_gene_frame(1, symbols), index=True)


def test_first_column_of_measurements_is_not_feature_names():
    meals = pd.DataFrame(
        np.random.default_rng(0).normal(size=(ROW_COUNT, 4)), columns=["protein", "fat", "salt", "sugar"]
    )
    assert len(pair_frames(meals, meals + 1)) == ROW_COUNT


def test_categorical_columns_are_not_row_labels():
    values = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 4)), columns=list("TBNM"))
    assert (
        len(pair_frames(values.assign(kind=list("TBNM") * 10), values.assign(sex=list("FW") * 20)))
        == ROW_COUNT
    )


def test_transposed_table_needs_no_feature_names():
    assert len(pair_frames(make_gene_frame(0, None), pd.DataFrame({"id": IDS, "y": ROWS + 0.5}))) == ROW_COUNT
