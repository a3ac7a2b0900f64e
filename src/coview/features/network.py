"""A neural network as a feature map. Loading and applying a built-in dense one does not import PyTorch."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from coview.data.blocks import CenteredSparseMatrix
from coview.features.dense import DENSE_BRANCHES, forward_dense, validate_dense_weights
from coview.features.feature_map import FeatureMap
from coview.runtime.array_api import Array, cast_array, get_cached_upload, is_tensor, to_numpy
from coview.runtime.array_ops import convert_if_tensor, is_tracing, map_row_batches
from coview.runtime.device import disable_tf32
from coview.runtime.limits import MAX_PARAMETERS, check_memory

if TYPE_CHECKING:
    from torch import Tensor, nn

    from coview.nn import Traits


@dataclass(eq=False)
class Network(FeatureMap, record="network", fields="module_config:recipe input_shape output_dim:width"):
    """Maps flat rows to `output_dim` values, with a module that receives rows of shape `input_shape`."""

    #: The module, or the state dict of a loaded dense network until `module` is first read.
    module_or_weights: Any
    #: The class name ("kind") and arguments of a built-in module; `None` for a custom module.
    module_config: dict[str, Any] | None
    input_shape: tuple[int, ...]
    output_dim: int
    takes_tensors = True

    @classmethod
    def from_config(
        cls, config: dict[str, Any], input_shape: tuple[int, ...], output_dim: int, seed: int, glorot: bool
    ) -> Self:
        from coview.nn.construction import build_meta_module
        from coview.nn.networks import initialize_weights

        module = build_meta_module(config)
        check_network_size(sum(parameter.numel() for parameter in module.parameters()))
        return cls(initialize_weights(module, seed, glorot=glorot), config, input_shape, output_dim)

    @classmethod
    def from_module(cls, role: str, module: "nn.Module", shape: tuple[int, ...], output_dim: int) -> Self:
        """Wrap a copy of a custom module. `role` names it in error messages."""
        from coview.nn.construction import infer_input_shape

        module = deepcopy(module).cpu().float().eval()
        return cls(module, None, infer_input_shape(role, module, shape, output_dim), output_dim)

    @property
    def module(self) -> "nn.Module":
        if isinstance(self.module_or_weights, dict):
            from coview.nn.construction import load_module

            self.module_or_weights = load_module(self.module_config, self.module_or_weights)
        return self.module_or_weights

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """The module's state dict, as arrays."""
        if isinstance(self.module_or_weights, dict):
            return self.module_or_weights
        return {name: to_numpy(tensor) for name, tensor in self.module.state_dict().items()}

    @property
    def is_dense(self) -> bool:
        return self.module_config is not None and self.module_config["kind"] in DENSE_BRANCHES

    @property
    def takes_sparse(self) -> bool:  # type: ignore[override]
        return self.is_dense

    @cached_property
    def traits(self) -> "Traits":
        from coview.nn import Traits

        return Traits.of(self.module)

    @property
    def dtype(self) -> type:
        # The dtypes of NumPy and of PyTorch both print with this suffix.
        is_double = any(str(values.dtype).endswith("float64") for values in self._list_parameters())
        return np.float64 if is_double else np.float32

    @cached_property
    def flops_per_row(self) -> int:
        """An estimate, in which a convolution uses each weight at many pixels."""
        pixel_count = max(math.prod(self.input_shape[-2:]), self.output_dim) // 32 if self._convolves else 0
        return 2 * sum(math.prod(values.shape) for values in self._list_parameters()) * (pixel_count + 1)

    @property
    def inference_batch_size(self) -> int:
        """Few enough rows for the activations to stay in cache, but enough to amortize reading weights."""
        values_per_row = max(math.prod(self.input_shape), self.output_dim, 512)
        return max(2**17 // values_per_row, 8) if self._convolves else max(2**20 // values_per_row, 96)

    def forward(self, rows: "Tensor") -> "Tensor":
        """Call the module on flat rows, and flatten its output."""
        import torch

        inputs = rows.reshape(rows.shape[0], *self.input_shape)
        if self.module_config is not None and inputs.ndim == 4:
            # The permutation also marks one-channel images as channels-last, which oneDNN runs faster.
            inputs = inputs.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format)
            inputs = inputs.permute(0, 3, 1, 2)
        return self.module(inputs).flatten(1)

    def forward_sparse(self, rows: CenteredSparseMatrix, noise: "Tensor | None" = None) -> "Tensor":
        import torch

        module: Any = self.module
        parameter = next(module.parameters())
        matrix = rows.matrix.tocoo()
        indices = torch.from_numpy(np.stack([matrix.row, matrix.col]).astype(np.int64))
        values = torch.from_numpy(matrix.data)
        tensor = torch.sparse_coo_tensor(indices, values, matrix.shape, check_invariants=False)
        return module.from_sparse(tensor.to(parameter), torch.from_numpy(rows.offset).to(parameter), noise)

    def __call__(self, rows: Array) -> Array:
        if isinstance(rows, CenteredSparseMatrix):
            # Each batch would repeat SciPy's copy of the first layer's transposed weights.
            return forward_dense(rows, self.weights, self.module_config or {})
        # ONNX Runtime lacks many layers in float64.
        rows = cast_array(rows, np.float32 if is_tracing() else self.dtype)
        if not self.is_dense:
            return self._call_module(rows)
        weights = get_cached_upload(
            self,
            (rows.device, rows.dtype),
            lambda: {name: convert_if_tensor(values, rows) for name, values in self.weights.items()},
        )
        forward = partial(forward_dense, weights=weights, config=self.module_config or {})
        return map_row_batches(forward, rows, self.inference_batch_size)

    def to_record(self) -> dict[str, Any]:
        return super().to_record() | {"weights": self.weights}

    @classmethod
    def from_record(cls, fields: dict[str, Any], module: "nn.Module | None" = None) -> Any:
        """For a custom network, return a function that `load` calls with the user's module."""
        network = cls(fields["weights"], fields["recipe"], fields["input_shape"], fields["width"])
        config = network.module_config
        if config is None and module is None:
            return lambda custom_module: cls.from_record(fields, deepcopy(custom_module).cpu())
        if config is not None and network.is_dense:
            validate_dense_weights(network.weights, config, math.prod(network.input_shape), fields["width"])
            return network
        from coview.nn.construction import load_module

        return replace(network, module_or_weights=load_module(config, network.weights, module))

    @property
    def _convolves(self) -> bool:
        return not self.is_dense and self.traits.images

    def _list_parameters(self) -> list[Array]:
        if isinstance(self.module_or_weights, dict):
            return [values for name, values in self.weights.items() if name.endswith(("weight", "bias"))]
        return list(self.module.parameters())

    def _call_module(self, rows: Array) -> Array:
        import torch

        inputs = rows if is_tensor(rows) else torch.from_numpy(np.require(rows, requirements=["C", "W"]))

        def copy_to_device() -> Network:
            module = deepcopy(self.module).to(inputs.device, inputs.dtype).requires_grad_(False)
            return replace(self, module_or_weights=module)

        network = self
        if inputs.device.type != "cpu" or is_tracing():
            network = get_cached_upload(self, (inputs.device, inputs.dtype), copy_to_device)
        with torch.no_grad(), disable_tf32(inputs.device):
            outputs = map_row_batches(network.forward, inputs, self.inference_batch_size)
        return outputs if is_tensor(rows) else to_numpy(outputs)


def check_network_size(parameter_count: int) -> None:
    """Raise if networks with this many parameters in total cannot be trained."""
    job = f"Training {parameter_count:,} weights"
    remedy = "Use smaller hidden_layer_sizes."
    if parameter_count > MAX_PARAMETERS:
        raise ValueError(f"{job} is past the limit of {MAX_PARAMETERS:,}. {remedy}")
    # Six float32 copies: weights, gradients, two optimizer moments, and the initial and best states.
    check_memory(24 * parameter_count, job, remedy)
