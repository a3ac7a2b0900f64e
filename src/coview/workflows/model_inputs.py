"""Reading files as the views of a fitted model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coview.checks import append_allow_hint
from coview.checks.distribution_shift import describe_distribution_shift
from coview.data.column_names import format_list, match_names
from coview.data.dataset import MultiViewDataset
from coview.data.sources import with_column_names
from coview.estimators.storage import load, load_for_inference
from coview.evaluation.model_utils import with_imputation
from coview.io.lazy import has_sparse_rows, iter_block_slices
from coview.io.pairing.identifiers import find_ids
from coview.io.pairing.paired_tables import Paired, format_missing_values_note, view_of
from coview.io.pairing.view_matching import find_compatible_views, match_tables_to_views, recognise_view
from coview.io.reading import list_view_sources
from coview.io.table import Table
from coview.preprocessing import Adjust, Categories
from coview.preprocessing.categories import is_text_column
from coview.workflows import metadata
from coview.workflows.input_options import InputOptions, as_file, expand_view_sources


class ViewInput(NamedTuple):
    """A view's index, its table with the model's columns, and its table with all columns of the file."""

    view: int
    table: Table
    full_table: Table


@dataclass(frozen=True)
class ModelReader:
    """Reads files with the ID, group and metadata columns that the model's notes record."""

    model: Any
    options: InputOptions
    report: Callable[[str], object]

    def read_pairs(self, sources: Sequence[str]) -> Paired:
        """Pair the files, in the order of the model's views."""
        notes = self.model.notes_
        tables = [self._read_table(source) for source in expand_view_sources(sources)]
        is_single_table = len(tables) == 1 and self._has_all_views(tables[0])
        if is_single_table:
            names = notes.get("files") or [tables[0].name] * self.model.n_views_
            tables = [replace(tables[0], name=name) for name in names]
        tables = match_tables_to_views(self.model, tables)
        options = replace(self.options, ids=self._resolve_id_columns(tables))
        if is_single_table:
            options = replace(options, by_position=True)
        if not options.group and notes.get("group") and any(t.find_column(notes["group"]) for t in tables):
            options = replace(options, group=notes["group"])
        paired = options.pair_tables(tables, select_features=False)
        paired = metadata.join_covariate_file(paired, options, _get_covariate_types(self.model))
        paired = metadata.join_outcome_file(paired, options)
        for note in paired.notes:
            self.report(note)
        self._check_distribution_shift(paired, range(self.model.n_views_))
        return paired

    def read_view(self, source: str, view: int | None, default_view: int | None = None) -> ViewInput:
        """Read one view. `default_view` applies if `view` is None and the file fits several."""
        parts = list_view_sources(source)
        requested = default_view if view is None else view
        candidates = [find_compatible_views(self.model, self._read_table(part)) for part in parts]
        if len(parts) > 1:
            candidates = [(views, table) for views, table in candidates if views]
            candidates = [(views, table) for views, table in candidates if requested in (None, *views)]
        if len(candidates) != 1:
            raise ValueError(f"{source} has several views ({format_list(parts)}); name one, or give --view.")
        return self._resolve_view(candidates[0][1], view, default_view)

    def read_views(self, sources: Sequence[str], view: int | None) -> list[ViewInput]:
        """Read any subset of the model's views, without pairing them."""
        if view is not None:
            if len(sources) > 1:
                raise ValueError("--view takes one file. Several are identified by their columns or order.")
            return [self.read_view(sources[0], view)]
        parts = expand_view_sources(sources)
        candidates = [find_compatible_views(self.model, self._read_table(part)) for part in parts]
        # A multimodal file may have modalities that the model does not use.
        tables = [table for views, table in candidates if views or len(sources) > 1] or [candidates[0][1]]
        if len(tables) == 1 and self._has_all_views(tables[0]):
            return [self._resolve_view(tables[0], view, None) for view in self.model.encoded_views_]
        inputs: list[ViewInput] = []
        for index, table in enumerate(tables):
            view_input = self._resolve_view(
                table, None, index if len(tables) == self.model.n_views_ else None
            )
            if any(view_input.view == earlier.view for earlier in inputs):
                raise ValueError(f"{table.name} holds view {view_input.view}, as does another of the files.")
            inputs.append(view_input)
        return inputs

    def _read_table(self, source: str) -> Table:
        notes, options = self.model.notes_, self.options
        keys = [*notes.get("id_columns", ()), options.group or notes.get("group")]
        sequence = options.sequence or notes.get("sequence")
        outcome = options.outcome_name or notes.get("outcome")
        covariates = {} if as_file(options.covariates) else _get_covariate_types(self.model)
        table = options.read_table(source, keys, [sequence, outcome, *covariates])
        if options.transpose:
            table = table.to_transposed()
        table = metadata.extract_metadata_columns(table, sequence, outcome, covariates, [*options.ids, *keys])
        names = chain(*(get_category_levels(self.model, view) for view in range(self.model.n_views_)))
        return metadata.encode_categorical_columns(table, list(dict.fromkeys(names)))

    def _resolve_view(self, full_table: Table, view: int | None, default_view: int | None) -> ViewInput:
        view, table = recognise_view(self.model, full_table, view, default=default_view)
        (table,) = find_ids([table], self._resolve_id_columns([table]))
        for note in table.notes:
            self.report(note)
        if missing_count := table.find_missing_values().count_per_column.sum():
            self.report(format_missing_values_note(table, missing_count))
        rows = metadata.join_covariate_file(_to_paired(table), self.options, _get_covariate_types(self.model))
        for note in rows.notes:
            self.report(note)
        self._check_distribution_shift(rows, [view])
        return ViewInput(view, rows.tables[0], full_table)

    def _resolve_id_columns(self, tables: Sequence[Table]) -> Sequence[str]:
        """The requested ID columns, or else those of the training files if every table has them."""
        if requested := self.options.ids:
            # A table may have only some of the requested names.
            return [name for name in requested if any(t.find_column(name) for t in tables)] or requested
        stored = self.model.notes_.get("id_columns", ())
        present = [[name for name in stored if table.find_column(name)] for table in tables]
        return list(dict.fromkeys(chain(*present))) if len(set(map(len, present))) == 1 else ()

    def _has_all_views(self, table: Table) -> bool:
        if not all(self.model.view_names_):
            return False
        names = list(chain(*self.model.view_names_))
        return len(match_names(names, table.all_column_names)) == len(names)

    def _check_distribution_shift(self, paired: Paired, views: Sequence[int]) -> None:
        if "scale" in self.options.get_allowed_checks(self.model):
            return
        row_metadata = paired.get_metadata()
        for view, table, rows in zip(views, paired.tables, paired.row_indices, strict=True):
            dataset = MultiViewDataset([view_of(table).select_rows(rows)]).with_metadata(**row_metadata)
            if problem := describe_distribution_shift(self.model, dataset, view):
                message = f"{table.name} is unlike the model's training rows. {problem}"
                raise ValueError(append_allow_hint(message, "scale"))


def load_model(path: Path, *, as_estimator: bool = False) -> Any:
    """Load a model that imputes missing values. `as_estimator` imports scikit-learn, to allow refitting."""
    return with_imputation(load(path) if as_estimator else load_for_inference(path))


def apply_in_blocks(
    method: Callable[..., np.ndarray], model: Any, view_input: ViewInput, output_width: int = 1
) -> Iterator[np.ndarray]:
    """Yield the result of a model's `method` per block of rows, or at once if the rows need metadata."""
    view, table, _ = view_input
    source = view_of(table)
    if _get_covariate_types(model) or any(step.reach for step in model.preprocess_[view]):
        yield method(source, view=view, **_to_paired(table).get_metadata())
        return
    read_block = source.read_block if has_sparse_rows(table.values) else source.read_shaped
    for rows in iter_block_slices((len(source), max(source.column_count, output_width))):
        block = with_column_names(read_block(rows), source.columns)
        yield method(replace(block, category_labels=source.category_labels), view=view)


def get_category_levels(model: Any, view: int) -> dict[str, list[str]]:
    """The levels of each column of a view that was text in training."""
    names = model.view_names_[view]
    return {
        names[index]: levels
        for step in model.preprocess_[view]
        if isinstance(step, Categories) and names
        for index, codes, levels in zip(step.column_indices, step.category_codes, step.levels, strict=True)
        if codes and is_text_column(codes, levels)
    }


def _get_covariate_types(model: Any) -> dict[str, bool]:
    """For each covariate that the model requires, whether it is categorical."""
    steps = [step for step in model.preprocess_[0] if isinstance(step, Adjust)]
    return {name: levels is not None for step in steps for name, levels in step.levels.items()}


def _to_paired(table: Table) -> Paired:
    return Paired((table,), (np.arange(len(table)),))
