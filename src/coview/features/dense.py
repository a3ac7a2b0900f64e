"""The inference-mode forward pass of the built-in dense networks, on arrays or tensors.

The layers are read from the names and shapes in the state dict, so `coview.nn` alone defines the layout.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import scipy

from coview.runtime.array_api import Array, get_namespace, is_tensor
from coview.runtime.array_ops import apply_in_place, convert_if_tensor

#: The prefix in the state dict of each multilayer perceptron of a network. Their outputs are summed.
DENSE_BRANCHES = {"MLP": [""], "BoundedMLP": ["mlp."], "ShortcutMLP": ["mlp.", "shortcut."]}
# The default of `torch.nn.BatchNorm1d`, which the state dict does not hold.
_BATCH_NORM_EPSILON = 1e-5

Weights = dict[str, Array]


def forward_dense(rows: Array, weights: Weights, config: dict[str, Any]) -> Array:
    """Apply the network that `config` describes. `rows` may be a `CenteredSparseMatrix`."""
    activation = _ACTIVATIONS[config["activation"]]
    first, *others = (
        _forward_branch(rows, _group_layers(weights, prefix), activation)
        for prefix in DENSE_BRANCHES[config["kind"]]
    )
    outputs = sum(others, first)
    if config["kind"] == "BoundedMLP":
        return weights["low"] + _apply_logistic(outputs) * weights["extent"]
    return outputs


def validate_dense_weights(weights: Weights, config: dict[str, Any], n_inputs: int, n_outputs: int) -> None:
    """Check that stored weights have the layer sizes of `config`, and that a forward pass succeeds."""
    layers = _group_layers(weights, DENSE_BRANCHES[config["kind"]][0])
    shapes = [layer["weight"].shape[::-1] for layer in layers if "running_mean" not in layer]
    is_valid = shapes == list(pairwise([n_inputs, *config["hidden"], n_outputs]))
    is_valid &= (config["n_inputs"], config["n_outputs"]) == (n_inputs, n_outputs)
    if not (
        is_valid
        and forward_dense(np.zeros((1, n_inputs), np.float32), weights, config).shape == (1, n_outputs)
    ):
        raise ValueError("its weights do not fit the network's layers")


def _group_layers(weights: Weights, prefix: str) -> list[Weights]:
    """Group the entries named "<prefix><index>.<name>" by layer, in order."""
    layers: dict[int, Weights] = defaultdict(dict)
    for key, values in weights.items():
        if key.startswith(prefix):
            index, name = key.removeprefix(prefix).split(".")
            layers[int(index)][name] = values
    return [layers[index] for index in sorted(layers)]


def _forward_branch(rows: Array, layers: list[Weights], activation: Callable[[Array], Array]) -> Array:
    values = rows
    for index, layer in enumerate(layers):
        if "running_mean" in layer:
            values -= layer["running_mean"]
            values *= layer["weight"] / (layer["running_var"] + _BATCH_NORM_EPSILON) ** 0.5
        else:
            values = (activation(values) if index else values) @ layer["weight"].T
        if "bias" in layer:
            values += layer["bias"]
    return values


def _apply_relu(values: Array) -> Array:
    return apply_in_place(get_namespace(values).maximum, values, convert_if_tensor(0.0, values))


def _apply_tanh(values: Array) -> Array:
    return apply_in_place(get_namespace(values).tanh, values)


def _apply_logistic(values: Array) -> Array:
    # Unlike 1 / (1 + exp(-x)), this form cannot overflow.
    return (_apply_tanh(values / 2) + 1) / 2


def _apply_gelu(values: Array) -> Array:
    # The array API has no error function.
    erf = get_namespace(values).erf if is_tensor(values) else scipy.special.erf
    outputs = apply_in_place(erf, values * 0.5**0.5)
    outputs += 1
    outputs *= values
    outputs /= 2
    return outputs


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": _apply_relu,
    "gelu": _apply_gelu,
    "tanh": _apply_tanh,
    "logistic": _apply_logistic,
    "sigmoid": _apply_logistic,
    "identity": lambda values: values,
}
