"""Lagged copies of a time series as additional columns."""

from dataclasses import dataclass

import numpy as np

from coview.data.dataset import MultiViewDataset
from coview.data.sources import RowIndexer, Schema
from coview.preprocessing.step import RowReader, Step
from coview.runtime.array_api import Array, convert_like, get_namespace
from coview.runtime.parameters import validate_int


def compute_lagged_indices(indices: np.ndarray, lags: np.ndarray, boundaries: np.ndarray) -> np.ndarray:
    """Return the row index at each lag, clipped to the row's sequence, shaped (rows, lags).

    `boundaries` holds the first index of each sequence, followed by the number of rows.
    """
    following = np.searchsorted(boundaries, indices[..., None], side="right")
    return np.clip(indices[..., None] + lags, boundaries[following - 1], boundaries[following] - 1)


@dataclass
class Lags(Step, record="lags", fields="before after step"):
    """Concatenate each row with earlier and later rows of its sequence, earliest first.

    A sequence is padded by repeating its first and last rows. Without `sequences`, the rows of a call are
    one sequence. The concatenated rows are built one block at a time.

    Args:
        before: The number of earlier rows.
        after: The number of later rows.
        step: Keep only the lags that are multiples of this, so that a long window has few columns.
    """

    before: int = 0
    after: int = 0
    step: int = 1
    takes_tensors = True

    def __repr__(self) -> str:
        step = "" if self.step == 1 else f", step={self.step!r}"
        return f"Lags(before={self.before!r}, after={self.after!r}{step})"

    @property
    def lags(self) -> np.ndarray:
        """The row offset of each group of columns; negative for earlier rows."""
        before = validate_int("before", self.before, minimum=0)
        after = validate_int("after", self.after, minimum=0)
        step = validate_int("step", self.step)
        return np.arange(before % step - before, after + 1, step)

    @property
    def reach(self) -> int:
        return int(np.ptp(self.lags))

    def output(self, schema: Schema) -> Schema:
        names = schema.columns and [f"{name}@{lag:+}" for lag in self.lags for name in schema.columns]
        return Schema((len(self.lags) * schema.column_count,), names)

    def make_reader(self, dataset: MultiViewDataset, view: int, *, training: bool = False) -> RowReader:
        source = dataset.sources[view]
        boundaries = dataset.sequence_boundaries
        lags = self.lags

        def read_rows(indexer: RowIndexer) -> np.ndarray:
            indices = np.arange(indexer.start, indexer.stop) if isinstance(indexer, slice) else indexer
            lagged = compute_lagged_indices(indices, lags, boundaries)
            if isinstance(indexer, slice) and lagged.size:
                return source.read_dense(slice(lagged.min(), lagged.max() + 1))[lagged - lagged.min()]
            unique_indices, inverse = np.unique(lagged, return_inverse=True)
            return source.read_dense(unique_indices)[inverse]

        return read_rows

    def apply(self, rows: Array) -> Array:
        """Treat `rows` as one sequence."""
        xp = get_namespace(rows)
        indices = xp.arange(rows.shape[0], device=rows.device)
        lagged = xp.minimum((indices[:, None] + convert_like(self.lags, rows)).clip(0), indices[-1])
        return rows[lagged].reshape(-1, len(self.lags) * rows.shape[1])

    def invert(self, rows: Array) -> Array:
        return rows.reshape(len(rows), len(self.lags), -1)[:, self.before // self.step]
