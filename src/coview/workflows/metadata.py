"""Per-row metadata from files: sequences, covariates, outcomes and labels; and categorical features."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from coview.data.blocks import to_dense
from coview.data.categorical import encode_categories, normalize_level
from coview.data.column_names import format_list, normalize_name
from coview.data.outcomes import MIN_ROWS_PER_LEVEL
from coview.io import cells
from coview.io.names import is_id_name
from coview.io.pairing.labels import read_labels
from coview.io.pairing.paired_tables import OUTCOME_COLUMN, SEQUENCE_COLUMN, Paired
from coview.io.reading import read_table
from coview.io.table import Table
from coview.preprocessing.categories import MAX_LEVELS
from coview.workflows.input_options import InputOptions, as_file, has_annotations

# A covariate with such a name is categorical even if its values are numbers.
_CATEGORICAL_NAME_PATTERN = r"(batch|site|centre|center|plate|lane|run|scanner|cohort|donor)(no)?(id)?"


def extract_metadata_columns(
    table: Table,
    sequence: str | None,
    outcome: str | None,
    covariates: Mapping[str, bool | None],
    key_columns: Sequence[str | None],
) -> Table:
    """Move the named columns to `Table.metadata`. Those in `key_columns` also stay in the table.

    `covariates` maps each name to whether it is categorical, or to None if that is to be inferred.
    """
    requests = [(sequence, SEQUENCE_COLUMN, True), (outcome, OUTCOME_COLUMN, None)]
    requests += [(name, name, is_categorical) for name, is_categorical in covariates.items()]
    keys = {normalize_name(name) for name in key_columns if name}
    metadata, dropped = [], []
    for name, alias, is_categorical in requests:
        if name and (column := table.find_column(name)):
            values = table.get_column_as_text(column).alias(alias)
            keeps_text = is_categorical is None and column in table.categorical_columns
            metadata.append(values if keeps_text else _cast_column(values, is_categorical))
            if normalize_name(column) not in keys:
                dropped.append(column)
    return replace(table.drop_columns(dropped), metadata=pl.DataFrame(metadata))


def join_covariate_file(paired: Paired, options: InputOptions, required: Mapping[str, bool]) -> Paired:
    """Join the covariate file, if any, by ID: its `required` columns, or all but the IDs and the outcome."""
    if (source := as_file(options.covariates)) is None:
        return paired
    text_options = options.get_text_options(source)
    id_columns = [] if paired.ids is None else paired.ids.columns
    names = list(required)
    if not names:
        excluded = set(map(normalize_name, [*id_columns, options.outcome_name or ""]))
        names = read_table(source, text_columns=id_columns, **text_options).all_column_names
        names = [name for name in names if not is_id_name(name) and normalize_name(name) not in excluded]
    if not names:
        raise ValueError(f"{source} has no column of covariates besides the IDs.")
    covariates = pl.DataFrame(
        _cast_column(read_labels(source, paired, column=name, **text_options).alias(name), required.get(name))
        for name in names
    )
    notes = [f"Covariates from {source}: {format_list(names, 8)}."]
    if missing_count := covariates.select(pl.all_horizontal(pl.all().is_null())).to_series().sum():
        notes.append(f"{missing_count:,} of {len(paired):,} rows have no covariates in {source}.")
    return _add_metadata(replace(paired, notes=(*paired.notes, *notes)), covariates)


def join_outcome_file(paired: Paired, options: InputOptions) -> Paired:
    """Join the outcome by ID from its own file or, if no view has it, from the covariate or label file."""
    source = as_file(options.outcome)
    if not options.outcome or (not source and any(OUTCOME_COLUMN in t.metadata for t in paired.tables)):
        return paired
    source = source or as_file(options.covariates) or as_file(options.labels)
    if source is None:
        raise ValueError(f"--outcome {options.outcome} is neither a file nor a column of the data.")
    try:
        values = read_labels(source, paired, column=options.outcome_name, **options.get_text_options(source))
    except ValueError as error:
        raise ValueError(str(error).replace("--label-column", "--outcome-column")) from None
    return _add_metadata(paired, _cast_column(values, False).to_frame(OUTCOME_COLUMN))


def split_labels(paired: Paired, options: InputOptions) -> tuple[Paired, np.ndarray | None]:
    """The pairs without the label column, and one label per pair: NaN or "" where it is missing."""
    if options.labels is None:
        return paired, None
    for table, rows in zip(paired.tables, paired.row_indices, strict=True):
        if name := table.find_column(options.labels):
            labels = table.get_column_as_text(name).gather(rows)
            break
    else:
        if (source := as_file(options.labels)) is None:
            raise ValueError(f"--labels {options.labels} is neither a file nor a column of the data.")
        labels = read_labels(source, paired, column=options.label_column, **options.get_text_options(source))
    if labels.has_nulls():
        note = f"{labels.null_count():,} of the {len(labels):,} pairs have no label."
        paired = replace(paired, notes=(*paired.notes, note))
    labels = _cast_column(labels, False)
    values = labels.fill_null("") if labels.dtype == pl.String else labels
    return paired.drop_columns([labels.name]), values.to_numpy()


def encode_categorical_columns(table: Table, names: Sequence[str] | None = None) -> Table:
    """Turn text columns into features: those in `names`, or by default all with few levels."""
    if table.columns is None or has_annotations(table.name):
        return table
    if names is None:
        names = [column.name for column in table.text if _is_categorical_feature(column, table)]
    if not (columns := list(filter(None, map(table.find_column, names)))):
        return table
    codes, labels = zip(*(encode_categories(table.get_column_as_text(name)) for name in columns), strict=True)
    numeric = table.drop_columns(columns)
    return replace(
        numeric,
        values=np.column_stack([to_dense(numeric.values[:]), *codes]),
        columns=[*(numeric.columns or ()), *columns],
        category_labels=dict(zip(columns, labels, strict=True)),
    )


def has_unparsable_numbers(column: pl.Series, table: Table) -> bool:
    """Whether a column is text only because of a few cells, which is an error in a feature."""
    _, invalid_mask = cells.parse_numbers(column, table.decimal_mark)
    return bool(invalid_mask.any() and cells.is_mostly_numeric(column, invalid_mask))


def _is_categorical_feature(column: pl.Series, table: Table) -> bool:
    level_count = len(set(map(normalize_level, column.drop_nulls().unique())))
    if not 2 <= level_count <= min(MAX_LEVELS, len(table) / MIN_ROWS_PER_LEVEL):
        return False
    return not is_id_name(column.name) and cells.is_mostly_words(column, table.decimal_mark)


def _add_metadata(paired: Paired, metadata: pl.DataFrame) -> Paired:
    """Store columns that have one row per pair in the first table, which has its own row order."""
    table = paired.tables[0]
    pair_indices = pl.repeat(None, len(table), dtype=pl.Int64, eager=True)
    pair_indices.scatter(paired.row_indices[0], np.arange(len(paired)))
    columns = [*table.metadata, *(column.gather(pair_indices) for column in metadata)]
    return replace(paired, tables=(replace(table, metadata=pl.DataFrame(columns)), *paired.tables[1:]))


def _cast_column(column: pl.Series, is_categorical: bool | None) -> pl.Series:
    """Cast text to floats if every value is a number, unless the column is categorical."""
    if is_categorical is None:
        is_categorical = bool(re.fullmatch(_CATEGORICAL_NAME_PATTERN, normalize_name(column.name)))
    numbers = column.cast(pl.Float64, strict=False)
    return column if is_categorical or numbers.count() < column.count() else numbers
