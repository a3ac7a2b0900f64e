"""Applying a model to files, and writing its embeddings and predictions."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from coview.data.column_names import deduplicate_names
from coview.io import anndata_output
from coview.io.pairing.outer_join import take_rows
from coview.io.pairing.paired_tables import pair_tables
from coview.io.table import Table
from coview.io.writing import prepend_id_columns, write_blocks, write_frames
from coview.workflows.model_inputs import ModelReader, ViewInput, apply_in_blocks, get_category_levels


def write_embeddings(
    reader: ModelReader, inputs: Sequence[ViewInput], output: Path | None, n_clusters: int | str | None
) -> int:
    """Write one view's features or the joint embedding of several, and return the row count."""
    model, first = reader.model, inputs[0]
    names = [f"component_{index + 1}" for index in range(model.n_components_)]
    if len(inputs) == 1:
        ids, first_rows = first.table.ids, np.arange(len(first.table))
        blocks = apply_in_blocks(model.transform, model, first, len(names))
    else:
        ids, first_rows, view_features = _apply_and_join(reader, inputs, model.view_features)
        blocks = iter([model.join_features(view_features)])
    is_anndata = output is not None and output.suffix.lower() in anndata_output.ANNDATA_SUFFIXES
    if not is_anndata and n_clusters is None:
        write_blocks(output, blocks, columns=names, ids=ids)
        return len(first_rows)

    features = np.concatenate(list(blocks))
    clusters = None
    if n_clusters is not None:
        from coview.evaluation.clusters import find_clusters

        # Numbered from 1; 0 marks a row without values.
        clusters = find_clusters(features, n_clusters) + 1
        reader.report(f"Found {clusters.max()} clusters, numbered from the largest.")
    if output is not None and is_anndata:
        present = np.flatnonzero(first_rows >= 0)
        if absent_count := len(features) - len(present):
            reader.report(f"{absent_count:,} rows are not in {first.table.name}, and so not in {output}.")
        rows = np.full(len(first.table), -1)
        rows[first_rows[present]] = present
        clusters = None if clusters is None else take_rows(clusters, rows, fill_value=0)
        features = take_rows(features, rows, fill_value=np.nan)
        anndata_output.write_anndata_features(output, first.full_table, first.table.ids, features, clusters)
    else:
        frame = pl.DataFrame(features, names, orient="row")
        frame = frame.with_columns(cluster=pl.Series(clusters).replace(0, None))
        write_frames(output, [prepend_id_columns(ids, frame)])
    return len(features)


def write_view_predictions(
    model: Any, view_input: ViewInput, target: int, output: Path | None, coverage: float | None
) -> None:
    """Write the prediction of view `target`, with prediction intervals if `coverage` is given."""
    table = view_input.table
    names = model.view_names_[target]
    width = prod(model.view_shapes_[target])
    levels = get_category_levels(model, target)
    predict: Callable[..., np.ndarray] = partial(model.predict, target=target)
    if coverage is not None:
        names = names or [f"column_{index + 1}" for index in range(width)]
        numeric = [index for index, name in enumerate(names) if name not in levels]
        bound_names = [f"{names[index]}_{bound}" for bound in ("lower", "upper") for index in numeric]
        names = deduplicate_names([*names, *bound_names])
        width = len(names)
        predict = partial(_predict_with_intervals, model, coverage, numeric, target=target)
    blocks = apply_in_blocks(predict, model, view_input, width)
    if output is not None and output.suffix.lower() == ".h5ad":
        if levels:
            raise ValueError(f"{output} cannot hold the text of {', '.join(levels)}; write a .csv file.")
        anndata_output.write_anndata_predictions(output, table, blocks, names, width)
    elif levels:
        frame = pl.DataFrame(np.concatenate(list(blocks)), names, orient="row").fill_nan(None)
        decoded = [pl.Series(name, levels[name]).gather(frame[name].cast(pl.Int64)) for name in levels]
        write_frames(output, [prepend_id_columns(table.ids, frame.with_columns(decoded))])
    else:
        write_blocks(output, blocks, columns=names, ids=table.ids)


def write_outcome_predictions(reader: ModelReader, inputs: Sequence[ViewInput], output: Path | None) -> int:
    """Write the predicted outcome and any class probabilities, and return the row count."""
    model = reader.model
    ids, _, scores = _apply_and_join(reader, inputs, model.outcome_scores)
    names = [model.notes_.get("outcome") or "outcome"]
    columns = [model.join_outcome_scores(scores).tolist()]
    if classes := model.outcome_classes_:
        names += [f"probability_{name}" for name in classes]
        columns += list(model.join_outcome_scores(scores, probabilities=True).T)
    frame = pl.DataFrame(dict(zip(deduplicate_names(names), columns, strict=True))).fill_nan(None)
    write_frames(output, [prepend_id_columns(ids, frame)])
    return len(frame)


def _apply_and_join(
    reader: ModelReader, inputs: Sequence[ViewInput], method: Callable[..., np.ndarray]
) -> tuple[pl.DataFrame | None, np.ndarray, dict[int, np.ndarray]]:
    """Apply `method` to each view and outer-join the results.

    Returns:
        The samples' IDs, their row indices in the first input or -1, and each view's results or NaN.
    """
    results = {
        item.view: np.concatenate(list(apply_in_blocks(method, reader.model, item))) for item in inputs
    }
    tables = [item.table for item in inputs]
    if len({table.name for table in tables}) == 1:
        return tables[0].ids, np.arange(len(tables[0])), results
    result_tables = [
        Table(table.name, values, text=pl.DataFrame(table.ids))
        for table, values in zip(tables, results.values(), strict=True)
    ]
    paired = pair_tables(
        result_tables,
        id_columns=list(dict.fromkeys(name for table in result_tables for name in table.text.columns)),
        by_position=reader.options.by_position,
        select_features=False,
        min_view_count=0,
    )
    for note in paired.notes:
        reader.report(note)
    first_rows = np.where(paired.row_indices[0] < len(tables[0]), paired.row_indices[0], -1)
    joined = {view: source.read_shaped() for view, source in zip(results, paired.views(), strict=True)}
    return paired.ids, first_rows, joined


def _predict_with_intervals(
    model: Any, coverage: float, columns: list[int], rows: Any, **arguments: Any
) -> np.ndarray:
    """The predictions, then the lower bounds of `columns`, then their upper bounds."""
    results = (model.predict(rows, **arguments), *model.predict_interval(rows, coverage, **arguments))
    predictions, lower, upper = (result.reshape(len(result), -1) for result in results)
    return np.hstack([predictions, lower[:, columns], upper[:, columns]])
