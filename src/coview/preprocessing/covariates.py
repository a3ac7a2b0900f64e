"""Covariate adjustment: regressing a table of covariates, such as age, site or batch, out of a view."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from coview.data.blocks import get_observed_row_mask
from coview.data.categorical import encode_levels, match_levels, warn_unseen_levels
from coview.data.column_names import format_list, match_columns
from coview.data.dataset import MultiViewDataset
from coview.data.sources import RowIndexer
from coview.preprocessing.confounds import solve_normal_equations
from coview.preprocessing.step import RowReader, Step
from coview.runtime.array_api import Array, convert_like
from coview.runtime.array_ops import replace_nan
from coview.runtime.limits import MIN_GROUP_SIZE, get_block_row_count

#: An unseen level is centered on its own rows if a call has this many.
MIN_ROWS_TO_CENTER = 10
_MAX_LEVELS = 2000
# Above this leverage, a row's fitted value is little more than the row itself.
_MAX_LEVERAGE = 0.9
_IMPUTATION_ITERATIONS = 8
_EMPTY = partial(np.empty, 0)


@dataclass
class Adjust(
    Step,
    record="adjust",
    fields="levels covariate_means:means coefficients:slopes center:centre sentinel_values",
):
    """Subtract the covariates' least-squares effect from the rows. `fit(covariates=...)` adds this step."""

    #: The levels of each covariate; `None` for a numeric one.
    levels: dict[str, list[str] | None] = field(default_factory=dict)
    #: The regressors' values at which nothing is subtracted. Missing values and unseen levels take them.
    covariate_means: np.ndarray = field(default_factory=_EMPTY, repr=False)
    coefficients: np.ndarray = field(default_factory=_EMPTY, repr=False)
    #: The mean of the adjusted training rows.
    center: np.ndarray = field(default_factory=_EMPTY, repr=False)
    #: By covariate: values that mean "missing", such as -999.
    sentinel_values: dict[str, list[float]] = field(default_factory=dict, repr=False)
    #: The regressors that fewer than MIN_GROUP_SIZE rows determine; `None` after `drop_rare_levels`.
    rare_mask: np.ndarray | None = field(default=None, repr=False)
    takes_tensors = True

    @property
    def regressor_names(self) -> list[str]:
        """The names of the numeric covariates and of the levels' indicators."""
        names = []
        for name, levels in self.levels.items():
            names += [name] if levels is None else [f"{name}={level}" for level in levels]
        return names

    def fit(self, dataset: MultiViewDataset, view: int) -> Self:
        step = self._fit_encoding(self._get_covariates(dataset), dataset)
        step._fit_coefficients(dataset.select_views(view))
        return step

    def drop_rare_levels(self) -> Self:
        """The step for a final model, without the parameters and names that would reveal training rows.

        A fold model keeps them: otherwise its validation rows would stay confounded and inflate its score.
        """
        if self.rare_mask is None:
            return self
        is_kept = ~self.rare_mask
        kept_levels: dict[str, list[str] | None] = dict.fromkeys(self.levels)
        for name, levels, span in self._iter_covariates():
            if levels is None:
                is_kept[span] = True
            else:
                kept_levels[name] = np.array(levels, str)[is_kept[span]].tolist()
        return replace(
            self,
            levels=kept_levels,
            covariate_means=self.covariate_means[is_kept],
            coefficients=np.where(self.rare_mask[:, None], 0, self.coefficients)[is_kept],
            rare_mask=None,
        )

    def make_reader(self, dataset: MultiViewDataset, view: int, *, training: bool = False) -> RowReader:
        source = dataset.sources[view]
        table = self._get_covariates(dataset)
        # Per covariate with unseen levels: each row's unseen level, and each such level's offset.
        offsets: list[tuple[np.ndarray, np.ndarray]] = []

        def read_rows(rows: RowIndexer) -> np.ndarray:
            adjusted = source.read_dense(rows) - self._compute_effect(table[rows])
            for level_indices, level_offsets in offsets:
                adjusted -= level_offsets[level_indices[rows]]
            return adjusted

        for (name, levels), column in zip(self.levels.items(), self._select_columns(table), strict=True):
            if levels is None:
                continue
            values = _to_level_values(column)
            values[match_levels(values, levels) >= 0] = None
            level_indices, unseen_levels = encode_levels(values)
            if unseen_levels:
                offsets.append(self._fit_offsets(read_rows, level_indices))
            if self.rare_mask is None and not dataset.is_subset:
                treatment = (
                    f"One with {MIN_ROWS_TO_CENTER} rows or more is centered on its own rows; the others "
                    "count as average."
                )
                warn_unseen_levels(f"The covariate {name!r}", unseen_levels, treatment)
        return read_rows

    def apply(self, rows: Array, regressors: Array = None) -> Array:
        """`regressors` has the columns of `regressor_names`. Without it, rows count as average."""
        if regressors is None:
            return rows
        design = replace_nan(regressors - convert_like(self.covariate_means, rows))
        return rows - design @ convert_like(self.coefficients, rows)

    def undo(self, rows: Array, covariates: np.ndarray | None) -> Array:
        return rows if covariates is None else rows + convert_like(self._compute_effect(covariates), rows)

    def _get_covariates(self, dataset: MultiViewDataset) -> np.ndarray:
        if dataset.covariates is None:
            raise ValueError(
                f"The model was fitted with covariates. Give these rows' too: {', '.join(self.levels)}."
            )
        return dataset.covariates

    def _iter_covariates(self) -> Iterator[tuple[str, list[str] | None, slice]]:
        """Each covariate's name, levels and range of regressors."""
        start = 0
        for name, levels in self.levels.items():
            stop = start + (1 if levels is None else len(levels))
            yield name, levels, slice(start, stop)
            start = stop

    @classmethod
    def _fit_encoding(cls, table: np.ndarray, dataset: MultiViewDataset) -> Self:
        """A step with levels and means. No mean depends on a rare regressor, which could be solved for."""
        table = np.concatenate(dataset.processes.all_gather(table))
        step = cls(sentinel_values=dataset.covariate_sentinels or {})
        means, rare_masks = [], []
        for name in table.dtype.names or ():
            if table[name].dtype.kind == "U":
                indices, levels = encode_levels(table[name].tolist())
                if len(levels) > min(_MAX_LEVELS, max(dataset.original_row_count or 0, len(table)) / 2):
                    raise ValueError(f"The covariate {name!r} has a level for nearly every row; is it an ID?")
                step.levels[name] = levels
                counts = np.bincount(indices[indices >= 0], minlength=len(levels))
                is_rare = counts < MIN_GROUP_SIZE
                weights = counts if is_rare.all() else np.where(is_rare, 0, counts)
                means.append(weights / max(weights.sum(), 1))
            else:
                step.levels[name] = None
                numbers = step._mask_sentinels(name, table[name])
                numbers = numbers[~np.isnan(numbers)]
                distinct, counts = np.unique(numbers if len(numbers) else [0.0], return_counts=True)
                is_rare = np.array([len(numbers) - counts.max() < MIN_GROUP_SIZE])
                means.append([distinct[counts.argmax()] if is_rare[0] else numbers.mean()])
            rare_masks.append(is_rare)
        return replace(step, covariate_means=np.concatenate(means), rare_mask=np.concatenate(rare_masks))

    def _fit_coefficients(self, dataset: MultiViewDataset) -> None:
        """Least squares over the observed cells of a one-view dataset."""
        table = self._get_covariates(dataset)
        all_reduce = dataset.processes.all_reduce_array
        regressor_count = len(self.covariate_means) + 1
        column_count = dataset.column_counts[0]
        block_size = get_block_row_count(regressor_count + column_count)
        sums, counts = np.zeros((2, column_count))
        gram = np.zeros((regressor_count, regressor_count))
        for span, (block,) in dataset.iter_blocks(block_size):
            sums += np.nansum(block, axis=0, dtype=np.float64)
            counts += np.sum(~np.isnan(block), axis=0)
            design = self._build_design_matrix(table[span])[get_observed_row_mask(block)]
            gram += design.T @ design
        sums, counts, gram = map(all_reduce, (sums, counts, gram))
        solution = np.zeros((regressor_count, column_count))
        solution[0] = sums / counts.clip(1)
        # A missing cell takes its fitted value, which makes this expectation-maximization.
        has_missing_cells = counts.min() < gram[0, 0]
        for _ in range(_IMPUTATION_ITERATIONS if has_missing_cells else 1):
            products = np.zeros_like(solution)
            for span, (block,) in dataset.iter_blocks(block_size):
                design = self._build_design_matrix(table[span])
                products += design.T @ np.nan_to_num(block - design @ solution)
            solution += solve_normal_equations(gram, all_reduce(products))
        self.center, self.coefficients = solution[0], solution[1:]
        for _, levels, span in self._iter_covariates():
            if levels is not None:
                # Level effects are identified up to a constant, which must not depend on the rare ones.
                self.coefficients[span] -= self.covariate_means[span] @ self.coefficients[span]

    def _fit_offsets(self, read_rows: RowReader, level_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's index into a table of unseen levels' offsets, whose last row is zero; and that table."""
        min_row_count = MIN_ROWS_TO_CENTER if self.rare_mask is None else 1
        is_centered = np.append(np.bincount(level_indices[level_indices >= 0]) >= min_row_count, False)
        indices = np.where(is_centered, np.cumsum(is_centered) - 1, -1)[level_indices]
        sums, counts = np.zeros((2, is_centered.sum() + 1, len(self.center)))
        rows = np.flatnonzero(indices >= 0)
        block_size = get_block_row_count(len(self.covariate_means) + len(self.center))
        for start in range(0, len(rows), block_size):
            block_rows = rows[start : start + block_size]
            residuals = read_rows(block_rows) - self.center
            np.add.at(sums, indices[block_rows], np.nan_to_num(residuals))
            np.add.at(counts, indices[block_rows], ~np.isnan(residuals))
        return indices, sums / counts.clip(1)

    def _compute_effect(self, table: np.ndarray) -> np.ndarray:
        """The design matrix times the coefficients, by a lookup instead of a one-hot encoding."""
        effect = np.zeros((len(table), self.coefficients.shape[1]))
        for encoded, (_, levels, span) in zip(self._encode(table), self._iter_covariates(), strict=True):
            means, coefficients = self.covariate_means[span], self.coefficients[span]
            if levels is None:
                effect += np.nan_to_num(encoded[:, None] - means) * coefficients
            else:
                is_known = encoded >= 0
                effect[is_known] += coefficients[encoded[is_known]] - means @ coefficients
        return effect

    def _build_design_matrix(self, table: np.ndarray) -> np.ndarray:
        """An intercept and the centered regressors, which are 0 for a missing value."""
        columns = []
        for encoded, levels in zip(self._encode(table), self.levels.values(), strict=True):
            if levels is None:
                columns.append(encoded[:, None])
            else:
                indicators = encoded[:, None] == np.arange(len(levels))
                columns.append(np.where(encoded[:, None] >= 0, indicators, np.nan))
        centered = np.nan_to_num(np.hstack(columns) - self.covariate_means)
        return np.column_stack([np.ones(len(table)), centered])

    def _encode(self, table: np.ndarray) -> list[np.ndarray]:
        """Each covariate as numbers (NaN if missing) or as level indices (-1 if missing or unseen)."""
        return [
            self._mask_sentinels(name, column)
            if levels is None
            else match_levels(_to_level_values(column), levels)
            for (name, levels), column in zip(self.levels.items(), self._select_columns(table), strict=True)
        ]

    def _select_columns(self, table: np.ndarray) -> list[np.ndarray]:
        names = table.dtype.names or ()
        indices = match_columns(self.levels, names)
        if missing := [name for name, index in zip(self.levels, indices, strict=True) if index < 0]:
            raise ValueError(f"The covariates lack {format_list(missing)}.")
        return [table[names[index]] for index in indices]

    def _mask_sentinels(self, name: str, column: np.ndarray) -> np.ndarray:
        if column.dtype.kind == "U":
            raise ValueError(f"The covariate {name!r} held numbers in training, and holds text here.")
        if np.isinf(column).any():
            raise ValueError(f"The covariate {name!r} has an infinite value. Use NaN where it is unknown.")
        return np.where(np.isin(column, self.sentinel_values.get(name, ())), np.nan, column)


def find_missing_covariates(dataset: MultiViewDataset) -> np.ndarray:
    """A mask over all ranks' rows: those with a missing covariate, which would stay confounded."""
    is_missing = np.zeros(len(dataset), bool)
    if (table := dataset.covariates) is not None:
        for name in table.dtype.names or ():
            is_missing |= _is_missing(table[name])
            is_missing |= np.isin(table[name], (dataset.covariate_sentinels or {}).get(name, ()))
    return np.concatenate(dataset.processes.all_gather(is_missing))


def drop_missing_covariates(dataset: MultiViewDataset) -> MultiViewDataset:
    """The rows that may count toward a score."""
    is_missing = find_missing_covariates(dataset)
    return dataset.select_rows(np.flatnonzero(~is_missing)) if is_missing.any() else dataset


def find_unadjustable_rows(dataset: MultiViewDataset) -> np.ndarray:
    """`find_missing_covariates`, and the rows that would be fitted exactly, such as a level's only row."""
    is_unadjustable = find_missing_covariates(dataset)
    if dataset.covariates is None or is_unadjustable.all():
        return is_unadjustable
    step = Adjust._fit_encoding(dataset.covariates, dataset)
    table = np.concatenate(dataset.processes.all_gather(dataset.covariates))
    rows = np.flatnonzero(~is_unadjustable)
    regressor_count = len(step.covariate_means) + 1
    blocks = np.array_split(rows, -(-len(rows) // get_block_row_count(regressor_count)))
    gram = np.zeros((regressor_count, regressor_count))
    for block_rows in blocks:
        design = step._build_design_matrix(table[block_rows])
        gram += design.T @ design
    inverse = solve_normal_equations(gram, np.eye(regressor_count))
    for block_rows in blocks:
        design = step._build_design_matrix(table[block_rows])
        is_unadjustable[block_rows] = np.sum(design @ inverse * design, axis=1) > _MAX_LEVERAGE
    return is_unadjustable


def drop_unadjustable_rows(dataset: MultiViewDataset) -> MultiViewDataset:
    """The training rows without those of `find_unadjustable_rows`, which a warning counts."""
    is_unadjustable = find_unadjustable_rows(dataset)
    if not is_unadjustable.any():
        return dataset
    message = (
        f"{is_unadjustable.sum():,} of the {len(is_unadjustable):,} rows cannot be adjusted: a covariate is "
        "missing, or the covariates single the row out, as a level with one row does."
    )
    if np.sum(~is_unadjustable) < MIN_GROUP_SIZE:
        raise ValueError(f"{message} Impute the covariates, or use fewer of them.")
    if not dataset.is_subset:
        warnings.warn(f"{message} They are excluded from training.", stacklevel=2)
    return dataset.select_rows(np.flatnonzero(~is_unadjustable))


def _is_missing(column: np.ndarray) -> np.ndarray:
    return column == "" if column.dtype.kind == "U" else np.isnan(column)


def _to_level_values(column: np.ndarray) -> Any:
    """An object array with `None` for each missing value."""
    return np.where(_is_missing(column), np.array(None), column.astype(object))
