"""Column identity and values are the same for every type of input."""

import anndata
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from references import make_factor_views
from scipy import sparse

from coview import LinearCCA
from coview.data.column_names import deduplicate_names, match_columns
from coview.data.sources import Schema, to_row_source
from coview.data.summary import ColumnSummary
from coview.data.validation import align_to_schema
from coview.io import read_table


def test_duplicate_names_are_numbered_without_collisions():
    assert deduplicate_names(["a", "a (repeat 2)", " a", 3, None]) == [
        "a",
        "a (repeat 2)",
        "a (repeat 3)",
        "3",
        "Unnamed: 4",
    ]


def test_columns_match_exactly_before_ignoring_case():
    assert match_columns(["a", "A", "b_c", "d", "d"], ["A", "d", "B C", "a"]) == [3, 0, 2, 1, -1]


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
@pytest.mark.parametrize("stored_names", [["a", "b", "a"], ["a", "b", "a (repeat 2)"]])
def test_duplicate_genes_match_in_order_of_occurrence(stored_names):
    cells = anndata.AnnData(np.array([[1.0, 2, 3, 4]]), var=pd.DataFrame(index=["b", "a", "other", "a"]))
    source = align_to_schema(to_row_source(cells), 0, [Schema((3,), stored_names)], "model")
    assert source.read_dense().tolist() == [[2, 1, 4]]


def test_reordered_frame_with_duplicate_names_is_rejected():
    X, Y = make_factor_views(widths=(4, 3))
    frame = pd.DataFrame(X, columns=list("abac"))
    model = LinearCCA(1).fit(frame, Y)
    np.testing.assert_allclose(model.transform(frame), model.transform(X))
    with pytest.raises(ValueError, match="duplicate names"):
        model.transform(frame.iloc[:, ::-1])


@pytest.mark.parametrize("training_labels", [[0, 1, 2, 3], [2, 0, 3, 1]])
@pytest.mark.parametrize("query_labels", [[0, 1, 2, 3], [3, 1, 0, 2]])
def test_integer_labels_identify_columns(training_labels, query_labels):
    X, Y = make_factor_views(widths=(4, 3))
    frame = pd.DataFrame(X)
    model = LinearCCA(1).fit(frame[training_labels], Y)
    np.testing.assert_allclose(model.transform(frame[query_labels]), model.transform(X[:, training_labels]))


def test_default_labels_match_other_names_by_position():
    X, Y = make_factor_views()
    named = pd.DataFrame(X).add_prefix("x")
    for training, query in ((named, pd.DataFrame(X)), (pd.DataFrame(X), named)):
        model = LinearCCA(1).fit(training, Y)
        np.testing.assert_allclose(model.transform(query), model.transform(X))


@pytest.mark.parametrize("make_frame", [pa.table, pa.record_batch, pl.LazyFrame])
def test_arrow_and_lazy_frames_match_by_name(make_frame):
    X, Y = make_factor_views(widths=(3, 3))
    columns = dict(zip("abc", X.T, strict=True))
    model = LinearCCA(1).fit(make_frame(columns), Y)
    assert model.view_names_[0] == list("abc")
    np.testing.assert_allclose(
        model.transform(make_frame(dict(reversed(columns.items())))), model.transform(X)
    )


@pytest.mark.parametrize("make_frame", [pl.DataFrame, pd.DataFrame, pa.table])
def test_nested_columns_expand_as_in_parquet_files(make_frame, tmp_path):
    columns = {"age": [1.5, 2.5], "vector": [[1.0, 2.0], None], "size": [{"a": 3.0}, {"a": 4.0}]}
    pl.DataFrame(columns).write_parquet(tmp_path / "x.parquet")
    source = to_row_source(make_frame(columns))
    assert source.columns == list(read_table(tmp_path / "x.parquet").columns)
    np.testing.assert_array_equal(source.read_dense(), [[1.5, 1, 2, 3], [2.5, np.nan, np.nan, 4]])


def test_polars_array_column_keeps_float32():
    X = np.arange(6, dtype=np.float32).reshape(3, 2)
    source = to_row_source(pl.DataFrame({"embedding": X}))
    assert (source.columns, source.dtype) == (["embedding_0", "embedding_1"], np.float32)
    np.testing.assert_array_equal(source.read_dense(), X)


def test_ragged_list_column_is_rejected():
    with pytest.raises(ValueError, match="'tokens' of view 0 holds lists of 1 to 2 entries"):
        to_row_source(pl.DataFrame({"tokens": [[1], [1, 2]]}))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_duplicate_csr_entries_are_summed_in_a_copy(dtype):
    matrix = sparse.csr_array((np.array([200, 1, 200], dtype), [1, 0, 1], [0, 3]), shape=(1, 2))
    assert to_row_source(matrix).read_block().data.tolist() == [1, 400]
    assert (matrix.data.tolist(), matrix.indices.tolist()) == ([200, 1, 200], [1, 0, 1])


def test_sparse_summary_is_accurate_with_a_large_offset():
    values = np.zeros((50, 600))
    values[:, 0] = 1e8 + np.arange(50) % 2
    values[:10, 1] = 3
    summary = ColumnSummary.from_block(sparse.csr_array(values), 0)
    np.testing.assert_allclose(summary.variance, values.var(axis=0, ddof=1))


def test_tensor_rows_are_read_without_leaving_pytorch():
    source = to_row_source(torch.arange(24).reshape(4, 2, 3)).select_rows(np.array([3, 1, 0]))
    block = source.read_tensor(slice(1, None))
    assert block.dtype == torch.float64
    np.testing.assert_array_equal(block.numpy(), source.read_dense(slice(1, None)))
