"""Loadings and weights of the input columns."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from coview.data.sources import Schema
from coview.estimators.fitted_attributes import FittedAttributesMixin
from coview.preprocessing import Adjust, Reduce

if TYPE_CHECKING:
    import polars as pl


class NamedColumns(NamedTuple):
    """A view's last interpretable columns: those after its input steps, but before any `Reduce`."""

    names: list[str]
    #: The number of input steps that produce these columns.
    n_steps: int
    reduction: Reduce | None


class LoadingsMixin(FittedAttributesMixin):
    """Loadings and weights of the columns, as they are before any `Reduce`."""

    def named_columns(self, view: int = 0) -> NamedColumns:
        """The columns that `column_loadings` describes."""
        pipeline = self.fitted_.views[view]
        steps = [step for step in pipeline.input_steps if not isinstance(step, Adjust)]
        reduction = steps.pop() if steps and isinstance(steps[-1], Reduce) else None
        schema = Schema(pipeline.shape, pipeline.columns)
        for step in steps:
            schema = step.output(schema)
        names = schema.columns or [f"column_{number}" for number in range(1, schema.column_count + 1)]
        return NamedColumns(list(names), len(steps), reduction)  # type: ignore[arg-type]

    def column_loadings(self, view: int = 0, of: int | None = None) -> np.ndarray:
        """(columns, components): the correlation of each of a view's columns with each component.

        Args:
            view: The view of the columns.
            of: The view of the components; by default `view`, if it has an encoder. Another view gives
                cross-loadings.
        """
        if of is None:
            of = view if view in self.encoded_views_ else 0
        statistics = self.fitted_.covariances[of]
        component_stds = np.sqrt(statistics.component_moments.compute_covariance(0, 0).diagonal().clip(1e-24))
        covariances = statistics.covariances[view] / component_stds[:, None]
        reduction = self.named_columns(view).reduction
        if reduction is not None:
            column_stds = reduction.column_stds
        else:
            column_stds = self.fitted_.column_stds[view] if self.fitted_.column_stds else np.empty(0)
        if not len(column_stds):
            raise ValueError("The model file's format is too old to hold loadings. Fit the model again.")
        if reduction is not None:
            factor = self.fitted_.views[view].scaler.scale_factor
            covariances = covariances / np.where(factor > 0, factor, np.inf) @ reduction.inverse_weights
        return (covariances / np.where(column_stds > 0, column_stds, np.inf)).T.clip(-1, 1)

    def column_weights(self, view: int = 0) -> np.ndarray | None:
        """(columns, components): the coefficients of the centered columns; None if the model is nonlinear."""
        if (weights := getattr(self, "weights_", None)) is None:
            return None
        reduction = self.named_columns(view).reduction
        return weights[view] if reduction is None else reduction.weights @ weights[view]

    @property
    def variance_explained_(self) -> np.ndarray:
        """(views, components): the mean fraction of a column's variance that each component explains."""
        squares = [self.column_loadings(view) ** 2 for view in range(self.n_views_)]
        return np.array([square.sum(axis=0) / max(square.any(axis=1).sum(), 1) for square in squares])

    def weights_table(self, stability: Any = None) -> "pl.DataFrame":
        """A Polars frame of "view", "column", "component" (from 1), "weight" and "loading".

        Within a view and a component, columns are sorted by absolute loading, those with a nonzero weight
        first. Only `LinearCCA` has weights. A result of `coview.evaluation.stability.stability` adds the
        columns "frequency" and "stable".
        """
        import polars as pl

        frames = []
        for view in range(self.n_views_):
            names = pl.Series(self.named_columns(view).names)
            loadings = self.column_loadings(view)
            weights = self.column_weights(view)
            priority = np.abs(loadings) + (0 if weights is None else weights != 0)
            columns = np.argsort(-priority, axis=0, kind="stable").T.ravel()
            components = np.arange(self.n_components_).repeat(len(names))
            values = {
                "view": np.full(len(columns), view),
                "column": names.gather(columns),
                "component": components + 1,
                "weight": None if weights is None else weights[columns, components],
                "loading": loadings[columns, components],
            }
            if stability is not None:
                tables = {"frequency": stability.frequencies[view], "stable": stability.stable[view]}
                for name, table in tables.items():
                    is_measured = components < table.shape[1]
                    series = pl.Series(table[columns[is_measured], components[is_measured]])
                    values[name] = series.extend_constant(None, len(columns) - len(series))
            frames.append(pl.DataFrame(values).cast({"weight": pl.Float64, "loading": pl.Float64}))
        return pl.concat(frames)
