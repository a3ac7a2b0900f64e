import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coview.data.dataset import MultiViewDataset
from coview.data.sources import to_row_source
from coview.data.splits import make_splits, split_holdout

seeds = st.integers(0, 1000)


class SliceOnlyArray:
    def __init__(self, values):
        self.values = values
        self.shape = values.shape
        self.dtype = values.dtype

    def __getitem__(self, rows):
        assert isinstance(rows, slice)
        return self.values[rows]


@pytest.mark.parametrize("wrap", [np.asarray, SliceOnlyArray])
@given(st.sets(st.integers(0, 49), max_size=40), seeds)
def test_row_selection_matches_numpy(wrap, dropped, seed):
    values = np.arange(100.0).reshape(50, 2)
    dropped = np.array(sorted(dropped), dtype=int)
    indices = np.random.default_rng(seed).integers(50 - len(dropped), size=12)
    source = to_row_source(wrap(values)).drop_rows(dropped).select_rows(indices)
    expected = np.delete(values, dropped, axis=0)[indices][2:]
    np.testing.assert_array_equal(source.read_shaped(slice(2, None)), expected)


@given(seeds, st.integers(2, 20))
def test_splits_do_not_divide_groups(seed, group_count):
    rng = np.random.default_rng(seed)
    groups = np.concatenate([np.arange(group_count), rng.integers(group_count, size=60)])
    train, test = split_holdout(len(groups), 0.3, rng, groups)
    assert len(train) and len(test) and not set(groups[train]) & set(groups[test])
    dataset = MultiViewDataset([to_row_source(groups)], groups=groups)
    folds = make_splits(dataset, len(groups) / 5, len(groups), rng=rng).validation_indices
    assert sorted(np.concatenate(folds)) == list(range(len(groups)))
    assert sum(len(set(groups[fold])) for fold in folds) == group_count
