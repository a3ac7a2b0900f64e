"""Grouping dependent rows, so that a subject or a block of a series stays in one fold."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from coview.checks import get_check_sample_size, row_metadata
from coview.checks.replicates import compute_group_similarity_z_score, detect_replicate_groups
from coview.data.autocorrelation import MAX_DENSE_COLUMNS, detect_block_layout
from coview.data.dataset import MultiViewDataset
from coview.data.splits import encode_groups

_MIN_SIMILARITY_Z_SCORE = 3


class Grouping(NamedTuple):
    """A dataset with inferred groups, and a note on them."""

    dataset: MultiViewDataset
    note: str


def group_by_subject(dataset: MultiViewDataset) -> Grouping | None:
    """Group by the ID, or part of one, whose rows are most similar in any view."""
    best_z_score, grouping = float(_MIN_SIMILARITY_Z_SCORE), None
    for name, groups in row_metadata.iter_repeated_subjects(row_metadata.get_metadata_columns(dataset)):
        rows = np.sort(np.argsort(groups, kind="stable")[: get_check_sample_size(dataset.column_counts)])
        tables = dataset.select_rows(rows).select_columns(MAX_DENSE_COLUMNS).read_rows()
        z_score = max(compute_group_similarity_z_score(encode_groups(groups[rows]), t) for t in tables)
        if z_score > best_z_score and not _are_outcome_classes(groups, dataset.outcome):
            note = f"{name!r} shows {groups.max() + 1:,} subjects with similar rows: each stays in one fold."
            best_z_score, grouping = z_score, Grouping(replace(dataset, groups=groups), note)
    return grouping


def group_by_time(dataset: MultiViewDataset) -> Grouping | None:
    """Group into blocks, if the rows are autocorrelated by a date or number column or in stored order."""
    for name, order in (
        *row_metadata.iter_time_orders(row_metadata.get_metadata_columns(dataset)),
        ("", None),
    ):
        if layout := detect_block_layout(dataset, order):
            note = f"Neighbouring rows{f' by {name!r}' if name else ''} depend on each other: "
            note += f"they are held out in blocks of {layout.length:,}"
            if layout.is_time_series:
                note += ", and the correlations are of what trend, season and earlier rows do not explain"
            time_indices = np.arange(len(dataset)) if order is None else np.argsort(order)
            return Grouping(layout.assign_groups(dataset, time_indices), f"{note}.")
    return None


def group_by_similarity(sample: MultiViewDataset) -> Grouping | None:
    """Group rows that are near copies in all views, or in one if there is an outcome that could leak."""
    tables = sample.select_columns(MAX_DENSE_COLUMNS).read_rows()
    single_views = [] if sample.outcome is None else [[table] for table in tables]
    for views in (tables, *single_views):
        groups = detect_replicate_groups(views)
        if groups is not None and not _are_outcome_classes(groups, sample.outcome):
            sizes = np.bincount(groups)
            sizes = sizes[sizes > 1]
            note = f"{sizes.sum():,} rows form {len(sizes):,} set(s) of replicates: each stays in one fold."
            return Grouping(replace(sample, groups=groups), note)
    return None


def _are_outcome_classes(groups: np.ndarray, outcome: np.ndarray | None) -> bool:
    """Whether a typical class is one group. Its fold would then never have been trained on that class."""
    if outcome is None or outcome.dtype != object:
        return False
    return len(set(zip(outcome, groups, strict=True))) < 2 * len(set(outcome))
