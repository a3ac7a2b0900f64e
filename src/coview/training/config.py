"""Resolves the "auto" parameters of the deep methods.

The architecture and the optimizer depend on the size of the whole dataset, so that a fit on a subsample
evaluates the model of the final fit. The number of steps depends on the rows that are trained on.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from coview.data.dataset import MultiViewDataset
from coview.features.network import Network
from coview.nn.networks import ACTIVATIONS, Traits
from coview.runtime.parameters import (
    broadcast_per_view,
    is_auto,
    validate_choice,
    validate_float,
    validate_int,
)
from coview.training.input_basis import InputBasis
from coview.training.optimizer import SGD_WEIGHT_DECAY
from coview.training.view_networks import ViewNetworks

Params = Mapping[str, Any]

#: A step of fewer operations is bound by the interpreter: neither threads nor bfloat16 speed it up.
COMPUTE_BOUND_OPERATIONS = 2e7
#: Adam's first steps move every weight by the full learning rate, which makes a wide network diverge.
MIN_WARMUP_STEPS = 30
_WARMUP_FRACTION = 0.15
_MAX_EVALUATIONS = 40
_MIN_VALIDATION_ROWS = 20
# With more components, networks are shallower and train for fewer steps.
_WIDE_EMBEDDING_THRESHOLD = 64
# Up to this image size, a dense decoder is cheaper than a convolutional one.
_MAX_DENSE_DECODER_OUTPUTS = 4096
_NETWORK_KINDS = ("auto", "mlp", "conv")


@dataclass(frozen=True)
class Architecture:
    """The settings of the built-in networks."""

    row_count: int
    is_image_view: list[bool]
    hidden_layer_sizes: list[int] | None
    conv_channels: int
    activation: str
    batch_norm: bool
    #: Whether dense networks get GELU, strong weight decay and no batch normalization, which biases them
    #: towards linear maps. With ReLU and batch normalization they overfit a few thousand noisy rows.
    near_linear: bool
    glorot_init: bool
    pretraining_epochs: int

    @classmethod
    def from_params(cls, params: Params, dataset: MultiViewDataset) -> "Architecture":
        row_count = dataset.original_row_count or dataset.total_row_count
        encoders = broadcast_per_view("encoder", params["encoder"], len(dataset.sources))
        is_image_view = [
            _is_image_network(encoder, schema.shape)
            for encoder, schema in zip(encoders, dataset.schemas, strict=True)
        ]
        hidden_sizes = None
        if not is_auto(params["hidden_layer_sizes"]):
            sizes = np.atleast_1d(params["hidden_layer_sizes"]).tolist()
            hidden_sizes = [validate_int("Each of hidden_layer_sizes", size) for size in sizes]
        activation = validate_choice("activation", params["activation"], ("auto", *ACTIVATIONS))
        batch_norm = validate_choice("batch_norm", params["batch_norm"], ("auto", True, False))
        glorot_init = validate_choice("init", params["init"], ("auto", "glorot")) == "glorot"
        is_dense = not any(is_image_view) and not any(isinstance(encoder, nn.Module) for encoder in encoders)
        pretraining_epochs = validate_int("pretraining_epochs", params["pretraining_epochs"], minimum=0)
        if pretraining_epochs:
            _check_pretrainable(params, is_dense and hidden_sizes != [], len(encoders))
            activation = "logistic"
            batch_norm = False
        # More than two hidden layers train poorly without normalization.
        is_shallow = (hidden_sizes is None or 1 <= len(hidden_sizes) <= 2) and batch_norm in ("auto", False)
        near_linear = is_dense and is_shallow and activation != "identity" and row_count < 20_000
        if activation == "auto":
            activation = "gelu" if near_linear else "relu"
        default_channels = 32 if row_count >= 10_000 else 16
        return cls(
            row_count=row_count,
            is_image_view=is_image_view,
            hidden_layer_sizes=hidden_sizes,
            conv_channels=validate_int("conv_channels", params["conv_channels"], auto=default_channels),
            activation=activation,
            batch_norm=not near_linear if batch_norm == "auto" else bool(batch_norm),
            near_linear=near_linear,
            glorot_init=glorot_init,
            pretraining_epochs=pretraining_epochs,
        )

    def build_encoder(
        self, encoder: Any, shape: tuple[int, ...], n_outputs: int, seed: int, has_shortcut: bool
    ) -> Network:
        if isinstance(encoder, nn.Module):
            return Network.from_module("encoder", encoder, shape, n_outputs)
        config: dict[str, Any]
        if _is_image_network(encoder, shape):
            shape = (1, *shape)[-3:]
            hidden_sizes = [max(4 * self.conv_channels, 2 * n_outputs)]
            config = {"kind": "ConvEncoder", "shape": shape, "channels": self.conv_channels, "depth": 2}
        else:
            shape = (math.prod(shape),)
            hidden_sizes = self._choose_hidden_sizes(shape[0], n_outputs)
            config = {"kind": "ShortcutMLP" if has_shortcut else "MLP", "n_inputs": shape[0]}
        if self.hidden_layer_sizes is not None:
            hidden_sizes = self.hidden_layer_sizes
        config |= {"n_outputs": n_outputs, "hidden": hidden_sizes}
        return self._build_network(config, shape, n_outputs, seed)

    def build_decoder(self, decoder: Any, n_inputs: int, shape: tuple[int, ...], seed: int) -> Network:
        n_outputs = math.prod(shape)
        if isinstance(decoder, nn.Module):
            return Network.from_module("decoder", decoder, (n_inputs,), n_outputs)
        validate_choice("decoder, if not a torch.nn.Module,", decoder, (*_NETWORK_KINDS, "bounded"))
        is_bounded = decoder == "bounded" or self.pretraining_epochs > 0
        prefers_conv = decoder == "conv" or n_outputs > _MAX_DENSE_DECODER_OUTPUTS
        config: dict[str, Any]
        if prefers_conv and not is_bounded and _is_image_network(decoder, shape):
            channels = max(self.conv_channels // 2, 1)
            config = {"kind": "ConvDecoder", "shape": (1, *shape)[-3:], "channels": channels}
        else:
            hidden_sizes = self.hidden_layer_sizes
            if hidden_sizes is None:
                hidden_sizes = self._choose_hidden_sizes(n_outputs, n_inputs)
                if not (self.near_linear or self.pretraining_epochs):
                    hidden_sizes = hidden_sizes[1:3]
            kind = "BoundedMLP" if is_bounded else "MLP"
            config = {"kind": kind, "n_outputs": n_outputs, "hidden": hidden_sizes[::-1]}
        return self._build_network(config | {"n_inputs": n_inputs}, (n_inputs,), n_outputs, seed)

    def _build_network(self, config: dict, shape: tuple[int, ...], n_outputs: int, seed: int) -> Network:
        config = config | {"activation": self.activation, "batch_norm": self.batch_norm}
        return Network.from_config(config, shape, n_outputs, seed, self.glorot_init)

    def _choose_hidden_sizes(self, n_features: int, n_components: int) -> list[int]:
        """Halve the width at each layer, which limits the capacity to memorize single pairs."""
        if self.near_linear:
            width = 256 if n_features > 100 and self.row_count >= 1000 else 128
            depth = 2
        else:
            target_width = min(2 * math.sqrt(self.row_count), max(128, 2 * n_features), 512)
            width = 2 ** round(math.log2(max(target_width, 64)))
            depth = 3 if width < 256 else 4
            # If the embedding is too wide for the layers to narrow, more layers only cost time.
            if n_components > max(width // 2, _WIDE_EMBEDDING_THRESHOLD):
                depth = 2
        return [max(width >> layer, 32, 2 * n_components) for layer in range(depth)]


@dataclass(frozen=True)
class TrainingConfig:
    """The settings of one run of the training loop."""

    batch_size: int
    chunk_size: int
    dtype: torch.dtype
    step_count: int
    evaluation_interval: int
    learning_rate: float
    weight_decay: float
    optimizer: str
    momentum: float
    constant_learning_rate: bool
    #: The size of a separate batch for the reconstruction loss; 0 uses the main batch.
    reconstruction_batch_size: int
    #: `step_count` as a fraction of its default, capped at 1.
    schedule_fraction: float
    #: The schedule is compressed to end within this many seconds.
    time_budget: float

    @classmethod
    def from_params(
        cls,
        params: Params,
        architecture: Architecture,
        view_networks: Sequence[ViewNetworks],
        bases: Sequence[InputBasis],
        *,
        row_count: int,
        sample_fraction: float,
        n_components: int,
        solver: str,
        device: torch.device,
    ) -> "TrainingConfig":
        """The `row_count` training rows are a `sample_fraction` of those of the whole dataset."""
        full_row_count = round(row_count / sample_fraction)
        encoders = [networks.encoder for networks in view_networks]
        batch_size = _resolve_batch_size(params, row_count, full_row_count, n_components, solver)
        steps_per_epoch = row_count // batch_size
        has_images = any(encoder.traits.images for encoder in encoders)
        default_steps = _get_default_step_count(row_count, full_row_count, n_components, solver, has_images)
        default_epochs = math.ceil(default_steps / steps_per_epoch)
        epochs = validate_int("max_epochs", params["max_epochs"], auto=default_epochs)
        epochs_per_evaluation = math.ceil(epochs / _MAX_EVALUATIONS) if is_auto(params["max_epochs"]) else 1

        optimizer = validate_choice("optimizer", params["optimizer"], ("adamw", "sgd"))
        if optimizer == "sgd":
            default_rate = 0.01
            default_decay = SGD_WEIGHT_DECAY
        else:
            default_rate = _get_default_adamw_rate(view_networks, bases)
            default_decay = 30 / math.sqrt(full_row_count) if architecture.near_linear else 0.1
        schedule = validate_choice("schedule", params["schedule"], ("triangular", "constant"))

        reconstruction_rows = params.get("reconstruction_batch_size")
        if reconstruction_rows is not None:
            reconstruction_rows = validate_int("reconstruction_batch_size", reconstruction_rows, minimum=2)
        time_budget = math.inf
        if params["time_budget"] is not None:
            time_budget = validate_float("time_budget", params["time_budget"], positive=True)
        default_chunk_size = 32 * min(encoder.inference_batch_size for encoder in encoders)
        operation_count = batch_size * max(networks.operation_count for networks in view_networks)
        return cls(
            batch_size=batch_size,
            chunk_size=validate_int("chunk_size", params["chunk_size"], auto=default_chunk_size, minimum=4),
            dtype=_resolve_dtype(params["precision"], operation_count, device),
            step_count=epochs * steps_per_epoch,
            evaluation_interval=epochs_per_evaluation * steps_per_epoch,
            learning_rate=validate_float(
                "learning_rate", params["learning_rate"], auto=default_rate, positive=True
            ),
            weight_decay=validate_float("weight_decay", params["weight_decay"], auto=default_decay),
            optimizer=optimizer,
            momentum=validate_float("momentum", params["momentum"], upper_bound=1),
            constant_learning_rate=schedule == "constant",
            reconstruction_batch_size=min(reconstruction_rows or 0, row_count),
            schedule_fraction=min(epochs * steps_per_epoch / default_steps, 1),
            time_budget=time_budget,
        )

    def compute_learning_rate(self, step: float) -> float:
        """Unless it is constant, the learning rate warms up linearly and then decays linearly to zero."""
        if self.constant_learning_rate:
            return self.learning_rate
        warmup = (step + 1) / _WARMUP_FRACTION
        decay = (self.step_count - step) / (1 - _WARMUP_FRACTION)
        factor = min(1, min(warmup, decay) / self.step_count, (step + 1) / MIN_WARMUP_STEPS)
        return self.learning_rate * factor


def compute_validation_size(params: Params, row_count: int, n_components: int) -> int:
    """Return a fifth of a small dataset, enough rows of a large one to rank epochs, or 0 for no split."""
    stopping = validate_choice("early_stopping", params["early_stopping"], ("auto", True, False, "loss"))
    fraction = validate_float(
        "validation_fraction", params["validation_fraction"], auto=None, positive=True, upper_bound=1
    )
    if fraction is not None:
        return max(round(fraction * row_count), 1)
    size = min(row_count // 5, max(500, 5 * n_components, min(row_count // 50, 5000)))
    if stopping == "auto" and (size <= n_components or size < _MIN_VALIDATION_ROWS):
        return 0
    return min(max(size, n_components + 2), row_count)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16 without emulation."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def _resolve_dtype(precision: Any, operation_count: int, device: torch.device) -> torch.dtype:
    if validate_choice("precision", precision, ("auto", "bfloat16", "float32", "float64")) != "auto":
        return getattr(torch, precision)
    is_compute_bound = operation_count > COMPUTE_BOUND_OPERATIONS
    return torch.bfloat16 if is_compute_bound and has_bfloat16(device) else torch.float32


def _resolve_batch_size(
    params: Params, row_count: int, full_row_count: int, n_components: int, solver: str
) -> int:
    default = min(_get_default_batch_size(full_row_count, n_components, solver), row_count)
    # A dataset of few batches is divided evenly, so that almost no rows are left over.
    if row_count <= 8 * default:
        default = row_count // (row_count // default)
    batch_size = validate_int("batch_size", params["batch_size"], auto=default)
    if batch_size <= n_components:
        raise ValueError(f"batch_size={batch_size} must be larger than n_components={n_components}.")
    return min(batch_size, row_count)


def _get_default_batch_size(row_count: int, n_components: int, solver: str) -> int:
    """Enough rows to estimate the embeddings' covariance; more for the trace loss, which inverts it."""
    minimum = 128 if row_count < 10_000 else 256 if row_count < 200_000 else 512
    return max(minimum, (80 if solver == "trace" else 4) * n_components)


def _get_default_step_count(
    row_count: int, full_row_count: int, n_components: int, solver: str, has_images: bool
) -> float:
    """Steps grow with the square root of the rows: many epochs of a small dataset, few of a large one."""
    steps = np.clip(round((14 if has_images else 26) * math.sqrt(row_count)), 200, 12_000)
    # A batch that is enlarged for the whole dataset, or for a wide embedding, must not lengthen the run.
    batch_size = _get_default_batch_size(full_row_count, n_components, solver)
    steps *= _get_default_batch_size(row_count, n_components, solver) / batch_size
    if solver != "trace" and n_components > _WIDE_EMBEDDING_THRESHOLD:
        steps *= _get_default_batch_size(full_row_count, _WIDE_EMBEDDING_THRESHOLD, solver) / batch_size
    return steps


def _get_default_adamw_rate(view_networks: Sequence[ViewNetworks], bases: Sequence[InputBasis]) -> float:
    all_networks = [network for networks in view_networks for network in networks.all_networks]
    if all(network.traits.normalised for network in all_networks):
        return 8e-3
    # Without batch normalization, the effect of a step grows with the largest fan-in.
    fan_ins = [
        math.prod(weight.shape[1:]) for network in all_networks for weight in network.module.parameters()
    ]
    fan_ins += [basis.pipeline.preprocessed_width for basis in bases if basis.basis is not None]
    return float(np.clip(0.06 / math.sqrt(max(fan_ins, default=1)), 1e-3, 2e-2))


def _check_pretrainable(params: Params, has_dense_hidden_layers: bool, n_views: int) -> None:
    decoders = broadcast_per_view("decoder", params.get("decoder", "auto"), n_views)
    requirements = {
        "encoder='mlp' with hidden layers": has_dense_hidden_layers,
        "activation='logistic'": params["activation"] in ("auto", "logistic", "sigmoid"),
        "batch_norm=False": params["batch_norm"] in ("auto", False),
        "decoder='bounded'": all(decoder in ("auto", "bounded") for decoder in decoders),
    }
    unmet = [requirement for requirement, is_met in requirements.items() if not is_met]
    if unmet:
        raise ValueError(f"pretraining_epochs needs {' and '.join(unmet)}.")


def _is_image_network(network: Any, shape: tuple[int, ...]) -> bool:
    if isinstance(network, nn.Module):
        return len(shape) in (2, 3) and Traits.of(network).images
    if validate_choice("encoder, if not a torch.nn.Module,", network, _NETWORK_KINDS) == "mlp":
        return False
    if len(shape) == 3 and shape[2] <= 4 < shape[0]:
        raise ValueError(
            f"Images must be shaped (n, channels, height, width), but these rows of shape {shape} seem to "
            "have their channels last. Pass numpy.moveaxis(images, -1, 1), or use encoder='mlp'."
        )
    if network == "conv" and len(shape) not in (2, 3):
        raise ValueError(
            f"'conv' needs arrays shaped (n, h, w) or (n, c, h, w); the rows have shape {shape}."
        )
    # Arrays with a side of 1 are more likely stacked measurements than images.
    return network == "conv" or (len(shape) in (2, 3) and min(shape[-2:]) > 1)
