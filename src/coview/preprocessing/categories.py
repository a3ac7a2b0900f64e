"""One-hot encoding of text columns, and of numeric columns that hold classes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from coview.data.blocks import to_dense
from coview.data.categorical import hash_category, match_levels, normalize_level, warn_unseen_levels
from coview.data.dataset import MultiViewDataset
from coview.data.outcomes import MIN_ROWS_PER_LEVEL
from coview.data.sources import RowIndexer, Schema
from coview.preprocessing.confounds import resolve_column_indices
from coview.preprocessing.step import RowReader, Step, sample_view_rows
from coview.runtime.array_api import Array, convert_like, get_namespace
from coview.runtime.limits import MIN_GROUP_SIZE

#: A text column with more levels than this is free text.
MAX_LEVELS = 30


@dataclass
class Categories(
    Step, record="categories", fields="columns column_indices:positions category_codes:codes levels"
):
    """One-hot encode each text column, as indicators "name=level" after the other columns.

    Free text is dropped. Letter case and outer spaces do not matter. An unseen level counts as missing, and
    so does one with fewer than 5 training rows. A text column is predicted as an index into its `levels`.

    Args:
        columns: Names or indices of numeric columns to encode too. They are predicted as numbers.
    """

    columns: Any = None
    #: The encoded columns, and for each of them its levels' values and names.
    column_indices: list[int] = field(default_factory=list, kw_only=True, repr=False)
    category_codes: list[list[float]] = field(default_factory=list, kw_only=True, repr=False)
    levels: list[list[str]] = field(default_factory=list, kw_only=True, repr=False)
    suits_float32 = False
    takes_tensors = True

    def fit(self, dataset: MultiViewDataset, view: int) -> Self:
        source = dataset.sources[view]
        rows = to_dense(sample_view_rows(dataset, view, 100_000))
        labels: dict[int, dict[float, str]] = {}
        for rank_labels in dataset.processes.all_gather(source.category_labels or {}):
            for index, texts in rank_labels.items():
                labels.setdefault(index, {}).update(texts)
        requested = set()
        if self.columns is not None:
            requested = set(resolve_column_indices(self.columns, source.schema, view).tolist())
        step = replace(self, column_indices=sorted({*labels, *requested}), category_codes=[], levels=[])
        for index in step.column_indices:
            distinct, counts = np.unique(rows[~np.isnan(rows[:, index]), index], return_counts=True)
            codes = distinct[counts >= MIN_GROUP_SIZE].tolist()
            if index not in requested and len(distinct) > min(MAX_LEVELS, len(rows) / MIN_ROWS_PER_LEVEL):
                codes = []
            get_name = labels[index].__getitem__ if index in labels else normalize_level
            step.category_codes.append(sorted(codes, key=get_name) if index in labels else codes)
            step.levels.append(list(map(get_name, step.category_codes[-1])))
        if step.output(source.schema).column_count == 0:
            raise ValueError(
                f"View {view} has only text columns that are free text, or in which no level has "
                f"{MIN_GROUP_SIZE} rows."
            )
        return step

    def output(self, schema: Schema) -> Schema:
        width = schema.column_count - len(self.column_indices) + len(self._indicator_codes)
        if schema.columns is None:
            return Schema((width,))
        names = [schema.columns[index] for index in self._get_numeric_indices(schema.column_count)]
        for index, levels in zip(self.column_indices, self.levels, strict=True):
            names += [f"{schema.columns[index]}={level}" for level in levels]
        return Schema((width,), names)

    def make_reader(self, dataset: MultiViewDataset, view: int, *, training: bool = False) -> RowReader:
        source = dataset.sources[view]
        replacements = [] if training else self._match_codes(dataset, view)

        def read_rows(rows: RowIndexer) -> Array:
            block = source.read_dense(rows)
            recoded = block.astype(np.float64) if replacements else block
            for index, code, training_code in replacements:
                recoded[block[:, index] == code, index] = training_code
            return self.apply(recoded)

        return read_rows

    def apply(self, rows: Array) -> Array:
        xp = get_namespace(rows)
        numeric = rows[:, convert_like(self._get_numeric_indices(rows.shape[1]), rows)]
        if not len(self._indicator_codes):
            return numeric
        columns, starts, stops = (convert_like(indices, rows) for indices in self._indicator_layout)
        codes = convert_like(self._indicator_codes, rows, xp.float64)
        indicators = xp.astype(rows[:, columns] == codes, rows.dtype)
        # A running sum tells in linear time whether any indicator of a column is set.
        totals = xp.cumsum(indicators, 1)
        is_known = totals[:, stops - 1] > (totals - indicators)[:, starts]
        return xp.concat([numeric, xp.where(is_known, indicators, convert_like(np.nan, rows))], axis=1)

    def invert(self, rows: Array) -> Array:
        xp = get_namespace(rows)
        start = rows.shape[1] - len(self._indicator_codes)
        column_count = start + len(self.column_indices)
        parts = [rows[:, :start]]
        for codes, levels in zip(self.category_codes, self.levels, strict=True):
            if not codes:
                parts.append(xp.full_like(rows[:, :1], np.nan))
                continue
            values = np.array(range(len(codes)) if is_text_column(codes, levels) else codes, np.float64)
            likeliest = xp.argmax(rows[:, start : start + len(codes)], axis=1, keepdims=True)
            parts.append(convert_like(values, rows, xp.float64)[likeliest])
            start += len(codes)
        order = np.argsort([*self._get_numeric_indices(column_count), *self.column_indices])
        return xp.concat(parts, axis=1)[:, convert_like(order, rows)]

    def _match_codes(self, dataset: MultiViewDataset, view: int) -> list[tuple[int, float, float]]:
        """(column, code, training code) for each level whose spelling or type differs from training."""
        source = dataset.sources[view]
        names = source.columns or range(source.column_count)
        labels = dict(source.category_labels or {})
        if unexpected := labels.keys() - self.column_indices:
            raise ValueError(
                f"Column {names[min(unexpected)]!r} held numbers in training, and holds text here."
            )
        if numeric_indices := [index for index in self.column_indices if index not in labels]:
            labels |= {index: {} for index in numeric_indices}
            for _, (block,) in MultiViewDataset([source]).iter_blocks():
                for index in numeric_indices:
                    distinct = np.unique(block[~np.isnan(block[:, index]), index]).tolist()
                    labels[index] |= {number: normalize_level(number) for number in distinct}
        replacements = []
        for index, codes, levels in zip(self.column_indices, self.category_codes, self.levels, strict=True):
            if not codes:
                continue
            known_codes = set(codes)
            others = {code: text for code, text in labels[index].items() if code not in known_codes}
            matches = dict(zip(others, match_levels(list(others.values()), levels), strict=True))
            replacements += [(index, code, codes[match]) for code, match in matches.items() if match >= 0]
            if not dataset.is_subset:
                unseen = [others[code] for code, match in matches.items() if match < 0]
                warn_unseen_levels(f"Column {names[index]!r}", unseen, "They count as missing.")
        return replacements

    def _get_numeric_indices(self, column_count: int) -> np.ndarray:
        return np.delete(np.arange(int(column_count)), self.column_indices)

    @cached_property
    def _indicator_codes(self) -> np.ndarray:
        return np.array([code for codes in self.category_codes for code in codes])

    @cached_property
    def _indicator_layout(self) -> list[np.ndarray]:
        """For each indicator: its input column, and the start and stop of that column's indicators."""
        counts = np.array(list(map(len, self.category_codes)))
        stops = np.cumsum(counts)
        return [np.repeat(values, counts) for values in (self.column_indices, stops - counts, stops)]


def is_text_column(codes: list[float], levels: list[str]) -> bool:
    """Whether a column with these codes and levels was text in training."""
    return codes[0] == hash_category(levels[0])
