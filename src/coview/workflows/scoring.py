"""Scoring a saved model on files that may contain its training rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from coview.checks.row_metadata import extract_subject_names
from coview.checks.train_overlap import TrainOverlap, detect_train_overlap, has_training_statistics
from coview.data.dataset import MultiViewDataset
from coview.estimators import get_method
from coview.evaluation.conclusion import Conclusion
from coview.evaluation.heldout import MAX_REFIT_PAIRS, held_out
from coview.evaluation.outer_folds import MIN_PAIRS
from coview.io.pairing.id_normalization import build_row_keys
from coview.io.pairing.paired_tables import Paired
from coview.workflows.model_inputs import ModelReader


def score_pairs(reader: ModelReader, paired: Paired, new_pairs: bool) -> dict[str, Any]:
    """The model's correlations on the pairs, and held-out ones that no training row inflates, as JSON."""
    model, report = reader.model, reader.report
    allow = reader.options.get_allowed_checks(model)
    dataset = paired.pairs()
    correlations = model.correlations(dataset).tolist()
    overlap = find_train_overlap(model, paired, dataset, new_pairs)
    new_rows = np.flatnonzero(~overlap.row_mask)
    if not overlap.has_overlap:
        metrics = held_out(model, dataset, new_pairs=True, allow=allow).to_dict()
        if not metrics["notes"]:
            metrics["correlations"] = correlations
    elif overlap.unmatched_rows_are_new and len(new_rows) >= MIN_PAIRS:
        report(f"{overlap.row_mask.sum():,} pair(s) are of training rows or subjects; the rest are held out.")
        metrics = held_out(model, paired.take_rows(new_rows).pairs(), new_pairs=True, allow=allow).to_dict()
    else:
        report("The model was fitted on some or all of these rows or subjects: see the held-out values.")
        stored = model.notes_.get("heldout") if overlap.is_training_set else None
        # A model file stores the conclusion without its message.
        if stored and stored.get("conclusion") and stored["conclusion"]["status"] != "associated":
            report(Conclusion(**stored["conclusion"]).message)
        metrics = stored or cross_validate_model(model, dataset, allow, 0, report) or {}
    for note in metrics.get("notes", ()):
        report(note)
    if overlap.has_overlap is None:
        report("The model has no record of its training rows. If none of these is one, add --new-pairs.")
    elif overlap.subject_mask.any() and not overlap.value_mask.any():
        report("Only the IDs match. If these are other subjects with the same IDs, add --new-pairs.")
    return {
        "correlations": correlations,
        "total": sum(correlations),
        "n_pairs": len(paired),
        "seen_in_training": overlap.has_overlap,
        "held_out": None if overlap.has_overlap is None else metrics.get("correlations"),
        "chance": metrics.get("chance"),
    } | {key: metrics[key] for key in ("by_pair", "conclusion") if key in metrics}


def get_subject_names(paired: Paired) -> list[Any]:
    """One series per way of identifying the pairs' subjects: group, ID, and ID without the visit."""
    ids = paired.ids
    return extract_subject_names(None if ids is None else build_row_keys(ids), paired.group_labels)


def find_train_overlap(
    model: Any, paired: Paired, dataset: MultiViewDataset, new_pairs: bool
) -> TrainOverlap:
    """Find the training rows among the pairs. `new_pairs` asserts that there are none."""
    subject_names = () if new_pairs else get_subject_names(paired)
    overlap = detect_train_overlap(model, dict(enumerate(dataset.sources)), subject_names)
    if new_pairs:
        if overlap.value_mask.any():
            raise ValueError("The model was fitted on some of these pairs; leave out --new-pairs.")
        return replace(overlap, unmatched_rows_are_new=True)
    if overlap.has_overlap or len(dataset) != model.n_samples_ or get_method(model).one_sided:
        return overlap
    return (
        replace(overlap, unmatched_rows_are_new=False) if has_training_statistics(model, dataset) else overlap
    )


def cross_validate_model(
    model: Any, dataset: MultiViewDataset, allow: Sequence[str], seed: int, report: Callable[[str], object]
) -> dict[str, Any] | None:
    """The cross-validated metrics of clones of the model, or None if the rows cannot be split."""
    report(f"Cross-validating the model on {min(len(dataset), MAX_REFIT_PAIRS):,} pairs")
    try:
        return held_out(model, dataset, allow=allow, random_state=seed).to_dict()
    except ValueError as error:
        report(f"No pairs could be held out: {error}")
        return None
