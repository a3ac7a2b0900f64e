"""Lines around a table, units, decimal marks and encodings, and the options that override them."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from coview.io import read_pairs, read_table


@pytest.fixture
def read_csv(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "a.csv").write_text(text, "utf-8")
        return read_table(tmp_path / "a.csv", **options).validate_features()

    return write_and_read


@pytest.mark.parametrize("separator", " \t,;")
@pytest.mark.parametrize("rows", [["p", "q", "r"], ["1", "2", "3"]])
@pytest.mark.parametrize("columns", [["x"], ["101", "205"], ["7", "3", "12"]])
def test_r_header_without_row_name_cell_is_aligned(read_csv, separator, rows, columns):
    lines = [[f'"{name}"' for name in columns], *([f'"{row}"', *["4"] * len(columns)] for row in rows)]
    table = read_csv("".join(separator.join(line) + "\n" for line in lines))
    assert (table.columns, table.text.to_series().to_list()) == (columns, rows)


@pytest.mark.parametrize(
    ("separator", "cells", "expected"),
    [
        (",", ['"1,234"', '"45,000"'], [1234, 45000]),
        ("\t", ["1,234", "5,678,000"], [1234, 5678000]),
        (";", ["1.234", "5.678.000", "12"], [1234, 5678000, 12]),
        ("\t", ["$1,234", "($20)", "-$3"], [1234, -20, -3]),
        (";", ["12,5 %", "3 %", ""], [0.125, 0.03, np.nan]),
        (";", ["CHF 1'200.50", "CHF 3"], [1200.5, 3]),
        (";", ["1,234"] * 300 + ["0,5"], [1.234] * 300 + [0.5]),
        (";", ["1.234"] * 300 + ["7", "2,5"], [1234] * 300 + [7, 2.5]),
        (";", ["1.234"] * 300 + ["7", "2.5"], [1.234] * 300 + [7, 2.5]),
    ],
)
def test_number_format_is_inferred_from_all_cells(read_csv, separator, cells, expected):
    table = read_csv(
        f"id{separator}x\n" + "".join(f"s{i}{separator}{cell}\n" for i, cell in enumerate(cells))
    )
    assert_allclose(table.values[:, 0], expected)


@pytest.mark.parametrize("separator", ";\t")
def test_ambiguous_point_after_the_sample_requires_decimal(read_csv, separator):
    text = ("id;x\n" + "a;200\n" * 300 + "b;12.500\n").replace(";", separator)
    with pytest.raises(ValueError, match=r"'12.500'.*--decimal"):
        read_csv(text)
    assert [read_csv(text, decimal=mark).values[-1, 0] for mark in ",."] == [12500, 12.5]


def test_notes_list_skipped_lines(read_csv):
    notes = " ".join(read_csv("id,a,b\n,kg,m\np,1,2\nq,3,4\n\nSource: us\n").notes)
    assert "line 2 as more of the header" in notes and "'Source: us'" in notes


def test_header_line_and_skip_lines_select_the_table(read_csv):
    text = 'a "title,1,2\nid,10,20\n0,0,0\np,1,2\nbroken\nq,3,4\nr,5,6\n'
    with pytest.raises(ValueError, match=r"line 5: 1 cell.*--skip-lines .*a.csv=5"):
        read_csv(text, header_line=2, skip_lines=[3])
    table = read_csv(text, header_line=2, skip_lines=[3, 5])
    assert (table.columns, table.values.tolist()) == (["10", "20"], [[1, 2], [3, 4], [5, 6]])
    assert read_csv("0,1,2,3\n4,5,6,7\n", header_line=0).values.shape == (2, 4)
    assert read_csv("1\n2\n9\n3\n", skip_lines=[3]).values.tolist() == [[1], [2], [3]]


def test_sheet_line_numbers_are_spreadsheet_row_numbers(tmp_path):
    pytest.importorskip("fastexcel")
    pd.DataFrame([[0, 0], [1, 2], [3, 4]], columns=[7, 9]).to_excel(
        tmp_path / "a.xlsx", startrow=2, index=False
    )
    table = read_table(tmp_path / "a.xlsx", header_line=3, skip_lines=[4])
    assert (table.columns, table.values.tolist()) == (["7", "9"], [[1, 2], [3, 4]])


def test_geo_file_without_end_marker_is_rejected(read_csv):
    with pytest.raises(ValueError, match="truncated"):
        read_csv("!series_matrix_table_begin\nID_REF\tGSM1\ncg1\t0.5\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("specified_encoding", [None, "cp1252"])
def test_byte_order_mark_overrides_encoding(tmp_path, encoding, specified_encoding):
    (tmp_path / "a.csv").write_text("µg,b\n1,2\n", encoding)
    assert read_table(tmp_path / "a.csv", encoding=specified_encoding).columns == ["µg", "b"]


def test_encoding_is_set_per_file(tmp_path):
    for encoding in ("cp1252", "utf-8"):
        (tmp_path / f"{encoding}.csv").write_text("id,x\nZoë,1\nRenée,2\n", encoding)
    paired = read_pairs(tmp_path / "cp1252.csv", tmp_path / "utf-8.csv", encoding=["cp1252", None])
    assert_array_equal(paired.ids["id"], ["Zoë", "Renée"])


def test_rows_resembling_amounts_or_comments_are_kept(read_csv):
    assert read_csv("who,x\nCAD001,1\nCAD002,2\n").text["who"].to_list() == ["CAD001", "CAD002"]
    assert len(read_csv("id,x,y\np,1,2\nq,3,4\nr,5,6\n#4,NA,NA\n")) == 4
    assert read_csv("x\n1 234\n2 345\n").values.tolist() == [[1234], [2345]]
    assert read_csv("tissue,101,205,103\ng1,5,6,7\ng2,1,2,3\n").columns == ["101", "205", "103"]


def test_line_numbers_survive_pickling(read_csv):
    table = pickle.loads(pickle.dumps(read_csv("id,x\np,1\nq,2\n\nr,3\n", skip_lines=[2])))
    assert [table.get_line_number(row) for row in range(2)] == [3, 5]


@pytest.mark.parametrize("missing", ["NA", "", "n/a"])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("width", [1, 3])
def test_rows_of_missing_values_keep_their_position(read_csv, missing, header, width):
    values = np.random.default_rng(0).normal(size=(12, width))
    values[[0, 4, 5]] = np.nan
    text = pd.DataFrame(values).add_prefix("x").to_csv(index=False, header=header, na_rep=missing)
    assert_array_equal(read_csv(text).values, values)


def test_last_row_of_na_is_kept_but_blank_lines_and_trailing_padding_are_not(read_csv):
    table = read_csv("a,b\n\n1,2\n\n3,4\nNA,NA\n,\n,\n\n")
    assert_array_equal(table.values, [[1, 2], [3, 4], [np.nan, np.nan]])
    assert [table.get_line_number(row) for row in range(3)] == [3, 5, 6]


def test_row_of_empty_cells_is_kept_beside_distinct_text(read_csv):
    table = read_csv("age,x\n31,1\n,\n45,2\n", text_columns=["age"])
    assert table.text["age"].to_list() == ["31", None, "45"]


def test_rows_of_empty_cells_are_padding_in_a_file_with_ids(read_csv):
    table = read_csv('id,a,b\n,,\n"p\nq",1,2\n,,\nr,,\ns,5,6\n')
    assert_array_equal(table.values, [[1, 2], [np.nan, np.nan], [5, 6]])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["None", "None", "None", "Mild", ""], ["None", "None", "None", "Mild", None]),
        (["EU", "NA", "EU", "#N/A"], ["EU", "NA", "EU", None]),
        (["+", "-", "+", "-"], ["+", "-", "+", "-"]),
        (['"Yes, daily"', "NA", '"Yes, daily"'], ["Yes, daily", "NA", "Yes, daily"]),
        (['"None"', "NA", '"Mild"', '"Mild"'], ["None", None, "Mild", "Mild"]),
        (["0", "NA", "1", "1"], ["0", None, "1", "1"]),
        (["2024-01-02", "NA", "2024-01-02"], ["2024-01-02", None, "2024-01-02"]),
        (["p1", "NA", "p2", "NA", "p3"], ["p1", None, "p2", None, "p3"]),
    ],
)
def test_missing_value_tokens_are_levels_only_in_categorical_columns(read_csv, cells, expected):
    table = read_csv("x,grade\n" + "".join(f"1.5,{cell}\n" for cell in cells), text_columns=["grade"])
    assert table.text["grade"].to_list() == expected


def test_note_reports_na_as_a_level(read_csv):
    assert "read 'NA' in column 'region' as a category" in read_csv("x,region\n1,EU\n2,NA\n3,EU\n").notes[0]


@pytest.mark.parametrize("divider", ["\nYearly\n", ",,\nYearly,,\n", "Yearly\n", "\n"])
@pytest.mark.parametrize("second", ["month,a,b\n2001,7,8\n2002,9,9\n", "year,sum\n2001,7\n2002,9\n"])
def test_second_table_error_gives_options_that_separate_the_tables(read_csv, divider, second):
    first = "month,a,b\n" + "".join(f"20010{month},1.5,2.5\n" for month in range(1, 10))
    text = first + divider + second + "\nEnd of export\n"
    with pytest.raises(ValueError, match="second table") as error:
        read_csv(text)
    start, end, header_line = map(int, re.search(r"=(\d+)-(\d+).*=(\d+)", str(error.value)).groups())
    assert read_csv(text, skip_lines=range(start, end + 1)).values[:, 1:].tolist() == [[1.5, 2.5]] * 9
    assert read_csv(text, header_line=header_line).values[:, :2].tolist() == [[2001, 7], [2002, 9]]
