"""Detecting rows that are sorted, by a column or by an unknown class, and so only appear autocorrelated."""

import re

import numpy as np
import scipy

from coview.data.dataset import MultiViewDataset

_TIME_NAME_PATTERN = re.compile(
    r"(?i)(^|[^a-z])(date|(date)?time|timestamp|year|month|week|day|hour)s?($|[^a-z])"
)
# Consecutive spacings a and b of a sorted random sample have a mean |a - b| / (a + b) of 1/2. It is near 0
# for a counter or steady growth.
_MIN_SPACING_IRREGULARITY = 0.3
_MAX_SORT_KEYS = 6
_MAX_CHANGE_POINTS = 100
# In rows sorted by class, the change points that the views share explain this fraction of what all explain.
_MIN_SHARED_CHANGE_FRACTION = 0.8


def is_time_name(name: str) -> bool:
    return _TIME_NAME_PATTERN.search(name) is not None


def find_sort_keys(dataset: MultiViewDataset) -> list[np.ndarray]:
    """The columns that the rows are sorted by, primary key first; none if a monotonic column is a time.

    The candidates are the columns of the views, the covariates and the outcome.
    """
    table, names = _stack_candidate_columns(dataset)
    steps = np.diff(table, axis=0)
    if any(_is_time_column(table[:, j], names[j]) for j in np.flatnonzero(find_monotonic_columns(steps))):
        return []
    keys: list[np.ndarray] = []
    # A further key orders the rows that tie in all earlier keys.
    while len(keys) < _MAX_SORT_KEYS and 2 * len(steps) > len(table):
        candidates = np.flatnonzero(find_monotonic_columns(steps))
        if len(candidates) == 0:
            break
        key = candidates[(np.abs(steps[:, candidates]) > 0).sum(axis=0).argmax()]
        keys.append(table[:, key])
        steps = steps[steps[:, key] == 0]
    return keys


def find_monotonic_columns(steps: np.ndarray) -> np.ndarray:
    """From the differences between consecutive rows: a mask of the columns that only rise or only fall."""
    return np.logical_xor((steps > 0).any(axis=0), (steps < 0).any(axis=0))


def build_spline_basis(key: np.ndarray) -> np.ndarray:
    """(rows, knots): a linear spline basis of a sort key; indicators if it has few levels."""
    levels = np.unique(key[~np.isnan(key)])
    knot_count = min(len(levels), max(round(len(key) ** 0.5 / 2), 3) + 1)
    knots = levels[np.linspace(0, len(levels) - 1, knot_count).round().astype(int)]
    return np.nan_to_num(np.column_stack([np.interp(key, knots, unit) for unit in np.eye(knot_count)]))


def find_class_boundaries(views: list[np.ndarray]) -> np.ndarray | None:
    """Where each class starts and the last one ends, if the standardised rows are sorted by class.

    Classes change abruptly, and at the same rows in two views. Trends, seasons and random walks are smooth,
    so a cosine basis fits them as well as the same number of steps.
    """
    row_count = len(views[0])
    penalty = np.log(row_count)
    # In units of each column's noise, so that sums of squares are chi-square statistics.
    views = [view / np.sqrt(np.mean(np.diff(view, axis=0) ** 2, axis=0) / 2 + 1e-3) for view in views]
    sums = [np.vstack([np.zeros(view.shape[1]), view.cumsum(axis=0)]) for view in views]
    points = _find_change_points(sums, 2 * penalty)
    shared_points = [
        point
        for start, point, stop in zip(points, points[1:], points[2:], strict=False)
        if np.sum(_score_change_points(sums, start, stop, np.array([point])) > penalty) >= 2
    ]
    boundaries = np.array([0, *shared_points, row_count])
    abrupt_view_count = 0
    for view, cumulative in zip(views, sums, strict=True):
        cosine_powers = np.sort(np.square(scipy.fft.dct(view, axis=0, norm="ortho")).sum(axis=1))[::-1]
        abrupt_view_count += _compute_explained_squares(cumulative, boundaries) > max(
            np.sum(cosine_powers[: len(shared_points)] + penalty),
            _MIN_SHARED_CHANGE_FRACTION * _compute_explained_squares(cumulative, np.array(points)),
        )
    return boundaries if shared_points and abrupt_view_count >= 2 else None


def _stack_candidate_columns(dataset: MultiViewDataset) -> tuple[np.ndarray, list[str]]:
    columns = dataset.read_rows()
    names = [name for source in dataset.sources for name in source.columns or [""] * source.column_count]
    metadata = [] if dataset.outcome is None else [("", dataset.outcome)]
    if dataset.covariates is not None:
        metadata += [(name, dataset.covariates[name]) for name in dataset.covariates.dtype.names or ()]
    for name, values in metadata:
        if values.dtype.kind != "f":
            # Each level's first row, which is monotonic if the levels are contiguous.
            _, first_rows, level_ids = np.unique(values.astype(str), return_index=True, return_inverse=True)
            values, name = first_rows[level_ids].astype(np.float32), ""
        columns.append(values[:, None])
        names.append(name)
    return np.hstack(columns), names


def _is_time_column(values: np.ndarray, name: str) -> bool:
    """Whether a monotonic column has the name of a time, holds years, or changes at a steady rate."""
    values = values[~np.isnan(values)]
    if is_time_name(name) or np.isin(values, np.arange(1800, 2100)).all():
        return True
    spacings = np.abs(np.diff(values))
    totals = spacings[1:] + spacings[:-1]
    irregularity = np.abs(np.diff(spacings))[totals > 0] / totals[totals > 0]
    return len(irregularity) >= 10 and irregularity.mean() < _MIN_SPACING_IRREGULARITY


def _find_change_points(sums: list[np.ndarray], min_score: float) -> list[int]:
    """Binary segmentation of the views' cumulative sums. The result includes 0 and the row count."""
    points = [0, len(sums[0]) - 1]
    segments = [(points[0], points[1])]
    while segments and len(points) < _MAX_CHANGE_POINTS:
        start, stop = segments.pop(0)
        candidates = np.arange(start + 3, stop - 2)
        if len(candidates) == 0:
            continue
        scores = _score_change_points(sums, start, stop, candidates)
        best = scores.sum(axis=0).argmax()
        if scores[:, best].max() > min_score:
            points.append(int(candidates[best]))
            segments += [(start, points[-1]), (points[-1], stop)]
    return sorted(points)


def _score_change_points(sums: list[np.ndarray], start: int, stop: int, points: np.ndarray) -> np.ndarray:
    """(views, points): the chi-square of a step at each point, minus Akaike's penalty of 2 per column."""
    fractions = (points - start)[:, None] / (stop - start)
    variances = (stop - start) * fractions * (1 - fractions)
    deviations = (total[points] - total[start] - fractions * (total[stop] - total[start]) for total in sums)
    return np.array([(deviation**2 / variances - 2).sum(axis=1) for deviation in deviations])


def _compute_explained_squares(cumulative: np.ndarray, boundaries: np.ndarray) -> float:
    """The sum of squares that the segments' means explain."""
    return float(np.sum(np.diff(cumulative[boundaries], axis=0) ** 2 / np.diff(boundaries)[:, None]))
