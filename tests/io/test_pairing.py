"""Joins by ID and by position."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from coview import LinearCCA, align
from coview.io import Table, pair_tables, read_labels, read_pairs, reading, recognise_view
from coview.io.formats.delimited import parse_delimited
from coview.io.pairing.outer_join import take_rows

ROW_COUNT = 30
ROWS = np.arange(ROW_COUNT)
SHUFFLED = np.random.default_rng(0).permutation(ROW_COUNT)
NAMES = np.array([f"s{row}" for row in ROWS])


def make_frames(first, second):
    """Two frames, the second shuffled, in which correctly paired rows have x == y."""
    return pd.DataFrame({**first, "x": ROWS + 0.5}), pd.DataFrame({**second, "y": ROWS + 0.5}).iloc[SHUFFLED]


def pair_frames(*tables, index=False, **options):
    texts = [table.to_csv(index=index).encode() for table in tables]
    return pair_tables([parse_delimited(f"{i}.csv", text) for i, text in enumerate(texts)], **options)


def assert_paired(paired, row_count=ROW_COUNT):
    x, y = paired.views()
    assert (x.columns, y.columns, len(paired)) == (["x"], ["y"], row_count)
    assert_array_equal(x.read_shaped(), y.read_shaped())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"tumour": NAMES}, {"Tumour ": NAMES}),
        ({"tumour": NAMES}, {"biopsy": NAMES}),
        ({"PatientID": ROWS * 7}, {"patient_id": ROWS * 7.0}),
        ({"SEQN": ROWS * 7 + 900}, {"SEQN": ROWS * 7 + 900}),
        ({"subject": ROWS // 3, "sample": NAMES}, {"subject": ROWS // 3, "sample": NAMES}),
        ({"id": NAMES, "barcode": NAMES + "b"}, {"id": NAMES, "barcode": NAMES + "b"}),
        ({"remark": NAMES + "?", "tumour": NAMES}, {"remark": NAMES + "!", "tumour": NAMES}),
        (
            {"seen": pd.date_range("2024-01-01", periods=ROW_COUNT)},
            {"seen": pd.date_range("2024-01-01", periods=ROW_COUNT)},
        ),
    ],
)
@pytest.mark.parametrize("row_numbers", [False, True])
def test_id_is_detected_and_excluded_from_features(first, second, row_numbers):
    tables = [frame.reset_index(drop=True) for frame in make_frames(first, second)]
    assert_paired(pair_frames(*tables, index=row_numbers))


def test_saved_pandas_index_pairs_reordered_rows():
    assert_paired(pair_frames(*make_frames({}, {}), index=True))


def test_dropped_rows_are_counted_with_their_reason():
    first, second = make_frames({"id": NAMES}, {"id": NAMES})
    first.loc[0, "id"], first.loc[1, "x"] = None, np.nan
    paired = pair_frames(first, second.drop([2, 3]))
    assert_paired(paired, ROW_COUNT - 4)
    assert paired.ids["id"].to_list() == list(NAMES[4:])
    assert paired.notes == (
        "Paired 26 rows by 'id'.",
        "0.csv: dropped 1 row with no ID.",
        "0.csv: dropped 2 rows with no matching ID: 's2', 's3'.",
        "1.csv: dropped 1 row with no matching ID: 's0'.",
        "0.csv: dropped 1 row with no values.",
    )


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"id": NAMES}, {"id": ["s1", *NAMES[1:]]}, "1.csv repeats 's1' in 'id'"),
        ({"SEQN": ROWS}, {"SEQN": [1, *ROWS[1:]]}, "1.csv repeats '1' in 'SEQN'"),
        ({"id": NAMES}, {"id": NAMES + "b"}, "share no ID: 0.csv has 's0'"),
        ({"id": NAMES, "key": NAMES + "b"}, {"id": NAMES, "key": NAMES[::-1] + "b"}, "choose with --id"),
        ({"sex": ["F", "M"] * 15}, {"sex": ["F", "M"] * 15}, "'sex' shows that .* different orders"),
    ],
)
def test_ambiguous_pairings_raise(first, second, message):
    with pytest.raises(ValueError, match=message):
        pair_frames(*make_frames(first, second))


@pytest.mark.parametrize("row_numbers", [False, True])
def test_files_without_ids_need_equal_lengths(row_numbers):
    first, second = (frame.sort_index() for frame in make_frames({}, {}))
    assert_paired(pair_frames(first, second, index=row_numbers))
    with pytest.raises(ValueError, match=r"0.csv has 30 rows, 1.csv has 29 rows"):
        pair_frames(first, second[:-1], index=row_numbers)


def test_unshared_numeric_id_gets_a_note():
    paired = pair_frames(*make_frames({"SEQN": ROWS * 7}, {}))
    assert "0.csv: used 'SEQN' as data" in paired.notes[0]


def test_composite_key_with_group():
    columns = {"subject": ROWS // 3, "visit": ROWS % 3}
    paired = pair_frames(*make_frames(columns, columns), id_columns=["subject", "visit"], group="subject")
    assert_paired(paired)
    assert_array_equal(paired.groups[:, None] == paired.groups, ROWS[:, None] // 3 == ROWS // 3)


def test_group_column_with_duplicates_is_not_an_id():
    first, second = make_frames({"subject": ROWS // 3}, {"subject": ROWS // 3})
    assert_paired(pair_frames(first, second.sort_index(), group="subject"))
    with pytest.raises(ValueError, match="disagree on 'subject'"):
        pair_frames(first, second, group="subject")


def test_samples_in_columns(tmp_path):
    values = pd.DataFrame(np.random.default_rng(0).normal(size=(ROW_COUNT, 4)).round(3), NAMES, list("abcd"))
    values.to_csv(rows := tmp_path / "rows.csv", index_label="sample")
    values.iloc[SHUFFLED].T.to_csv(columns := tmp_path / "columns.csv")
    for paired in (
        read_pairs(rows, columns),
        read_pairs(columns, rows),
        read_pairs(columns, columns, transpose=True),
    ):
        x, y = paired.views()
        assert x.columns == y.columns == list("abcd")
        assert_array_equal(x.read_shaped(), values.loc[paired.ids.to_series()])
        assert_array_equal(x.read_shaped(), y.read_shaped())


def test_files_on_disk_in_different_orders(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_VALUES", 0)
    monkeypatch.setattr("coview.runtime.limits.BLOCK_VALUES", 1)
    for name, frame in zip("ab", make_frames({"id": NAMES}, {"id": NAMES}), strict=True):
        pl.DataFrame(frame[1:].to_dict("list")).write_parquet(tmp_path / f"{name}.parquet")
    paired = read_pairs(tmp_path / "a.parquet", tmp_path / "b.parquet")
    assert not any(view.is_in_memory for view in paired.views())
    assert_paired(paired, ROW_COUNT - 2)
    assert_paired(paired.take_rows(slice(5, 9)), 4)


@pytest.mark.parametrize("id_name", ["id", "specimen"])
def test_labels_follow_the_ids(tmp_path, id_name):
    pd.DataFrame({id_name: NAMES, "class": ROWS % 4})[:0:-1].to_csv(tmp_path / "labels.csv", index=False)
    labels = read_labels(tmp_path / "labels.csv", pair_frames(*make_frames({"id": NAMES}, {"id": NAMES})))
    assert labels.to_list() == [None, *(str(row % 4) for row in ROWS[1:])]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.lists(st.integers(1, 12), unique=True), min_size=2, max_size=3))
def test_pairing_agrees_with_a_pandas_join(id_lists):
    tables = [
        pd.DataFrame({"id": [*ids, 0], f"v{i}": np.array([*ids, 0]) + i / 4})
        for i, ids in enumerate(id_lists)
    ]
    joined = pd.concat([table.set_index("id") for table in tables], axis=1, join="inner")
    assert_array_equal(np.hstack([view.read_shaped() for view in pair_frames(*tables).views()]), joined)
    pd.testing.assert_frame_equal(pd.concat(align(*(t.set_index("id") for t in tables)), axis=1), joined)


def test_align_rejects_duplicate_and_disjoint_indexes():
    frame = pd.DataFrame({"x": [1, 2]}, index=["a", "b"])
    with pytest.raises(ValueError, match="view 1 repeats 'a'"):
        align(frame, frame.set_axis(["a", "a"]))
    with pytest.raises(ValueError, match="share no index label"):
        align(frame, frame.reset_index())


def test_files_with_the_same_genes_pair_by_sample_by_default():
    values = pd.DataFrame(
        np.random.default_rng(0).normal(size=(4, ROW_COUNT)), pd.Index(list("abcd"), name="Gene"), NAMES
    )
    assert len(pair_frames(values, values.iloc[:, SHUFFLED], index=True)) == ROW_COUNT
    assert len(pair_frames(values, values.iloc[:, SHUFFLED], index=True, id_columns=["gene"])) == 4


def test_numeric_ids_without_a_header_raise_or_get_a_note():
    first, second = make_frames({"n": ROWS + 5}, {"n": ROWS + 5})

    def parse_without_header(*tables):
        return [parse_delimited("a.csv", t.to_csv(index=False, header=False).encode()) for t in tables]

    with pytest.raises(ValueError, match="look like IDs in different orders"):
        pair_tables(parse_without_header(first, second))
    assert "used 'column 1' as data" in pair_tables(parse_without_header(first, second.sort_index())).notes[0]


PLOTS = 731_000 + np.sort(np.random.default_rng(1).choice(200, ROW_COUNT, replace=False))


@pytest.mark.parametrize("names", [("", "plot"), ("id", "plot"), ("quadrat", "plot")])
def test_numeric_ids_pair_under_different_headers(names):
    first, second = make_frames({names[0]: PLOTS}, {names[1]: PLOTS})
    assert_paired(pair_frames(first, second))
    assert_paired(pair_frames(first[1:], second[["y", "plot"]]), ROW_COUNT - 1)


@pytest.mark.parametrize("first_name", ["id", "quadrat"])
def test_row_numbers_under_different_headers_are_ambiguous(first_name):
    frames = make_frames({first_name: ROWS + 1}, {"plot": ROWS + 1})
    with pytest.raises(ValueError, match=f"--id '{first_name}' --id 'plot', or use --by-position"):
        pair_frames(*frames)
    assert_paired(pair_frames(*frames, id_columns=[first_name, "plot"]))


def test_row_counters_from_0_and_from_1_pair_by_position():
    paired = pair_frames(pd.DataFrame({"frame": ROWS}), pd.DataFrame({"trial": ROWS + 1}))
    assert "Paired 30 rows by position." in paired.notes


def test_ranks_and_large_counts_are_not_ids():
    rng = np.random.default_rng(0)
    for values in (rng.random((ROW_COUNT, 6)).argsort(axis=0), rng.integers(100, 2000, (ROW_COUNT, 6))):
        frame = pd.DataFrame(values, columns=list("abcdef"))
        paired = pair_frames(frame[list("abc")], frame[list("def")])
        assert_array_equal(np.hstack([view.read_shaped() for view in paired.views()]), values)


def test_labels_follow_numeric_ids_under_a_different_header(tmp_path):
    pd.DataFrame({"plot": PLOTS, "class": ROWS % 4})[::-1].to_csv(tmp_path / "labels.csv", index=False)
    paired = pair_frames(*make_frames({"id": PLOTS}, {"id": PLOTS}))
    assert read_labels(tmp_path / "labels.csv", paired).to_list() == [str(row % 4) for row in ROWS]


def test_rows_without_values_keep_their_position():
    first, second = (ROWS[:, None] + 0.5 for _ in range(2))
    first[[3, 9]] = second[[9, 20]] = np.nan
    tables = [Table("a", first, ["x"]), Table("b", second, ["y"])]
    assert_paired(pair_tables(tables), ROW_COUNT - 3)
    x, y = pair_tables(tables, min_view_count=0).views()
    assert_array_equal(x.read_shaped(), first)
    assert_array_equal(y.read_shaped(), second)


def test_length_error_names_the_lines_without_values():
    first = Table("a.csv", np.array([[1.5], [np.nan], [2.5]]), ["x"], get_line_number=lambda row: row + 2)
    with pytest.raises(ValueError, match=r"1 row with no values.*--skip-lines a.csv=3\."):
        pair_tables([first, Table("b.csv", np.ones((2, 1)), ["y"])])


def test_take_rows_fills_the_index_minus_one():
    assert_array_equal(take_rows(np.array([[1.0], [2.0]]), np.array([1, -1, 0])), [[2], [np.nan], [1]])


@pytest.mark.parametrize(("id_name", "ids"), [("sample", NAMES), ("mouse", NAMES), ("mouse", ROWS + 1)])
@pytest.mark.parametrize("second_features", ["efg", "efgh"])
def test_long_format_is_named_in_the_error(id_name, ids, second_features):
    rng = np.random.default_rng(0)
    frames = [
        pd.DataFrame({id_name: ids, **{name: rng.random(ROW_COUNT) for name in features}}).melt(id_name)
        for features in ("abc", second_features)
    ]
    with pytest.raises(ValueError, match=f"long format.*pivot\\(index='{id_name}', columns='variable'"):
        pair_frames(*frames)


def test_factorial_design_is_not_long_format():
    factors = {"block": NAMES[ROWS // 3], "treatment": NAMES[ROWS % 3]}
    assert_paired(pair_frames(*(frame.sort_index() for frame in make_frames(factors, factors))))


def test_align_matches_integer_labels_to_text():
    first, second = make_frames({}, {})
    x, y = align(first[2:], second.rename(index=str))
    assert x.index.equals(y.index)
    assert x["x"].tolist() == y["y"].tolist() == list(ROWS[2:] + 0.5)


def test_model_with_duplicate_column_names_matches_a_file():
    values = np.random.default_rng(0).normal(size=(ROW_COUNT, 3))
    frame = pd.DataFrame(values, columns=["g0", "g1", "g0"])
    model = LinearCCA(1).fit(frame, values[:, :2] ** 3)
    view, table = recognise_view(model, parse_delimited("a.csv", frame.to_csv(index=False).encode()))
    assert view == 0
    assert_array_equal(table.values, values)


def test_column_lookups_do_not_list_all_text_columns(monkeypatch):
    names = [f"snp{index}" for index in range(200)]
    table = Table("a", np.empty((2, 0)), [], pl.DataFrame({name: ["0", "1"] for name in names}))
    calls = []
    get_columns = pl.DataFrame.columns.fget
    monkeypatch.setattr(
        pl.DataFrame, "columns", property(lambda frame: calls.append(1) or get_columns(frame))
    )
    assert [table.get_column_as_text(table.find_column(name.upper())).name for name in names] == names
    assert table.select_columns(names).values.shape == (2, 200)
    assert len(calls) < 10
