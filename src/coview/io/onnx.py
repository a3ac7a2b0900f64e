"""Export of one view's pipeline as an ONNX graph, by tracing the code that `transform` runs."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from coview.fitting.view_pipeline import ViewPipeline
from coview.preprocessing.covariates import Adjust
from coview.runtime.array_api import Array, cache_uploads
from coview.runtime.array_ops import enable_tracing
from coview.runtime.atomic import write_atomically
from coview.runtime.optional_dependencies import import_optional_dependency

_TRACING_ADVICE = (
    "A custom module or step must not loop over rows or branch on their values, and must use x.shape[0] "
    "instead of len(x)."
)


def export_onnx(model: Any, path: str | Path, view: int = 0) -> str:
    """Write a graph whose output "features" is `model.transform(rows, view)` of its input "rows".

    The graph takes any number of rows. The input's columns are in their training order, which the graph's
    metadata lists under "columns". A model with covariates has a second input, whose numeric columns and
    indicators are listed under "covariates".

    Returns:
        The dtype of the input and output: "float32", or "float64" if the columns have offsets or magnitudes
        that float32 cannot represent accurately.

    Raises:
        ValueError: If a custom step or feature map does not set `takes_tensors`, or if custom code cannot be
            traced for a variable number of rows.
    """
    import_optional_dependency("onnxscript", path)
    pipeline: ViewPipeline = model.view_model(view)
    for part in [*pipeline.steps, pipeline.features]:
        if part is not None and not part.takes_tensors:
            raise ValueError(
                f"{type(part).__name__} cannot be exported to ONNX: it takes only NumPy arrays. Write it "
                "with the array API and set takes_tensors = True."
            )
    dtype = "float32" if all(step.suits_float32 for step in pipeline.steps) else "float64"
    program = _trace_pipeline(pipeline, dtype, allow_missing=model.missing != "error")
    graph = program.model.graph
    # The exporter silently fixes the batch size if the traced code depends on it.
    if any(isinstance(value.shape[0], int) for value in (*graph.inputs, *graph.outputs)):
        raise ValueError(f"The ONNX graph would accept only a fixed number of rows. {_TRACING_ADVICE}")
    for node in graph:
        # These hold stack traces, with file paths of the exporting machine.
        node.metadata_props.clear()
    program.model.metadata_props["columns"] = json.dumps(pipeline.columns)
    program.model.metadata_props["covariates"] = json.dumps(pipeline.covariate_terms)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(program.model_proto.SerializeToString())
    return dtype


def _transform_tensor(pipeline: ViewPipeline, rows: Array, covariates: Array, allow_missing: bool) -> Array:
    values = rows.reshape(-1, pipeline.input_width).double()
    # A graph cannot raise an error, so a row that `transform` would reject gives NaN.
    observed_counts = (~values.isnan()).double().sum(dim=1, keepdim=True)
    is_valid = observed_counts >= (1 if allow_missing else pipeline.input_width)
    for step in pipeline.input_steps:
        values = step.apply(values, covariates.double()) if isinstance(step, Adjust) else step(values)
    features = pipeline.without_input_steps.transform(values.double())
    return features.where(is_valid, np.nan).to(rows.dtype)


def _trace_pipeline(pipeline: ViewPipeline, dtype: str, allow_missing: bool) -> Any:
    import torch

    class Graph(torch.nn.Module):
        def forward(self, rows: Array, covariates: Array = None) -> Array:
            return _transform_tensor(pipeline, rows, covariates, allow_missing)

    shapes = {"rows": pipeline.shape}
    if pipeline.covariate_terms:
        shapes["covariates"] = (len(pipeline.covariate_terms),)
    examples = tuple(torch.zeros(2, *shape, dtype=getattr(torch, dtype)) for shape in shapes.values())
    # The exporter logs and warns about its internals, and about packages that are not installed.
    logger = logging.getLogger("torch.onnx")
    log_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with enable_tracing(), cache_uploads(), warnings.catch_warnings(action="ignore"):
            # This call caches the networks' tensors, which cannot be copied while tracing.
            Graph()(*examples)
            return torch.onnx.export(
                Graph().eval(),
                examples,
                input_names=list(shapes),
                output_names=["features"],
                dynamic_shapes=({0: torch.export.Dim("n")},) * len(shapes),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ValueError(f"The model cannot be traced for ONNX ({cause}). {_TRACING_ADVICE}") from error
    finally:
        logger.setLevel(log_level)
