"""Saving and loading estimators."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from coview.data.sources import Schema
from coview.estimators.inference_model import InferenceModel
from coview.estimators.registry import METHODS, get_method, make_model
from coview.features.feature_map import FeatureMap
from coview.fitting.state import FittedState
from coview.runtime import parameters
from coview.serialization import container, records


def save_model(model: Any, path: str | Path, notes: dict[str, Any] | None = None) -> None:
    """Write a fitted estimator as its registered method. In a distributed fit, only rank 0 writes."""
    fitted_state: FittedState = model.fitted_
    distributed = sys.modules.get("torch.distributed")
    if (
        model.distributed
        and distributed is not None
        and distributed.is_initialized()
        and distributed.get_rank() != 0
    ):
        return
    title = get_method(model).title
    supported = make_model(_find_method_by_class_name(title)).get_params(deep=False)
    params = {name: value for name, value in model.get_params(deep=False).items() if name in supported}
    summary = {
        "method": title,
        "params": {name: _to_json_value(value) for name, value in params.items()},
        "n_samples": fitted_state.n_samples,
        "n_components": model.n_components_,
        "correlations": _to_json_value(fitted_state.correlations),
        "views": [{"shape": view.shape, "columns": view.columns} for view in fitted_state.views],
        "notes": model.notes_ if notes is None else notes,
    }
    state = {
        "params": {name: _to_json_value(value, records.Serializable) for name, value in params.items()},
        "model": fitted_state,
    }
    arrays: dict[str, np.ndarray] = {}
    container.write_model_file(path, summary, records.encode_value(state, "state", arrays), arrays)


def load(path: str | Path, *, encoder: Any = None, decoder: Any = None) -> Any:
    """Open a model that `save` wrote. No code in the file is run.

    Args:
        path: The model file.
        encoder: The custom encoder modules that the model was fitted with, if any. The saved weights are
            loaded into copies of them.
        decoder: Likewise for decoders.
    """
    modules = {"encoder": encoder, "decoder": decoder}
    modules = {role: module for role, module in modules.items() if module is not None}
    return _load_model(path, modules, as_estimator=True)


def load_for_inference(path: str | Path) -> Any:
    """Open a model for inference only, which avoids importing scikit-learn."""
    return _load_model(path, {}, as_estimator=False)


def _load_model(path: str | Path, modules: dict[str, Any], as_estimator: bool) -> Any:
    summary, tree, arrays = container.read_model_file(path)
    with container.wrap_model_file_errors(path):
        method = _find_method_by_class_name(summary["method"])
        model = None
        if as_estimator or not METHODS[method].home.startswith("coview."):
            # Creating a custom estimator imports, and so registers, its feature maps.
            model = make_model(method, **modules)
        state = records.decode_value(tree, arrays)
        params = state["params"]
        fitted_state = state["model"]
        # The machine that opens a model need not have the trainer's GPU or process group.
        params |= {"distributed": False, "device": "cpu" if params["device"] == "cpu" else "auto"}
        _restore_custom_modules(fitted_state, modules, path)
        fitted_state.notes = summary["notes"]
        _validate_state_shapes(fitted_state)
        if model is None:
            return InferenceModel(method, params, fitted_state)
        model.set_params(**params | modules).fitted_ = fitted_state
    return model


def _restore_custom_modules(state: FittedState, modules: dict[str, Any], path: str | Path) -> None:
    """A custom network is decoded as a function that loads the stored weights into the user's module."""
    for index, view in enumerate(state.views):
        for role, attribute in (("encoder", "features"), ("decoder", "decoder")):
            restore = getattr(view, attribute)
            if restore is None or isinstance(restore, FeatureMap):
                continue
            module = parameters.broadcast_per_view(role, modules.get(role), len(state.views))[index]
            if not hasattr(module, "state_dict"):
                raise container.ModelFileError(
                    f"{path} was fitted with a custom {role}, whose code is not in the file. "
                    f"Pass it again: coview.load(path, {role}=...)."
                )
            setattr(view, attribute, restore(module))


def _find_method_by_class_name(title: str) -> str:
    for name, method in METHODS.items():
        if method.title == title:
            return name
    raise ValueError(f"{title} is not in coview.estimators.METHODS, so no model file can hold it")


def _validate_state_shapes(state: FittedState) -> None:
    """The shapes in a file's header must match those of its arrays."""
    if not (isinstance(state, FittedState) and 0 < len(state.covariances) <= len(state.views)):
        raise ValueError("it holds no views")
    for index, view in enumerate(state.views):
        schema = Schema(view.shape, view.columns)
        for step in view.steps:
            schema = step.output(schema)
        scaler_arrays = (view.scaler.center, view.scaler.scale_factor, view.scaler.fill_values)
        is_valid = all(array.shape == (schema.column_count,) for array in scaler_arrays)
        is_valid &= view.columns is None or len(view.columns) == view.input_width
        is_valid &= (view.projection is not None) == (index < len(state.covariances))
        if is_valid and view.projection is not None:
            (component_count,) = view.projection.offset.shape
            is_valid = view.projection.weights.shape == (view.n_features, component_count)
            is_valid &= state.covariances[index].component_moments.column_counts == [component_count]
        if not is_valid:
            raise ValueError(f"the array shapes of view {index} are inconsistent")


def _to_json_value(value: Any, *kept_types: type) -> Any:
    """Convert a parameter to a JSON value, leaving instances of `kept_types` unchanged."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        items = [_to_json_value(item, *kept_types) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return None
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "state_dict"):
        return "<custom module>"
    return value if value is None or isinstance(value, (str, int, float, *kept_types)) else str(value)
