"""The base class of preprocessing steps, and functions that fit and apply sequences of steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from coview.data.blocks import Block, get_observed_row_mask, to_dense, validate_values
from coview.data.dataset import MultiViewDataset
from coview.data.sources import LazyArray, RowIndexer, RowSource, Schema
from coview.runtime.array_api import Array, is_tensor
from coview.runtime.array_ops import call_on_host
from coview.runtime.parameters import is_auto
from coview.serialization.records import Serializable

#: Returns the rows at a slice or an array of indices.
RowReader = Callable[[RowIndexer], Block]
#: A sample for fitting a step has at most this many stored values, unless that leaves too few rows.
MAX_SAMPLE_VALUES = 20_000_000
_MIN_SAMPLE_ROWS = 200
#: Quantiles and factors are not estimated from fewer rows.
MIN_ROWS_TO_ESTIMATE = 20


class NotInvertibleError(ValueError):
    """A view cannot be predicted because one of its steps has no inverse."""


class Step(Serializable):
    """A preprocessing transform between a view's raw rows and its feature map.

    Write a step as a dataclass, `class Power(Step, record="power", fields="exponent")`, with `apply` and
    any other method whose default does not suit it. A missing value (NaN) must stay NaN.
    """

    #: Whether `apply` accepts SciPy CSR blocks. Otherwise they are converted to dense arrays.
    takes_sparse: ClassVar[bool] = False
    #: Whether `apply` and `invert` use the array API, and so accept PyTorch tensors. Otherwise the step
    #: receives NumPy arrays on every device, and cannot be exported to ONNX.
    takes_tensors: ClassVar[bool] = False
    #: Whether the input can be rounded to float32 without loss of accuracy.
    suits_float32: ClassVar[bool] = True
    #: Whether the output columns share one unit, so that `Reduce` need not standardize them.
    one_unit: ClassVar[bool] = False
    #: Whether the relative scales of the output columns are meaningful, and must not be standardized.
    sets_scale: ClassVar[bool] = False

    @property
    def reach(self) -> int:
        """The largest distance between two rows whose outputs depend on a common input row."""
        return 0

    def fit(self, dataset: MultiViewDataset, view: int) -> Self:
        """Return a copy fitted on the training rows, which have been through the earlier steps."""
        return self

    def output(self, schema: Schema) -> Schema:
        """Return the shape and column names of the fitted step's output."""
        return schema

    def apply(self, rows: Array) -> Array:
        """Transform a 2-D block of rows without modifying it. ONNX export traces this method."""
        raise NotImplementedError

    def invert(self, rows: Array) -> Array:
        """Map predictions of the step's output back to the units of its input; `predict` needs this."""
        raise NotInvertibleError(
            f"The step {type(self).__name__} has no inverse, so its view cannot be predicted."
        )

    def undo(self, rows: Array, covariates: np.ndarray | None) -> Array:
        """Like `invert`, for a step that needs the covariates of `rows`."""
        return self.invert(rows)

    def make_reader(
        self, dataset: MultiViewDataset, view: int, *, training: bool = False
    ) -> RowReader | np.ndarray:
        """Return a function from row indices to output rows, or an array of all output rows.

        Override it if the output depends on other rows, sequences or covariates. It runs on the CPU.
        `training` is true for the dataset that the step has just been fitted on.
        """
        source = dataset.sources[view]
        return lambda indices: self(source.read_block(indices))

    @property
    def _runs_on_device(self) -> bool:
        """Whether inference can call the step on a block that has already been uploaded."""
        return self.takes_tensors and type(self).make_reader is Step.make_reader

    def __call__(self, rows: Array, dtype: type = np.float64) -> Array:
        if is_tensor(rows) and not self.takes_tensors:
            return call_on_host(self.apply, rows)
        return self.apply(rows if self.takes_sparse else to_dense(rows))


def parse_preprocess(preprocess: Any, n_views: int) -> list[list[Any]]:
    """Normalize an estimator's `preprocess` to one list per view, of steps and "auto"."""
    entries = preprocess if isinstance(preprocess, list | tuple) else [preprocess] * n_views
    chains = []
    for entry in entries:
        if isinstance(entry, list | tuple):
            chains.append(list(entry))
        else:
            chains.append([] if entry is None else [entry])
    steps = [step for chain in chains for step in chain if not is_auto(step)]
    if len(chains) != n_views or not all(isinstance(step, Step) for step in steps):
        raise ValueError(
            f"preprocess must be None, 'auto', a step, or for each of the {n_views} views one of those or a "
            f"list of steps; got {preprocess!r}."
        )
    return chains


def fit_steps(
    dataset: MultiViewDataset, chains: Sequence[Sequence[Step]]
) -> tuple[list[list[Step]], MultiViewDataset]:
    """Fit each view's steps, and return them with the transformed training dataset."""
    fitted: list[list[Step]] = [[] for _ in chains]
    pending = [list(chain) for chain in chains]
    while any(pending):
        # A step that sets the scale may read the other views, so their earlier steps are fitted first.
        views = [view for view, steps in enumerate(pending) if steps]
        ready_views = [view for view in views if not pending[view][0].sets_scale] or views
        sources = list(dataset.sources)
        for view in ready_views:
            step = pending[view].pop(0).fit(dataset, view)
            fitted[view].append(step)
            sources[view] = apply_step(step, dataset, view, training=True)
        dataset = replace(dataset, sources=sources)
    return fitted, dataset


def apply_step(step: Step, dataset: MultiViewDataset, view: int, *, training: bool = False) -> RowSource:
    """Return one view after a fitted step. Rows are transformed when they are read."""
    if hasattr(step, "over"):
        # Ignoring the hook would silently give different results.
        raise TypeError(f"{type(step).__name__}.over is not a hook of Step; override make_reader instead.")
    source = dataset.sources[view]
    schema = step.output(source.schema)
    values: Any = step.make_reader(dataset, view, training=training)
    if callable(values):
        values = LazyArray((len(source), *schema.shape), source.dtype, values)
    labels = source.category_labels if schema == source.schema else None
    steps = (*source.steps, step)
    return RowSource(values, schema.columns, category_labels=labels, steps=steps, is_subset=source.is_subset)


def apply_steps(dataset: MultiViewDataset, chains: Sequence[Sequence[Step]]) -> MultiViewDataset:
    """Return the dataset after each view's fitted steps. Rows are transformed when they are read."""
    for view, chain in enumerate(chains):
        for step in chain:
            sources = list(dataset.sources)
            sources[view] = apply_step(step, dataset, view)
            dataset = replace(dataset, sources=sources)
    return dataset


def split_steps_by_device(steps: list[Step], device: str) -> tuple[list[Step], list[Step]]:
    """Return the steps that run on the host, and the later ones that run after a block's upload."""
    index = len(steps)
    while device != "cpu" and index and steps[index - 1]._runs_on_device:
        index -= 1
    return steps[:index], steps[index:]


def with_lazy_validation(
    dataset: MultiViewDataset, allow_missing: bool, first_view: int = 0, allow_absent: bool = False
) -> MultiViewDataset:
    """Return a dataset that validates values as they are read, which saves a pass over the rows.

    `allow_absent` accepts rows that are entirely NaN. Error messages number the views from `first_view`.
    """

    def wrap_source(view: int, source: RowSource) -> RowSource:
        def read_rows(indices: RowIndexer) -> Block:
            block = checked = source.read_block(indices)
            row_numbers: Any = indices
            if dataset.original_indices is not None:
                row_numbers = dataset.original_indices[indices]
            elif isinstance(indices, slice):
                row_numbers = range(indices.start, indices.stop)
            if allow_absent and not (observed := get_observed_row_mask(block)).all():
                checked = block[observed]
                row_numbers = np.asarray(row_numbers)[observed]
            validate_values(
                checked, view, row_numbers, source.columns, allow_missing or source.allows_missing_columns
            )
            return block

        values = LazyArray((len(source), *source.schema.shape), source.dtype, read_rows)
        return RowSource(
            values,
            source.columns,
            category_labels=source.category_labels,
            steps=source.steps,
            is_subset=source.is_subset,
        )

    sources = [wrap_source(view, source) for view, source in enumerate(dataset.sources, first_view)]
    return replace(dataset, sources=sources)


def sample_view_rows(dataset: MultiViewDataset, view: int, max_rows: int = 5000) -> Any:
    """Return a sample of one view's rows, sparse if the view is, and identical on all ranks."""
    values_per_row = max(dataset.processes.all_gather(dataset.sources[view].stored_values_per_row))
    row_count = max(min(max_rows, MAX_SAMPLE_VALUES // values_per_row), _MIN_SAMPLE_ROWS)
    return dataset.select_views(view).subsample_rows(row_count).gather_views(sparse=True)[0]
