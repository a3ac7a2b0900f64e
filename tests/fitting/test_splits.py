from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coview.data.dataset import MultiViewDataset
from coview.data.splits import EXCLUDED, make_splits


def make_dataset(row_count, groups=None):
    rows = np.zeros((row_count, 1))
    return MultiViewDataset.from_inputs(rows, rows, groups)


@settings(max_examples=150)
@given(
    seed=st.integers(0, 1000),
    row_count=st.integers(40, 200),
    fold_count=st.integers(2, 10),
    assignment=st.sampled_from(["random", "ranked", "grouped"]),
    test_unit_count=st.integers(0, 4),
)
def test_folds_partition_non_test_rows(seed, row_count, fold_count, assignment, test_unit_count):
    rng = np.random.default_rng(seed)
    groups = rng.integers(15, size=row_count) if assignment == "grouped" else None
    units = np.arange(row_count) if groups is None else groups
    test_indices = np.flatnonzero(np.isin(units, rng.choice(units, test_unit_count)))
    available_indices = np.delete(np.arange(row_count), test_indices)
    splits = make_splits(
        make_dataset(row_count, groups),
        len(available_indices) / fold_count,
        row_count,
        row_order=rng.permutation(row_count) if assignment == "ranked" else None,
        test_indices=test_indices,
        rng=rng,
    )
    np.testing.assert_array_equal(np.sort(np.concatenate(splits.validation_indices)), available_indices)
    fold_ids = splits.get_fold_ids(np.arange(row_count))
    np.testing.assert_array_equal(np.flatnonzero(fold_ids == EXCLUDED), test_indices)
    for fold, indices in enumerate(splits.validation_indices):
        np.testing.assert_array_equal(np.flatnonzero(fold_ids == fold), indices)
        assert set(splits.get_held_out_indices(fold)) == {*indices, *test_indices}
        assert set(units[indices]).isdisjoint(np.delete(units, indices))


@settings(max_examples=60)
@given(
    seed=st.integers(0, 1000),
    block_count=st.integers(6, 20),
    embargo=st.integers(1, 5),
    fold_count=st.integers(1, 5),
)
def test_embargo_separates_validation_from_training_rows(seed, block_count, embargo, fold_count):
    block_size = 20
    row_count = block_count * block_size
    blocks, offsets = np.divmod(np.arange(row_count), block_size)
    dataset = replace(make_dataset(row_count, blocks), embargo_mask=offsets < embargo)
    fold_size = row_count / 5
    splits = make_splits(dataset, fold_size, fold_count * fold_size, rng=np.random.default_rng(seed))
    assert len(splits) == fold_count
    for fold, indices in enumerate(splits.validation_indices):
        train_indices = np.delete(np.arange(row_count), splits.get_held_out_indices(fold))
        assert np.abs(indices[:, None] - train_indices).min() > embargo
        assert not dataset.embargo_mask[indices].any()


@pytest.mark.parametrize(("target_row_count", "expected_count"), [(50, 1), (300, 3), (301, 4), (5000, 10)])
def test_folds_are_added_until_target_row_count(target_row_count, expected_count):
    splits = make_splits(make_dataset(2000), 100, target_row_count)
    assert [len(indices) for indices in splits.validation_indices] == [100] * expected_count
