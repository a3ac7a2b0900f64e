"""The dataset: several views of the same rows, with their per-row metadata."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from coview.data.alignment import align_metadata, is_mudata
from coview.data.blocks import stack_blocks, validate_values
from coview.data.dataframes import to_covariate_table
from coview.data.outcomes import validate_outcome
from coview.data.sources import RowIndexer, RowSource, Schema, to_row_source
from coview.data.splits import encode_groups
from coview.data.torch_dataset import wrap_torch_dataset
from coview.data.validation import align_to_schema, validate_paired_views
from coview.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from coview.runtime.limits import get_block_row_count
from coview.runtime.threads import prefetch_items

# A few copies of a subsample of this many values fit in a laptop's memory.
_MAX_SAMPLE_VALUES = 50_000_000
_MIN_SAMPLE_ROWS = 1000
# A time series is subsampled within this many times the sample's length, which bounds the seasonal search.
_SEGMENT_SPAN_FACTOR = 5
_PER_ROW_FIELDS = (
    "groups",
    "sequences",
    "covariates",
    "outcome",
    "original_indices",
    "embargo_mask",
    "time_indices",
)


def compute_max_sample_rows(widths: Sequence[int]) -> int:
    """The row limit of an in-memory subsample of views with these widths."""
    return max(_MAX_SAMPLE_VALUES // sum(widths), _MIN_SAMPLE_ROWS)


class Views:
    """Two or more views passed as one `y`: `model.fit(X, Views(Y, Z))`.

    It is indexed by rows, so it works with scikit-learn's splitters and searches.
    """

    def __init__(self, *views: Any) -> None:
        self.views = views

    @property
    def shape(self) -> tuple[int, int]:
        return len(to_row_source(self.views[0], 1)), len(self.views)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Views":
        rows = np.atleast_1d(np.arange(len(self))[key[0] if isinstance(key, tuple) else key])
        subsets = [
            data.iloc[rows] if hasattr(data, "iloc") else to_row_source(data, view).select_rows(rows)
            for view, data in enumerate(self.views, 1)
        ]
        return Views(*subsets)


@dataclass(eq=False)
class MultiViewDataset:
    """This process's rows of every view. Estimators and evaluations take it as `X`, with no `y`."""

    sources: list[RowSource]
    processes: ProcessGroup = SINGLE_PROCESS
    #: A label per row; rows that share one stay on one side of every split.
    groups: np.ndarray | None = None
    #: A label per row; consecutive rows that share one are a sequence in time.
    sequences: np.ndarray | None = None
    #: As `to_covariate_table` returns them.
    covariates: np.ndarray | None = None
    #: As `validate_outcome` returns it.
    outcome: np.ndarray | None = None
    #: For a subset: each row's index in the user's data.
    original_indices: np.ndarray | None = None
    #: For a subset: the row count of the user's data.
    original_row_count: int | None = None
    #: If the groups are blocks of consecutive rows: the rows at their ends, which splits exclude.
    embargo_mask: np.ndarray | None = None
    #: If the rows are a time series: each one's time step.
    time_indices: np.ndarray | None = None
    #: A Polars frame of the user's other columns, as text: IDs, dates and labels.
    annotations: Any = None
    #: The views' names in messages.
    view_names: list[str] | None = None
    #: By covariate: values that mean "missing", which a model must also mask in new rows.
    covariate_sentinels: dict[str, list[float]] | None = None

    @classmethod
    def from_inputs(
        cls, X: Any, y: Any = None, groups: Any = None, estimator_name: str = "coview", **metadata: Any
    ) -> Self:
        """Validate and wrap the arguments of `fit`; `metadata` is passed to `with_metadata`."""
        torch_data = sys.modules.get("torch.utils.data")
        if y is not None:
            if isinstance(y, list | tuple) and 1 < len(y) != len(to_row_source(X)) and np.ndim(y[0]) >= 2:
                raise ValueError("For three or more views, pass the further ones as y=coview.Views(Y, Z).")
            dataset = cls(validate_paired_views([X, *(y.views if isinstance(y, Views) else [y])]))
        elif isinstance(X, cls):
            dataset = X
        elif is_mudata(X) and len(X.mod) > 1:
            dataset = cls(validate_paired_views([X] * len(X.mod)), view_names=list(X.mod))
        elif torch_data is not None and isinstance(X, torch_data.Dataset):
            dataset = cls(wrap_torch_dataset(X))
        else:
            raise ValueError(
                f"{estimator_name} requires y to be passed, but the target y is None: y is the second view."
            )
        return dataset.with_metadata(groups, **metadata)

    def with_metadata(
        self, groups: Any = None, sequences: Any = None, covariates: Any = None, outcome: Any = None
    ) -> Self:
        """The same rows with the arguments that are not `None`, aligned by index."""
        arguments: list[tuple[str, Any, Callable[[Any], np.ndarray]]] = [
            ("groups", groups, np.asarray),
            ("sequences", sequences, np.asarray),
            ("covariates", covariates, to_covariate_table),
            ("outcome", outcome, self._validate_outcome),
        ]
        arrays: dict[str, Any] = {}
        for name, values, convert in arguments:
            if values is None:
                continue
            arrays[name] = convert(align_metadata(values, self.index, name))
            if (shape := arrays[name].shape) != (len(self),):
                raise ValueError(
                    f"{name} must hold one entry for each of the {len(self)} rows; got shape {shape}."
                )
        return replace(self, **arrays) if arrays else self

    def __len__(self) -> int:
        return len(self.sources[0])

    @property
    def index(self) -> Any:
        """The views' pandas index or `obs_names`; `None` if they have none, and for a subset."""
        return next((source.index for source in self.sources if source.index is not None), None)

    @property
    def is_subset(self) -> bool:
        """Whether these are some of the user's rows, such as a fold."""
        return self.original_row_count is not None or self.sources[0].is_subset

    @property
    def sequence_boundaries(self) -> np.ndarray:
        """The start of each run of consecutive rows, and the end of the last one."""
        is_break = np.zeros(max(len(self) - 1, 0), bool)
        if self.original_indices is not None:
            is_break |= np.diff(self.original_indices) != 1
        if self.sequences is not None:
            is_break |= self.sequences[1:] != self.sequences[:-1]
        return np.concatenate([[0], np.flatnonzero(is_break) + 1, [len(self)]])

    @cached_property
    def row_counts_by_rank(self) -> list[int]:
        return self.processes.all_gather(len(self))

    @property
    def total_row_count(self) -> int:
        return sum(self.row_counts_by_rank)

    @property
    def row_offset(self) -> int:
        """The global index of this rank's first row."""
        return sum(self.row_counts_by_rank[: self.processes.rank])

    @property
    def column_counts(self) -> list[int]:
        return [source.column_count for source in self.sources]

    @property
    def schemas(self) -> list[Schema]:
        return [source.schema for source in self.sources]

    @property
    def row_indices(self) -> Any:
        """Each row's index in the user's data."""
        return range(len(self)) if self.original_indices is None else self.original_indices

    @cached_property
    def group_ids(self) -> np.ndarray | None:
        """The group of each of all ranks' rows, numbered from 0; `None` without groups."""
        return None if self.groups is None else encode_groups(self._gather_rows(self.groups))

    @cached_property
    def global_embargo_mask(self) -> np.ndarray | None:
        return self._gather_rows(self.embargo_mask)

    @property
    def global_outcome(self) -> np.ndarray | None:
        return self._gather_rows(self.outcome)

    @property
    def group_count(self) -> int:
        """The number of groups; without groups, the number of rows."""
        return self.total_row_count if self.group_ids is None else int(self.group_ids.max(initial=-1)) + 1

    def get_view_name(self, view: int) -> str:
        return self.view_names[view] if self.view_names else f"view {view}"

    def read_rows(self, rows: RowIndexer = slice(None), *, sparse: bool = False) -> list[Any]:
        """The given rows of each view, flat, and dense unless `sparse` is set."""
        return [source.read_block(rows) if sparse else source.read_dense(rows) for source in self.sources]

    def iter_blocks(
        self, size: int | None = None, first: int = 0, last: int | None = None, *, sparse: bool = False
    ) -> Iterator[tuple[slice, list[Any]]]:
        """The slice and the `read_rows` of each block of this rank's rows from `first` up to `last`."""
        size = size or get_block_row_count(sum(self.column_counts))
        last = len(self) if last is None else last
        spans = [slice(start, min(start + size, last)) for start in range(first, last, size)]
        read_span = partial(self.read_rows, sparse=sparse)
        should_prefetch = len(spans) > 1 and not all(source.is_in_memory for source in self.sources)
        return zip(spans, (prefetch_items if should_prefetch else map)(read_span, spans), strict=True)

    def validate_values(self, allow_missing: bool) -> None:
        size = get_block_row_count(sum(source.stored_values_per_row for source in self.sources))
        for span, blocks in self.iter_blocks(size, sparse=True):
            for view, (block, source) in enumerate(zip(blocks, self.sources, strict=True)):
                validate_values(block, view, self.row_indices[span], source.columns, allow_missing)

    def align_to_schemas(self, schemas: Sequence[Schema], estimator_name: str) -> Self:
        """The same rows, with the columns in the order of training."""
        if len(self.sources) != len(schemas):
            raise ValueError(f"The model has {len(schemas)} views, but {len(self.sources)} were given.")
        sources = [
            align_to_schema(source, view, schemas, estimator_name) for view, source in enumerate(self.sources)
        ]
        return replace(self, sources=sources)

    def select_views(self, *views: int) -> Self:
        dataset = replace(self, sources=[self.sources[view] for view in views])
        dataset.row_counts_by_rank = self.row_counts_by_rank
        return dataset

    def select_rows(self, indices: np.ndarray) -> Self:
        """The rows at these global indices; nothing is read."""
        local = self._to_local_indices(indices)
        sources = [source.select_rows(local) for source in self.sources]
        subset = self._build_subset(sources, lambda values: values[local])
        return replace(subset, original_indices=local) if self.original_indices is None else subset

    def drop_rows(self, indices: np.ndarray) -> Self:
        """All rows but those at sorted global indices, without building an index of the remaining ones."""
        local = self._to_local_indices(indices)
        sources = [source.drop_rows(local) for source in self.sources]
        return self._build_subset(sources, partial(np.delete, obj=local))

    def subsample_rows(self, max_rows: int, rng: np.random.Generator | None = None) -> Self:
        """At most `max_rows` rows, in their order."""
        if self.total_row_count <= max_rows:
            return self
        # Random, since a fixed stride could alias a cycle in the rows.
        rng = rng or np.random.default_rng(0)
        return self.select_rows(np.sort(rng.choice(self.total_row_count, max_rows, replace=False)))

    def subsample_segments(self, max_rows: int, rng: np.random.Generator) -> Self:
        """As `subsample_rows`, but sequences are sampled in runs, so that rows keep their neighbors."""
        if self.sequences is None or self.total_row_count <= max_rows:
            return self.subsample_rows(max_rows, rng)
        length = max(max_rows // 25, 1)
        segments = rng.choice(self.total_row_count // length, max_rows // length, replace=False)
        return self.select_rows((np.sort(segments)[:, None] * length + np.arange(length)).ravel())

    def load_subsample(self, max_rows: int, rng: np.random.Generator) -> Self:
        """A subsample in memory, with fewer than `max_rows` rows if they are very wide."""
        widths = [source.stored_values_per_row for source in self.sources]
        max_rows = min(max_rows, compute_max_sample_rows(widths))
        if self.time_indices is None:
            return self.subsample_segments(max_rows, rng).load_rows()
        # Of a long time series, ten segments from its later part, in time order.
        order = np.argsort(self.time_indices)[-_SEGMENT_SPAN_FACTOR * max_rows :]
        parts = np.array_split(order, 10) if len(order) > max_rows else [order]
        segments = [part[: max_rows // len(parts)] for part in parts]
        return self.select_rows(np.concatenate(segments)).load_rows()

    def load_rows(self) -> Self:
        """The same rows in memory."""
        return replace(self, sources=[source.load_rows() for source in self.sources])

    def gather_dataset(self) -> Self:
        """All ranks' rows in memory, as a single-process dataset."""
        if self.processes.world_size == 1:
            return self.load_rows()
        local = replace(self.load_rows(), original_indices=np.asarray(self.row_indices))
        sources = [
            replace(source, values=stack_blocks(self.processes.all_gather(source.values)))
            for source in local.sources
        ]
        fields = {name: self._gather_rows(getattr(local, name)) for name in _PER_ROW_FIELDS}
        return replace(local, sources=sources, processes=SINGLE_PROCESS, annotations=None, **fields)

    def gather_views(self, *, sparse: bool = False) -> list[Any]:
        """`read_rows` of all ranks' rows."""
        parts = self.processes.all_gather(self.read_rows(sparse=sparse))
        return [stack_blocks(blocks) for blocks in zip(*parts, strict=True)]

    def select_columns(self, max_columns: int) -> Self:
        """With only the columns of each sparse view that are most often nonzero, so that it can be dense."""
        sources = list(self.sources)
        for view, source in enumerate(self.sources):
            if source.is_sparse and source.column_count > max_columns:
                (sample,) = self.select_views(view).subsample_rows(500).gather_views(sparse=True)
                nonzero_counts = np.bincount(sample.indices, minlength=source.column_count)
                columns = np.argsort(-nonzero_counts, kind="stable")[:max_columns]
                sources[view] = source.select_columns(np.sort(columns))
        return replace(self, sources=sources)

    def _validate_outcome(self, outcome: Any) -> np.ndarray:
        """Validate all ranks' values together: one rank's may be too few to tell classes from numbers."""
        if self.processes.world_size == 1:
            return validate_outcome(outcome)
        parts = self.processes.all_gather(np.asarray(outcome, object))
        if list(map(len, parts)) != self.row_counts_by_rank:
            raise ValueError("outcome must hold one entry for each of every rank's rows.")
        return validate_outcome(np.concatenate(parts))[self.row_offset : self.row_offset + len(self)]

    def _gather_rows(self, values: np.ndarray | None) -> Any:
        return None if values is None else np.concatenate(self.processes.all_gather(values))

    def _build_subset(self, sources: list[RowSource], select: Callable[[np.ndarray], np.ndarray]) -> Self:
        fields: dict[str, Any] = {
            name: select(values) for name in _PER_ROW_FIELDS if (values := getattr(self, name)) is not None
        }
        sources = [replace(source, is_subset=True) for source in sources]
        row_count = self.original_row_count or self.total_row_count
        return replace(self, sources=sources, original_row_count=row_count, annotations=None, **fields)

    def _to_local_indices(self, indices: np.ndarray) -> np.ndarray:
        local = indices - self.row_offset
        return local[(local >= 0) & (local < len(self))]
