"""Variants of a text file give the clean file's table, or an error that names the cause."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from coview.io import find_ids, read_table
from coview.io.formats.delimited import parse_delimited

CLEAN = "sample,age,level,income\n00042,31,1.25,12345.5\n00043,45,-0.5,2345.25\nS3,52,,1000\n"
VALUES = [[31, 1.25, 12345.5], [45, -0.5, 2345.25], [52, np.nan, 1000]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def parse_text(text):
    return find_ids([parse_delimited("a.csv", text.encode())])[0].validate_features()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", "\n   \n", 2),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n", 1),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",,", ",NA,").replace(",", "   "),
        CLEAN.replace(",,", ",#DIV/0!,"),
        CLEAN.replace("-0.5", "\u22120.5"),
        CLEAN.replace("12345.5", '"12,345.5"').replace("1000", '"1,000"'),
        CLEAN + ",,,\n,,,\n",
        CLEAN + "Total,128,0.75,15690.75\n",
        "Results of 2024, second site\n\n" + CLEAN,
        "Results,,,\nExported:,2024-01-02,,\n,,,\n" + CLEAN,
        ",Person,Measured,\n" + CLEAN,
        "# a comment\n" + CLEAN,
        '# a 5" disk, and more\n' * 151 + CLEAN,
        "#Name,Age,Level,Income\n#STRING,NUMBER,NUMBER,NUMBER\n#1,1,1,1\n" + CLEAN,
        CLEAN.replace("income\n", "income\n,years,10^9/L,EUR\n"),
        CLEAN.replace("income\n", "income\n,-,-,-\n"),
        CLEAN.replace("income\n", 'income\nWho,"How old,\nin years?",Level?,Pay?\n{a},{b},{c},{d}\n'),
        CLEAN + "\nSource: the registry, 2024\nPreliminary\n",
        CLEAN.replace("income\n", "income\nComposite Element REF,Beta,Beta,Beta\n"),
        "#1.2\n3,3\n" + CLEAN,
        CLEAN + "# written by a program\n",
        '!Series_title\t"x"\n!series_matrix_table_begin\n' + CLEAN + "!series_matrix_table_end\n",
        CLEAN.replace("12345.5", '"$12,345.50"').replace("2345.25", "$2345.25").replace("1000", '"$1,000"'),
        CLEAN.replace("1.25", "125%").replace("-0.5", "-50 %"),
        EUROPEAN.replace("12345,5", "12.345,50 €")
        .replace("2345,25", "2.345,25 €")
        .replace("1000", "1.000 €"),
        EUROPEAN,
        "sep=;\n" + EUROPEAN,
        EUROPEAN.replace("12345", "12.345").replace("1000", "1.000"),
        EUROPEAN.replace("12345", "12\u00a0345"),
    ],
)
def test_variants_give_the_clean_table(text):
    table = parse_text(text)
    assert table.columns == ["age", "level", "income"]
    assert table.ids.to_dict(as_series=False) == {"sample": ["00042", "00043", "S3"]}
    assert_array_equal(table.values, VALUES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.25", "about 1"), r"row 1 \('00042'\), column 'level': 'about 1'"),
        (CLEAN.replace("1.25", "12%"), "column 'level': '12%'"),
        (CLEAN.replace("12345.5", "$5").replace("2345.25", "€5").replace("1000", "$1"), "column 'income'"),
        (CLEAN.replace("31,1.25,12345.5", "lost,lost,lost"), "column 'age': 'lost'"),
        (CLEAN.replace("45,", ""), "line 3: 3 cells in a table of 4"),
        (CLEAN.replace("45,", "45,1,"), "line 3: 5 cells in a table of 4"),
        ("id\ta\nx\t1,234\ny\t5,678\n", "'1,234' has a comma that may mark decimals or thousands"),
        ("id;a\nx;1.234\ny;987\n", "'1.234' may mark decimals or thousands"),
        ("sample,age\n", "no rows"),
        ("", "no rows"),
        ("id,colour\na,red\nb,blue\n", "no column of numbers"),
    ],
)
def test_ambiguous_or_invalid_file_raises(text, message):
    with pytest.raises(ValueError, match=message):
        parse_text(text)


def test_text_and_dates_are_excluded_and_booleans_are_numeric():
    rows = ["a,F,31.01.2024,45306,TRUE,1", "b,M,01.02.2024,45342,false,2", "c,F,,45376,True,3"]
    table = parse_text("\n".join(["id,sex,seen,scan date,smoker,x", *rows]))
    assert table.columns == ["smoker", "x"]
    assert_array_equal(table.values, [[1, 1], [0, 2], [1, 3]])
    assert "'sex', 'seen', 'scan date'" in table.notes[0]


def test_unparsable_cell_after_the_sample_raises():
    with pytest.raises(ValueError, match=r"row 501, column 'b': '<0.1'"):
        parse_text("a,b\n" + "1.5,2.5\n" * 500 + "1.5,<0.1\n")


def test_infinity_error_names_row_and_column():
    with pytest.raises(ValueError, match=r"row 2 \('00043'\), column 'level' is infinite"):
        parse_text(CLEAN.replace("-0.5", "-inf")).find_missing_values()


@pytest.mark.parametrize("delimiter", [",", " ", "\t", ";"])
@pytest.mark.parametrize("width", [1, 2, 12])
@pytest.mark.parametrize("is_integer", [False, True])
def test_headerless_file_keeps_first_row(tmp_path, delimiter, width, is_integer):
    values = np.random.default_rng(width).normal(size=(6, width)) * 100
    values = values.round() if is_integer else values
    np.savetxt(tmp_path / "a.txt", values, delimiter=delimiter, fmt="%d" if is_integer else "%.18e")
    table = read_table(tmp_path / "a.txt")
    assert table.columns is None
    assert_array_equal(table.values, values)


@pytest.mark.parametrize("columns", [range(2), range(12), np.arange(400.5, 412)])
@pytest.mark.parametrize("index", [False, True])
def test_numeric_header_is_not_data(columns, index):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(5, len(columns))), columns=columns)
    assert_array_equal(parse_text(frame.to_csv(index=index)).values, frame)


@pytest.mark.parametrize("header", ['"a" "b"\n', '"" "a" "b"\n'])
def test_r_row_names_are_ids(header):
    table = parse_text(header + '"p1" 1.5 NA\n"p2" 2.5 3\n"p3" 4 5\n')
    assert (table.columns, table.ids.to_series().to_list()) == (["a", "b"], ["p1", "p2", "p3"])


def test_one_column_of_decimal_commas_is_one_column():
    assert_array_equal(parse_text("weight\n1,5\n2,25\n3,5\n").values, [[1.5], [2.25], [3.5]])


def test_long_numeric_ids_keep_every_digit():
    table = parse_text("tweet,x\n1234567890123456789,1.5\n1234567890123456788,2.5\n")
    assert table.ids["tweet"].to_list() == ["1234567890123456789", "1234567890123456788"]


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_file_is_read_unless_truncated(tmp_path, suffix, library):
    (path := tmp_path / f"a.CSV.{suffix}").write_bytes(compressed := library.compress(CLEAN.encode()))
    assert_array_equal(read_table(path).values, VALUES)
    path.write_bytes(compressed[:-20])
    with pytest.raises(ValueError, match="truncated"):
        read_table(path)


def test_zip_entry_is_selected_by_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("one.csv", CLEAN)
        archive.writestr("two.csv", "x\n1\n")
    assert_array_equal(read_table(f"{tmp_path}/a.zip::one.csv").values, VALUES)


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman"])
def test_non_utf8_file_requires_encoding(tmp_path, encoding):
    (path := tmp_path / "a.csv").write_text(CLEAN.replace("level", "µg"), encoding=encoding)
    with pytest.raises(ValueError, match=r"not UTF-8.*--encoding"):
        read_table(path)
    assert read_table(path, encoding=encoding).columns[1] == "µg"


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.lists(st.floats(-1e9, 1e9), min_size=3, max_size=3), min_size=1, max_size=8),
    st.sampled_from([(",", "."), (";", "."), ("\t", "."), (";", ","), ("\t", ",")]),
)
def test_pandas_csv_round_trips(rows, style):
    frame = pd.DataFrame([*rows, [0.5, 0.5, 0.5]], columns=list("abc")).rename(index="row {}".format)
    assert_array_equal(parse_text(frame.to_csv(sep=style[0], decimal=style[1])).values, frame)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from([*',,,;\t \n\n\n"#-', "1", "2.5", "007", "a", "id", "NA", "Total", "\0"])))
def test_arbitrary_text_gives_table_or_value_error(tokens):
    try:
        table = parse_text("".join(tokens))
    except ValueError as error:
        assert str(error).startswith("a.csv")
    else:
        assert table.values.ndim == 2
        assert table.columns is None or len(table.columns) == table.values.shape[1]


@pytest.mark.parametrize("name", ["^a.*$", "*"])
def test_column_name_is_not_a_polars_selector(name):
    table = parse_text(EUROPEAN.replace("level", name))
    assert [column.strip() for column in table.columns] == ["age", name, "income"]
    assert_array_equal(table.values, VALUES)
