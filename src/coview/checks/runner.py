"""Running the data checks in order, with a note for each finding."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from coview.checks import append_allow_hint, get_check_sample_size, missingness, parse_allowed_checks
from coview.checks.dependence import Grouping, group_by_similarity, group_by_subject, group_by_time
from coview.checks.outliers import OutlierDetector, replace_sparse_views
from coview.checks.row_metadata import get_metadata_columns, is_in_time_order
from coview.checks.sentinel_values import detect_sentinel_values, mask_metadata_sentinels
from coview.checks.shared_columns import find_shared_columns
from coview.data.autocorrelation import group_dependent_rows, has_autocorrelation
from coview.data.dataset import MultiViewDataset
from coview.preprocessing import Blank, Step
from coview.preprocessing.covariates import find_unadjustable_rows
from coview.preprocessing.step import apply_steps, parse_preprocess
from coview.runtime.limits import MIN_GROUP_SIZE
from coview.runtime.parameters import is_auto


@dataclass
class DataChecks:
    """A dataset, and what the checks found in it.

    Attributes:
        dataset: All rows, with the groups or blocks that their dependence requires.
        allow: The names of the disabled checks.
        sample: A cleaned in-memory sample for evaluation, after `steps`.
        steps: Per view, the steps that a model of all rows must start with.
        notes: A sentence per finding. None quotes an ID or one row's value, so a model file may store them.
        dependence: "series" or "replicates" if allowing that check would evaluate the rows as independent.
    """

    dataset: MultiViewDataset
    allow: Collection[str]
    sample: MultiViewDataset = field(init=False)
    steps: list[list[Step]] = field(init=False)
    notes: list[str] = field(default_factory=list)
    dependence: str | None = None
    _row_notes: list[str] = field(default_factory=list)
    _outlier_detector: OutlierDetector | None = None
    _has_correlated_missingness: bool = False
    _needs_hot_deck: bool = False

    @classmethod
    def from_dataset(
        cls,
        dataset: MultiViewDataset,
        max_rows: int,
        rng: np.random.Generator,
        params: dict[str, Any],
        allow: Collection[str] | str = (),
    ) -> Self:
        """Check the dataset for an estimator with `params`, and draw a sample of at most `max_rows`."""
        self = cls(replace(dataset, original_indices=None), parse_allowed_checks(allow))
        self.steps = [[] for _ in dataset.sources]
        chains = parse_preprocess(params.get("preprocess"), len(dataset.sources))
        if "codes" not in self.allow:
            self.dataset, notes = mask_metadata_sentinels(self.dataset)
            self._add_notes("codes", *notes)
        self._group_rows(
            max((step.reach for chain in chains for step in chain if not is_auto(step)), default=0)
        )
        self.sample = self.dataset.load_subsample(max_rows, rng)
        self.sample.validate_values(params.get("missing", "error") != "error")
        self._mask_values(params.get("confounds"))
        self._clean_sample(chains)
        if self.dataset.groups is None and "replicates" not in self.allow:
            self._group_replicates()
        return self

    def get_training_dataset(self) -> MultiViewDataset:
        """The rows to fit a model on, before its `steps`. `notes` then cover all rows, not the sample."""
        dataset, is_kept, row_notes = self._clean_rows(self.dataset, self.steps)
        if row_notes:
            self.notes = [note for note in self.notes if note not in self._row_notes] + row_notes
            self._row_notes = row_notes
        if self._needs_hot_deck:
            dataset = missingness.impute_hot_deck(apply_steps(dataset, self.steps), self.sample)
        return dataset if is_kept.all() else dataset.select_rows(np.flatnonzero(is_kept))

    def build_preprocess_param(self, chains: list[list[Step]]) -> Any:
        """An estimator's `preprocess`: per view, the `steps` and then its chain."""
        combined = [steps + chain for steps, chain in zip(self.steps, chains, strict=True)]
        return combined if any(combined) else None

    def _add_notes(self, check_name: str, *messages: str) -> None:
        self.notes += [append_allow_hint(message, check_name) for message in messages]

    def _accept_grouping(self, check_name: str, grouping: Grouping | None) -> None:
        if grouping is not None:
            self.dataset, self.dependence = grouping.dataset, check_name
            self._add_notes(check_name, grouping.note)

    def _group_rows(self, lag_window: int) -> None:
        """Group by declared sequences or lags, or else by inferred subjects or autocorrelation."""
        dataset = self.dataset
        is_sequence = dataset.sequences is not None or lag_window > 0
        if not is_sequence and dataset.groups is None:
            for check_name, find_groups in (("replicates", group_by_subject), ("series", group_by_time)):
                if self.dependence is None and check_name not in self.allow:
                    self._accept_grouping(check_name, find_groups(dataset))
            # A time column declares a sequence, which permits lags.
            if self.dependence != "replicates" and "series" not in self.allow:
                is_sequence = is_in_time_order(get_metadata_columns(dataset)) and has_autocorrelation(dataset)
        if not is_sequence:
            return
        sequences = np.zeros(len(dataset), np.int8) if dataset.sequences is None else dataset.sequences
        self.dataset = group_dependent_rows(replace(self.dataset, sequences=sequences), lag_window)
        if "series" in self.allow:
            self.dataset = replace(self.dataset, time_indices=None)
        elif self.dataset.time_indices is not None:
            self.dependence = "series"

    def _group_replicates(self) -> None:
        if grouping := group_by_similarity(self.sample):
            self.sample = grouping.dataset
            # Each row outside the sample is a group by itself.
            groups = len(self.sample) + np.arange(len(self.dataset))
            groups[self.sample.row_indices] = np.asarray(self.sample.groups)
            self._accept_grouping("replicates", Grouping(replace(self.dataset, groups=groups), grouping.note))

    def _mask_values(self, confounds: Any) -> None:
        """Add the steps that mask sentinel values and duplicate columns."""
        probe = self.sample.subsample_rows(get_check_sample_size(self.dataset.column_counts))
        for view, table in enumerate(() if "codes" in self.allow else probe.read_rows()):
            if steps := detect_sentinel_values(table):
                self.steps[view] += steps
                values = " and ".join(f"{step.value:g}" for step in steps)
                self._add_notes(
                    "codes", f"In {probe.get_view_name(view)}, {values} is read as a missing value."
                )
        if "shared-columns" not in self.allow:
            duplicates, notes = find_shared_columns(apply_steps(probe, self.steps), confounds)
            self.notes += notes
            for view, columns in enumerate(duplicates):
                self.steps[view] += [Blank(None, columns)] if columns else []
        if any(self.steps):
            self.sample = apply_steps(self.sample, self.steps).load_rows()

    def _clean_sample(self, chains: list[list[Any]]) -> None:
        if "wild-rows" not in self.allow:
            self._outlier_detector = OutlierDetector(self.sample, chains)
        fractions = self._compute_missing_fractions(self.sample)
        # A row that lacks only some of the views is unpaired, not imputed.
        is_complete = (fractions < 1).all(axis=0)
        is_imputed = is_complete | (fractions == 1).all(axis=0)
        self._has_correlated_missingness = (
            "shared-gaps" not in self.allow
            and missingness.is_missingness_correlated(fractions[:, is_imputed])
        )
        sample, is_kept, self._row_notes = self._clean_rows(self.sample, [])
        self.notes += self._row_notes
        # A pattern that is known to exist needs less evidence.
        if self._has_correlated_missingness and missingness.is_missingness_correlated(
            fractions[:, is_imputed & is_kept], min_z_score=1
        ):
            self._needs_hot_deck = True
            sample = missingness.impute_hot_deck(sample, sample)
            message = "Values are missing in the same rows of two views: they are imputed from random rows."
            self._add_notes("shared-gaps", message)
        if 4 * is_complete.sum() > len(sample):
            is_kept &= is_complete
        sample = sample if is_kept.all() else sample.select_rows(np.flatnonzero(is_kept))
        if sample is not self.sample:
            self.sample = sample.load_rows()

    def _clean_rows(
        self, dataset: MultiViewDataset, steps: list[list[Step]]
    ) -> tuple[MultiViewDataset, np.ndarray, list[str]]:
        """The clipped dataset, a mask of the rows to keep, and notes. `steps` mask its sentinels."""
        masked = apply_steps(dataset, steps)
        is_kept = ~find_unadjustable_rows(dataset)
        notes = []
        if not is_kept.all():
            finding = f"{np.sum(~is_kept):,} row(s) whose covariates are missing or unique"
            if is_kept.sum() < MIN_GROUP_SIZE:
                raise ValueError(f"Too few rows remain without the {finding}. Impute or drop a covariate.")
            notes.append(f"Excluded {finding}.")
        if self._has_correlated_missingness:
            is_excluded = missingness.find_mostly_missing_rows(self._compute_missing_fractions(masked))
            if 0 < is_excluded.mean() <= 0.5:
                is_kept &= ~is_excluded
                message = f"Excluded {is_excluded.sum():,} row(s) in which two views are mostly missing."
                notes.append(append_allow_hint(message, "shared-gaps"))
        if self._outlier_detector is not None:
            dataset, excluded_rows, messages = self._outlier_detector.clean_dataset(dataset, masked)
            is_kept[excluded_rows] = False
            notes += [append_allow_hint(message, "wild-rows") for message in messages]
        return dataset, is_kept, notes

    def _compute_missing_fractions(self, dataset: MultiViewDataset) -> np.ndarray:
        tables = replace_sparse_views(self.sample, self.sample).read_rows()
        return missingness.compute_missing_fractions(replace_sparse_views(dataset, self.sample), tables)
