"""Detecting a model's training rows and subjects from hashes, without storing the rows."""

import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from coview.data.dataset import MultiViewDataset
from coview.data.sources import RowSource
from coview.evaluation.model_utils import transform_view

MAX_FINGERPRINT_ROWS = 5000
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# One in this many other names collides with a subject's hash, so the hashes do not enumerate the subjects.
_HASH_BUCKETS_PER_SUBJECT = 100
# Rows of fewer columns could be recovered from the sketch by a search.
_MIN_SKETCH_COLUMNS = 24
_MAX_SKETCH_COLUMNS = 128
_SKETCH_FREQUENCY_COUNT = 512
# In standard deviations. A row that is rounded by less than this still matches the sketch.
_SKETCH_BANDWIDTH = 0.15
_MIN_OVERLAP_Z_SCORE = 4.5


@dataclass(frozen=True)
class TrainOverlap:
    """Per pair, whether its values or subject occur in training. None means unknown."""

    value_mask: np.ndarray
    subject_mask: np.ndarray
    unmatched_rows_are_new: bool | None
    is_training_set: bool = False

    @property
    def row_mask(self) -> np.ndarray:
        return self.value_mask | self.subject_mask

    @property
    def has_overlap(self) -> bool | None:
        if self.row_mask.any():
            return True
        return None if self.unmatched_rows_are_new is None else not self.unmatched_rows_are_new


def compute_fingerprint(model: Any, dataset: MultiViewDataset, subjects: Iterable[str]) -> dict[str, Any]:
    """Entries for a model's notes: row hashes per view, subject hashes, and a random Fourier sketch."""
    row_count = min(MAX_FINGERPRINT_ROWS, max(500, 20_000_000 // sum(dataset.column_counts)))
    sample = dataset.subsample_rows(row_count)
    views = sample.read_rows()
    row_hashes = [_encode_row_hashes(view) for view in views]
    if not any(row_hashes):
        row_hashes.append(_encode_row_hashes(np.hstack(views)))
    names = set(subjects)
    modulus = min(_HASH_BUCKETS_PER_SUBJECT * max(len(names), 1), 2**32 - 1)
    name_hashes = np.unique(_hash_names(names, modulus)).astype("<u4").tobytes().hex()
    return {
        "fingerprint": row_hashes,
        "subjects": {"modulus": modulus, "hashes": name_hashes},
        "outline": _compute_fourier_sketch(model, sample).round(3).tolist(),
        "n_given": len(dataset),
    }


def detect_train_overlap(
    model: Any, views: Mapping[int, RowSource], subject_names: Iterable[Iterable[str]] = ()
) -> TrainOverlap:
    """Look up paired views in the model's fingerprint. Each of `subject_names` has one name per row."""
    notes = model.notes_
    sources = [views[view] for view in sorted(views)]
    value_mask, subject_mask = np.zeros((2, len(sources[0])), bool)
    if (row_hashes := notes.get("fingerprint")) is None:
        return TrainOverlap(value_mask, subject_mask, None)
    for names in subject_names if "subjects" in notes else ():
        subject_mask |= _match_subjects(names, notes["subjects"])
    has_all_views = len(views) == model.n_views_
    entries = [(row_hashes[view], [source]) for view, source in views.items() if row_hashes[view]]
    if has_all_views and len(row_hashes) > len(views) and row_hashes[-1]:
        entries = [(row_hashes[-1], sources)]
    training_row_count = notes.get("n_given", model.n_samples_)
    is_training_set = len(value_mask) == training_row_count and bool(entries)
    is_complete = True
    for entry, entry_sources in entries:
        stored = np.frombuffer(bytes.fromhex(entry), "<u8")
        batches = MultiViewDataset(entry_sources).iter_blocks()
        hashes = np.concatenate([_hash_rows(np.hstack(blocks)) for _, blocks in batches])
        value_mask |= np.isin(hashes, stored)
        is_training_set &= bool(np.isin(stored, hashes).all())
        is_complete &= len(stored) >= training_row_count
    # If only a subsample was hashed, one match implies other training rows that have no hash.
    unmatched_are_new = (is_complete or not value_mask.any()) if entries else None
    unmatched_rows = np.flatnonzero(~(value_mask | subject_mask))
    if has_all_views and notes.get("outline") and len(unmatched_rows):
        unmatched = MultiViewDataset(sources).select_rows(unmatched_rows).subsample_rows(MAX_FINGERPRINT_ROWS)
        products = _compute_fourier_sketch(model, unmatched) * notes["outline"]
        if products.sum() > _MIN_OVERLAP_Z_SCORE * np.linalg.norm(products):
            unmatched_are_new = False
    return TrainOverlap(value_mask, subject_mask, unmatched_are_new, is_training_set)


def has_training_statistics(model: Any, dataset: MultiViewDataset) -> bool:
    """Whether the components' means and correlations equal the training ones far within sampling error."""
    tolerance = 0.05 / math.sqrt(len(dataset))
    means = (np.nanmean(transform_view(model, dataset, view), axis=0) for view in range(len(dataset.sources)))
    is_centered = all(np.abs(mean).max() < tolerance for mean in means)
    return is_centered and np.allclose(model.correlations(dataset), model.correlations_, 0, tolerance)


def _match_subjects(names: Iterable[str], record: Mapping[str, Any]) -> np.ndarray:
    """A mask of the names whose hash is stored, provided that they are more than collisions explain."""
    stored = np.frombuffer(bytes.fromhex(record["hashes"]), "<u4")
    hashes = _hash_names(names, record["modulus"])
    distinct = np.unique(hashes)
    hit_count = np.isin(distinct, stored).sum()
    collision_rate = len(stored) / record["modulus"]
    # The first condition spares most calls the import of scipy.special.
    is_significant = hit_count > collision_rate * len(distinct) and (
        scipy.special.bdtrc(hit_count - 1, len(distinct), collision_rate) < 1e-3
    )
    return np.isin(hashes, stored) & is_significant


def _compute_fourier_sketch(model: Any, dataset: MultiViewDataset) -> np.ndarray:
    """Summed random Fourier features, so narrow that two sketches correlate only through near-duplicates."""
    pipelines = model.fitted_.views
    if sum(pipeline.preprocessed_width for pipeline in pipelines) < _MIN_SKETCH_COLUMNS:
        return np.empty(0)
    sketch = np.zeros(2 * _SKETCH_FREQUENCY_COUNT)
    for _, blocks in dataset.iter_blocks():
        scaled = [pipeline.scale_rows(block) for pipeline, block in zip(pipelines, blocks, strict=True)]
        rows = np.hstack([block[:, :: math.ceil(block.shape[1] / _MAX_SKETCH_COLUMNS)] for block in scaled])
        # Stored sketches depend on these numbers, and the legacy generator's stream is frozen.
        phases = rows @ np.random.RandomState(0).standard_normal((rows.shape[1], _SKETCH_FREQUENCY_COUNT))
        phases /= _SKETCH_BANDWIDTH * math.sqrt(rows.shape[1])
        sketch += np.concatenate([np.cos(phases).sum(axis=0), np.sin(phases).sum(axis=0)])
    return sketch


def _hash_names(names: Iterable[str], modulus: int) -> np.ndarray:
    checksums = np.array([zlib.crc32(name.encode()) for name in names], np.uint64)
    return (checksums * _HASH_MULTIPLIER >> np.uint64(32)) % np.uint64(modulus)


def _encode_row_hashes(rows: np.ndarray) -> str:
    """The hashes in hexadecimal; empty if a row has less entropy than its hash, which could be inverted."""
    entropy_bits = 0.0
    for column in rows.T:
        # Collision entropy, with one collision added so that it is an underestimate.
        counts = np.unique(column, return_counts=True)[1]
        entropy_bits += math.log2((len(rows) * (len(rows) - 1) + 2) / (int(counts @ (counts - 1)) + 2))
        if entropy_bits >= np.iinfo(np.uint64).bits:
            return _hash_rows(rows).astype("<u8").tobytes().hex()
    return ""


def _hash_rows(rows: np.ndarray) -> np.ndarray:
    # With single precision and canonical zero and NaN, hashes do not depend on the file format.
    with np.errstate(over="ignore"):
        single = rows.astype(np.float32) + np.float32(0)
    single[np.isnan(single)] = np.nan
    return single.view(np.uint32) @ np.cumprod(np.full(rows.shape[1], _HASH_MULTIPLIER))
