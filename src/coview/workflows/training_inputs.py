"""Reading and pairing the files that a model is fitted on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from coview.checks import get_check_sample_size
from coview.checks.shared_columns import find_shared_columns
from coview.evaluation.selection import with_default_preprocessing
from coview.io.pairing.identifiers import require_columns
from coview.io.pairing.paired_tables import Paired
from coview.preprocessing import Categories
from coview.preprocessing.step import parse_preprocess
from coview.runtime.parameters import is_auto
from coview.workflows import metadata
from coview.workflows.column_specs import split_table
from coview.workflows.input_options import InputOptions, expand_view_sources


def read_training_pairs(
    sources: Sequence[str],
    options: InputOptions,
    params: Mapping[str, Any],
    min_view_count: int | None = None,
) -> Paired:
    """Pair the files and join their metadata. `params` are the estimator's parameters."""
    if options.columns and (len(sources) != 1 or len(options.columns) < 2):
        raise ValueError("--columns takes one file, and is given once for each of at least two views.")
    if not options.columns:
        sources = expand_view_sources(sources)
        if len(sources) < 2:
            raise ValueError("Give one file per view, at least two; or one table with --columns per view.")
    required = list(filter(None, [options.sequence, *options.covariate_columns]))
    tables = [options.read_table(source, (), [*required, options.outcome_name]) for source in sources]
    require_columns(tables, required)
    keys = list(filter(None, [*options.ids, options.group]))
    covariates = dict.fromkeys(options.covariate_columns)
    tables = [
        metadata.extract_metadata_columns(table, options.sequence, options.outcome_name, covariates, keys)
        for table in tables
    ]

    # Per view, the text columns to use as features; None selects them by their level counts.
    categorical_columns: Sequence[list[str] | None]
    if options.columns:
        tables, categorical_columns = split_table(tables[0], options.columns, keys)
        options = replace(options, by_position=True)
    else:
        pipelines = parse_preprocess(with_default_preprocessing(params)["preprocess"], len(tables))
        categorical_columns = [None if _accepts_text(steps) else [] for steps in pipelines]
    remaining_columns = iter(categorical_columns)
    paired = options.pair_tables(
        tables,
        encode_categories=lambda table: metadata.encode_categorical_columns(table, next(remaining_columns)),
        min_view_count=min_view_count,
    )
    paired = metadata.join_outcome_file(metadata.join_covariate_file(paired, options, {}), options)
    if "shared-columns" in options.get_allowed_checks() or not all(t.columns for t in paired.tables):
        return paired
    return _drop_shared_columns(paired, options.labels, params.get("confounds"))


def _accepts_text(steps: Sequence[Any]) -> bool:
    return any(is_auto(step) or isinstance(step, Categories) for step in steps)


def _drop_shared_columns(paired: Paired, label_column: str | None, confounds: Any) -> Paired:
    """Drop them from the tables, so that the model does not require them when it is applied."""
    sample_size = get_check_sample_size([len(table.columns or ()) for table in paired.tables])
    sample = paired.subsample_rows(sample_size, 0).drop_columns([label_column] if label_column else [])
    shared_indices, notes = find_shared_columns(sample.pairs(), confounds)
    tables = tuple(
        table.drop_columns([(sample_table.columns or [])[index] for index in indices])
        for table, sample_table, indices in zip(paired.tables, sample.tables, shared_indices, strict=True)
    )
    return replace(paired, tables=tables, notes=(*paired.notes, *notes))
