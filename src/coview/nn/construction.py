"""Building, loading and checking the modules of a `Network`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from coview.nn.networks import MLP, BoundedMLP, ConvDecoder, ConvEncoder, ShortcutMLP, Traits

_BUILT_IN_MODULES = {kind.__name__: kind for kind in (MLP, BoundedMLP, ShortcutMLP, ConvEncoder, ConvDecoder)}


def build_meta_module(config: dict[str, Any]) -> nn.Module:
    """Build a built-in module on the meta device, where tensors have shapes but no storage."""
    arguments = dict(config)
    with torch.device("meta"):
        return _BUILT_IN_MODULES[arguments.pop("kind")](**arguments)


def load_module(
    config: dict[str, Any] | None, weights: dict[str, np.ndarray], module: Any = None
) -> nn.Module:
    """Load `weights` into the built-in module that `config` describes, or else into `module`."""
    if config is not None:
        if len(config.get("hidden", ())) + config.get("depth", 0) > len(weights):
            raise ValueError("a network has more layers than weights")
        module = build_meta_module(config)
    try:
        module.load_state_dict({name: torch.tensor(values) for name, values in weights.items()}, assign=True)
    except RuntimeError as error:
        raise ValueError("its weights do not fit the network's layers") from error
    return module.eval()


def infer_input_shape(
    role: str, module: nn.Module, shape: tuple[int, ...], output_dim: int
) -> tuple[int, ...]:
    """Return the row shape that a custom module accepts: `shape`, or for images also with a channel axis."""
    candidates = [shape, (1, *shape)] if len(shape) == 2 else [shape or (1,)]
    if Traits.of(module).images:
        candidates.reverse()
    problems = []
    for candidate in candidates:
        try:
            with torch.no_grad():
                outputs = module(torch.zeros(2, *candidate, dtype=torch.float32))
        except (RuntimeError, ValueError) as error:
            problems.append(f"failed on rows of shape {candidate}: {str(error).splitlines()[0]}")
            continue
        if isinstance(outputs, Tensor) and outputs.ndim > 1 and len(outputs) * output_dim == outputs.numel():
            return candidate
        actual = tuple(outputs.shape[1:]) if isinstance(outputs, Tensor) else type(outputs).__name__
        problems.append(f"must return {output_dim} values for each row, but returned {actual}")
    raise ValueError(f"The {role} {type(module).__name__} {problems[0]}.")
