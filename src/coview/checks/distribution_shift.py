"""Detecting distribution shift: new rows whose scale differs grossly from that of the training rows."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from coview.checks import get_check_sample_size
from coview.data.dataset import MultiViewDataset
from coview.data.sources import RowSource, Schema
from coview.data.validation import align_to_schema
from coview.preprocessing.step import apply_steps

# The median distance from the training mean, in standard deviations. A batch effect gives 1 to 3.
_MAX_DISTANCE = 5.0
# Above this ratio of standard deviations, a shift counts if one of the corrections removes it.
_SUSPICIOUS_STD_RATIO = 1.7
_MAX_CORRECTED_RATIO = 1.3
_MIN_STD_RATIO = 0.1
_MIN_ROWS_FOR_STD = 10
_LOGARITHMS = [np.log1p, lambda x: np.log2(1 + x), lambda x: np.log10(1 + x)]
_RESCALINGS = [lambda x, k=k: x * k for k in (1e-3, 1 / 255, 0.01, 0.1, 10, 100, 255, 1e3)]
_CORRECTIONS_BY_CAUSE: dict[str, list[Any]] = {
    "It seems to hold raw values, but the model was fitted on their logarithms.": _LOGARITHMS,
    "It seems to hold logarithms, but the model was fitted on raw values.": [np.expm1, np.exp2],
    "It seems to be in other units.": _RESCALINGS,
}


def describe_distribution_shift(model: Any, dataset: MultiViewDataset, view: int) -> str | None:
    """The shift of the single view in `dataset` and its likely cause, or None if there is none."""
    pipeline = model.fitted_.views[view]
    schemas = list(map(Schema, model.view_shapes_, model.view_names_))
    source = align_to_schema(dataset.sources[0], view, schemas, "The model")
    sample_size = get_check_sample_size([4 * source.column_count])
    sample = replace(dataset, sources=[source]).subsample_segments(sample_size, np.random.default_rng(0))
    (rows,) = sample.read_rows()
    # Clipping would hide the distance.
    scaler = replace(pipeline.scaler, clip_bounds=None)

    def measure_shift(values: np.ndarray) -> tuple[float, float, np.ndarray]:
        """The median distance and the standard deviation, 1 without a shift; and each column's offset."""
        subset = RowSource(values, source.columns, category_labels=source.category_labels, is_subset=True)
        inputs = replace(sample, sources=[subset])
        scaled = scaler(apply_steps(inputs, [pipeline.input_steps]).read_rows()[0]) / np.sqrt(scaler.variance)
        std = float(np.sqrt(scaled.var(axis=0).sum())) if len(values) >= _MIN_ROWS_FOR_STD else 1.0
        return float(np.median(np.linalg.norm(scaled, axis=1))), std, np.abs(np.median(scaled, axis=0))

    distance, std, offsets = measure_shift(rows)
    is_shifted = distance > _MAX_DISTANCE or (0 < std < _MIN_STD_RATIO and distance > 3 * std)
    summary = f"Relative to them, its median distance is {distance:.3g} and its standard deviation {std:.3g}."
    for cause, corrections in (
        _CORRECTIONS_BY_CAUSE.items() if is_shifted or std > _SUSPICIOUS_STD_RATIO else ()
    ):
        for correction in corrections:
            # A wrong correction overflows, or a step rejects its result.
            with np.errstate(all="ignore"), suppress(ValueError):
                corrected = np.where(np.isnan(rows), np.nan, np.nan_to_num(correction(rows), nan=np.inf))
                new_distance, new_std, _ = measure_shift(corrected)
                if all(
                    ratio < _MAX_CORRECTED_RATIO for ratio in (new_distance, new_std, np.reciprocal(new_std))
                ):
                    return f"{summary} {cause}"
    if not is_shifted:
        return None
    if offsets.max() > 0.9 * distance and len(offsets) == source.column_count:
        name = repr(source.columns[offsets.argmax()]) if source.columns else offsets.argmax()
        return f"{summary} Column {name} causes that: check its unit, and for a sentinel value such as -999."
    return f"{summary} Check its units, and that it was transformed and normalised in the same way."
