"""A benchmark of every method and two baselines on the same splits of any paired data."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import permutations
from numbers import Integral
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.decomposition import PCA
from sklearn.utils import check_scalar
from sklearn.utils.parallel import Parallel, delayed

from coview.checks.runner import DataChecks
from coview.data.dataset import MultiViewDataset, Views, compute_max_sample_rows
from coview.data.splits import split_holdout
from coview.data.standardization import standardize_columns
from coview.estimators import METHODS, make_model
from coview.estimators.base import FitOptions
from coview.evaluation.heldout_result import HeldOutResult
from coview.evaluation.labels import validate_labels
from coview.evaluation.model_selector import ProgressCallback, filter_supported_params
from coview.evaluation.model_utils import compute_paired_scores, fit_clone, with_imputation
from coview.evaluation.probes import check_classes, clustering, svm_error
from coview.evaluation.retrieval import recall_at_k
from coview.preprocessing.step import apply_steps
from coview.runtime.device import resolve_device
from coview.runtime.parameters import UpperBound
from coview.runtime.threads import get_blas_thread_count

BASELINE_METHODS = ("raw", "pca")
_MAX_PAIRS = 30_000
_MIN_PAIRS, _MIN_GROUPS = 25, 3
_DEFAULT_COMPONENTS = 10
_ROWS_PER_COMPONENT = 25
# The SVM's cost on the raw input grows with rows times columns; every method gets the same rows.
_MAX_PROBE_ELEMENTS, _MIN_PROBE_ROWS = 2_000_000, 2000
# Networks on wider input already use several cores.
_MAX_PARALLEL_COLUMNS = 500
_MIN_PARALLEL_ROWS, _MIN_PARALLEL_NETWORKS = 1000, 3
_BASELINE_NOTES = {
    "raw": "view 0 as it is, scaled",
    "pca": "view 0's principal components; paired with the other views' by linear CCA",
}
_SINGLE_ENCODER_NOTE = "no encoder for view 1: correlation and matching are of its prediction of view 1"
_NON_CANONICAL_NOTE = "correlation and matching after a linear CCA, so that repeated components count once"


@dataclass(frozen=True)
class ComparisonRow:
    """One method's metrics on the test rows. Rates are between 0 and 1; None means not applicable.

    Attributes:
        method: "raw", "pca" or a name from `coview.estimators.METHODS`.
        seconds: The time to fit.
        correlation: The sum of the held-out correlations.
        chance: The 95th percentile of that sum under the permutation null.
        matching: Recall@1 of cross-view retrieval.
        svm_error: The error of a linear SVM on view 0's features.
        clustering_accuracy: The accuracy of spectral clustering of view 0's features against the labels.
        nmi: The normalized mutual information of those clusters and the labels.
        note: How the row differs from the others, or why it is empty.
    """

    method: str
    seconds: float | None = None
    correlation: float | None = None
    chance: float | None = None
    matching: float | None = None
    svm_error: float | None = None
    clustering_accuracy: float | None = None
    nmi: float | None = None
    note: str = ""


@dataclass(frozen=True)
class ComparisonResult:
    """A row per method, the sizes of the shared splits, and the recall@1 of random guessing."""

    rows: tuple[ComparisonRow, ...]
    n_components: int
    n_train: int
    n_tune: int
    n_test: int
    chance_matching: float
    #: Messages from the data checks and the preprocessing search.
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The table, ready for JSON."""
        return asdict(self) | {"rows": [asdict(row) for row in self.rows], "notes": list(self.notes)}


def compare(
    X: Any,
    y: Any = None,
    *,
    n_components: int | None = None,
    methods: Sequence[str] | None = None,
    labels: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    sequences: ArrayLike | None = None,
    covariates: Any = None,
    allow: Collection[str] = (),
    params: Mapping[str, Any] | None = None,
    random_state: int | None = 0,
    progress: ProgressCallback | None = None,
    n_jobs: int | None = None,
) -> ComparisonResult:
    """Fit and score every method on the same train/test split of a sample of at most 30,000 rows.

    A fifth of the rows are the test rows. With labels, another fifth tunes the SVM and the clustering.

    Args:
        X: View 0, whose features are evaluated against the labels.
        y: View 1, or `coview.Views` of the other views.
        n_components: The same for every method; by default 10, or as many as the data allow.
        methods: Any of "raw", "pca" and the names in `coview.estimators.METHODS`; by default all.
        labels: A class per row, or None, NaN or "" where it is unknown. No model and no split sees them.
        groups: A label per row. A group stays on one side of every split.
        sequences: As in an estimator's `fit`.
        covariates: As in an estimator's `fit`.
        allow: As in `held_out`.
        params: Estimator parameters; each goes to the methods that have it. `preprocess` also
            applies to the baselines.
        random_state: Seeds the splits and the models.
        progress: Called with a line of text before each method.
        n_jobs: The number of worker processes. By default, one per core where that is faster.
    """
    params = {"random_state": random_state, **(params or {})}
    n_components = params.pop("n_components", n_components)
    methods = _validate_methods(methods, params)
    dataset = MultiViewDataset.from_inputs(X, y, groups, sequences=sequences, covariates=covariates)
    rng = np.random.default_rng(random_state)
    classes = None if labels is None else validate_labels(labels, len(dataset), dataset.index)
    checks = DataChecks.from_dataset(dataset, _MAX_PAIRS, rng, params, allow)
    preprocessing = {"preprocess": params.pop("preprocess", None), "missing": params.get("missing", "mean")}
    splits, step_notes = _preprocess_splits(
        _split_dataset(checks.sample, classes is not None, rng), preprocessing, n_components
    )
    probe = None if classes is None else _LabelProbe.from_splits(splits, classes, rng)
    if n_components is None:
        n_components = _get_default_n_components(splits[0], params)
    check_scalar(n_components, "n_components", Integral, min_val=1)

    jobs = (
        delayed(_evaluate_method)(method, splits, probe, n_components, params, random_state)
        for method in methods
    )
    n_jobs = _choose_n_jobs(methods, splits[0], params) if n_jobs is None else n_jobs
    # max_nbytes=None disables memory mapping, which would write the user's rows to temporary files.
    results = Parallel(n_jobs, return_as="generator", batch_size=1, max_nbytes=None)(jobs)
    rows = []
    for method in methods:
        if progress:
            progress(f"Fitting {method}")
        rows.append(next(results))
    next(results, None)
    n_tune = 0 if probe is None else len(splits[1])
    n_test = len(splits[-1])
    notes = (*checks.notes, *step_notes)
    return ComparisonResult(tuple(rows), n_components, len(splits[0]), n_tune, n_test, 1 / n_test, notes)


@dataclass(frozen=True)
class _LabelProbe:
    """Per split, the indices of the labeled rows and their labels."""

    row_indices: list[np.ndarray]
    labels: list[np.ndarray]

    @classmethod
    def from_splits(
        cls, splits: list[MultiViewDataset], labels: np.ma.MaskedArray, rng: np.random.Generator
    ) -> "_LabelProbe":
        limit = max(_MAX_PROBE_ELEMENTS // splits[0].column_counts[0], _MIN_PROBE_ROWS)
        row_indices = [
            rng.permutation(np.flatnonzero(~np.ma.getmaskarray(labels)[split.row_indices]))[:limit]
            for split in splits
        ]
        split_labels = [
            labels.data[split.row_indices[rows]] for split, rows in zip(splits, row_indices, strict=True)
        ]
        check_classes(labels.compressed())
        if min(len(np.unique(values)) for values in split_labels) < 2:
            raise ValueError("The training, tuning and test rows must each have labels of 2 or more classes.")
        return cls(row_indices, split_labels)

    def add_metrics(self, row: ComparisonRow, features: list[np.ndarray], seed: int | None) -> ComparisonRow:
        train, tune, test = (
            (values[rows], labels)
            for values, rows, labels in zip(features, self.row_indices, self.labels, strict=True)
        )
        clusters = clustering(*test, tune=tune, random_state=seed)
        error = svm_error(train, tune, test).error
        return replace(row, svm_error=error, clustering_accuracy=clusters.accuracy, nmi=clusters.nmi)


def _validate_methods(methods: Sequence[str] | None, params: dict[str, Any]) -> list[str]:
    available = [*BASELINE_METHODS, *METHODS]
    selected = available if methods is None else list(dict.fromkeys(methods))
    if not selected or set(selected) - set(available):
        raise ValueError(f"methods must be some of {', '.join(available)}; got {methods!r}.")
    estimators = ["cca", *(method for method in selected if method in METHODS)]
    if unused := set(params).difference(*(filter_supported_params(method, params) for method in estimators)):
        names = ", ".join(sorted(unused))
        raise ValueError(f"None of the methods takes {names}; check the parameters' names.")
    return selected


def _split_dataset(
    dataset: MultiViewDataset, with_tuning: bool, rng: np.random.Generator
) -> list[MultiViewDataset]:
    if len(dataset) < _MIN_PAIRS or dataset.group_count < _MIN_GROUPS:
        size = f"{len(dataset)} pairs" if len(dataset) < _MIN_PAIRS else f"{dataset.group_count} groups"
        raise ValueError(f"A comparison needs {_MIN_PAIRS} pairs in {_MIN_GROUPS} groups; there are {size}.")
    if dataset.time_indices is not None and dataset.embargo_mask is not None:
        # A time series is split chronologically, so that each split's rows are consecutive.
        boundaries = [len(dataset) * fifths // 5 for fifths in ((3, 4) if with_tuning else (4,))]
        embargo = int(np.count_nonzero(dataset.embargo_mask)) // dataset.group_count
        starts = [0, *(boundary + embargo for boundary in boundaries)]
        bounds = zip(starts, [*boundaries, len(dataset)], strict=True)
        return [dataset.select_rows(np.arange(start, stop)) for start, stop in bounds]
    train, test = map(dataset.select_rows, split_holdout(len(dataset), 1 / 5, rng, dataset.group_ids))
    if not with_tuning:
        return [train, test]
    return [*map(train.select_rows, split_holdout(len(train), 1 / 4, rng, train.group_ids)), test]


def _preprocess_splits(
    splits: list[MultiViewDataset], params: dict[str, Any], n_components: int | None
) -> tuple[list[MultiViewDataset], list[str]]:
    """Select and fit the steps on the training split. Return the transformed splits, and notes."""
    model = with_imputation(
        make_model("cca", n_components=UpperBound(n_components or _DEFAULT_COMPONENTS), **params)
    )
    folds = model._split_rows(splits[0], FitOptions(is_checked=True, is_scoring_only=True))
    context = folds.full_context
    splits = [context.dataset, *(apply_steps(split, context.input_steps) for split in splits[1:])]
    # The baselines and the probes need the rows as dense arrays in memory.
    fraction = compute_max_sample_rows(context.dataset.column_counts) / sum(map(len, splits))
    rng = np.random.default_rng(0)
    splits = [split.subsample_segments(int(fraction * len(split)), rng).load_rows() for split in splits]
    return [replace(split, covariates=None) for split in splits], folds.notes


def _get_default_n_components(train: MultiViewDataset, params: dict[str, Any]) -> int:
    """The default, limited by the row count and by the views' ranks, which a linear fit determines."""
    max_components = min(_DEFAULT_COMPONENTS, max(2, len(train) // _ROWS_PER_COMPONENT), *train.column_counts)
    return int(_fit_linear_cca(train, max_components, filter_supported_params("cca", params)).n_components_)


def _fit_linear_cca(dataset: MultiViewDataset, max_components: int, params: dict[str, Any]) -> Any:
    return fit_clone(make_model("cca", n_components=UpperBound(max_components), **params), dataset, 0)


def _choose_n_jobs(methods: list[str], train: MultiViewDataset, params: dict[str, Any]) -> int:
    """Small networks are bound by the GIL, so they gain from processes, which take seconds to start."""
    entries = [METHODS[method] for method in methods if method in METHODS]
    network_count = sum(entry.deep for entry in entries)
    is_parallel = (
        network_count >= _MIN_PARALLEL_NETWORKS
        and len(train) >= _MIN_PARALLEL_ROWS
        and sum(train.column_counts) <= _MAX_PARALLEL_COLUMNS
        and all(source.is_in_memory for source in train.sources)
        # A worker process would not have the methods that the user has registered.
        and all(entry.home.startswith("coview.") for entry in entries)
        and resolve_device(params.get("device", "auto")) == "cpu"
    )
    return min(get_blas_thread_count(), network_count + 1) if is_parallel else 1


def _evaluate_method(
    method: str,
    splits: list[MultiViewDataset],
    probe: _LabelProbe | None,
    n_components: int,
    params: dict[str, Any],
    seed: int | None,
) -> ComparisonRow:
    try:
        row, features = _fit_and_score(method, splits, n_components, params, seed)
    except ValueError as error:
        return ComparisonRow(method, note=f"failed: {error}")
    return row if probe is None else probe.add_metrics(row, features, seed)


def _fit_and_score(
    method: str, splits: list[MultiViewDataset], n_components: int, params: dict[str, Any], seed: int | None
) -> tuple[ComparisonRow, list[np.ndarray]]:
    """Return one method's row without the label metrics, and view 0's features of each split."""
    if method == "raw":
        return ComparisonRow(method, note=_BASELINE_NOTES[method]), _standardize_splits(splits, 0)
    note = _BASELINE_NOTES.get(method, "")
    if method == "pca":
        start = perf_counter()
        by_view = [
            _compute_pca_features(_standardize_splits(splits, view), n_components, seed)
            for view in range(len(splits[0].sources))
        ]
        seconds = perf_counter() - start
        features = by_view[0]
        train, test = ([view[split] for view in by_view] for split in (0, -1))
        scores = _project_to_canonical_basis(train, test, n_components)
    else:
        model = make_model(method, n_components=n_components, **filter_supported_params(method, params))
        start = perf_counter()
        model = fit_clone(model, splits[0], seed or 0)
        seconds = perf_counter() - start
        features = [np.nan_to_num(model.transform(split.sources[0])) for split in splits]
        scores = list(map(np.nan_to_num, compute_paired_scores(model, splits[-1])))
        if METHODS[method].one_sided:
            note = _SINGLE_ENCODER_NOTE
        elif not METHODS[method].canonical:
            note = _NON_CANONICAL_NOTE
            scores = _project_to_canonical_basis(
                compute_paired_scores(model, splits[0]), scores, n_components
            )
    heldout = HeldOutResult.from_scores(splits[-1], scores, len(splits[0]), seed or 0)
    matching = float(np.mean([recall_at_k(*views, ks=[1])[1] for views in permutations(heldout.scores, 2)]))
    return ComparisonRow(method, seconds, heldout.total, heldout.chance_total, matching, note=note), features


def _standardize_splits(splits: list[MultiViewDataset], view: int) -> list[np.ndarray]:
    tables = [split.sources[view].read_dense() for split in splits]
    return [standardize_columns(table, tables[0]) for table in tables]


def _compute_pca_features(tables: list[np.ndarray], n_components: int, seed: int | None) -> list[np.ndarray]:
    pca = PCA(min(n_components, *tables[0].shape), random_state=seed).fit(tables[0])
    return [np.asarray(pca.transform(table)) for table in tables]


def _project_to_canonical_basis(
    train: list[np.ndarray], test: list[np.ndarray], n_components: int
) -> list[np.ndarray]:
    """Project the test embeddings onto the canonical basis of the training embeddings."""
    model = _fit_linear_cca(MultiViewDataset.from_inputs(train[0], Views(*train[1:])), n_components, {})
    return [np.asarray(model.transform(embedding, view=view)) for view, embedding in enumerate(test)]
