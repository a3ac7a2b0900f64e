"""The built-in encoders and decoders."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "logistic": nn.Sigmoid,
    "sigmoid": nn.Sigmoid,
    "identity": nn.Identity,
}
# Convolutions halve an image until it is no larger than this.
_MAX_FINAL_SIDE = 4


@dataclass(frozen=True)
class Traits:
    """The properties of a network that training depends on. A module may declare them as `traits`.

    Attributes:
        images: It is convolutional, so its rows get a channel axis, per-channel scaling and random shifts.
        normalised: It has batch normalization, which allows a higher learning rate.
        linear: It is a linear map, for which input noise would act as a ridge penalty.
        output: The name of its last dense layer, which stays in float32 and gets a lower learning rate
            if it is wide.
        shortcut: The name of a dense layer from its inputs to its outputs, whose rate is lower still.
    """

    images: bool = False
    normalised: bool = False
    linear: bool = False
    output: str | None = None
    shortcut: str | None = None

    @classmethod
    def of(cls, module: nn.Module) -> "Traits":
        """Return the traits that the module declares, or else infer them from its layers."""
        if isinstance(declared := getattr(module, "traits", None), cls):
            return declared
        layers = _get_leaf_modules(module)
        return cls(
            images=any(isinstance(layer, nn.Conv2d) for layer in layers.values()),
            normalised=any(hasattr(layer, "running_mean") for layer in layers.values()),
            linear=len(layers) <= 2,
            output=next((name for name in reversed(layers) if isinstance(layers[name], nn.Linear)), None),
        )


class MLP(nn.Sequential):
    """A multilayer perceptron; with no hidden layers, a linear map.

    Args:
        n_inputs: Values per row; rows of any shape are flattened.
        n_outputs: Outputs per row.
        hidden: The width of each hidden layer.
        activation: "relu", "gelu", "tanh", "logistic" (or "sigmoid") or "identity".
        batch_norm: Apply batch normalization to each hidden layer.
    """

    def __init__(
        self,
        n_inputs: int,
        n_outputs: int,
        hidden: Sequence[int] = (256, 256, 256),
        activation: str = "relu",
        batch_norm: bool = True,
    ) -> None:
        layers = _build_dense_layers([n_inputs, *hidden], n_outputs, activation, batch_norm)
        super().__init__(nn.Flatten(), *layers)
        linear = not hidden or activation == "identity"
        self.traits = Traits(normalised=batch_norm and bool(hidden), linear=linear, output=str(len(self) - 1))

    def from_sparse(self, rows: Tensor, offset: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return the outputs for `rows - offset`, without converting the sparse tensor `rows` to dense.

        `noise` is shaped (rows, first-layer width), and is equivalent to input noise of the same variance.
        """
        first, *later = list[Any](self)[1:]
        with torch.autocast(rows.device.type, enabled=False):
            hidden = torch.sparse.mm(rows, first.weight.T) + first(-offset)
            hidden = hidden if noise is None else hidden + noise * first.weight.norm(dim=1)
        for layer in later:
            hidden = layer(hidden)
        return hidden

    def rebased(self, basis: Tensor, *, outputs: bool = False) -> None:
        """Change the basis in place: the new inputs, or outputs, are `basis.T` times the current ones."""
        layer: Any = self[-1 if outputs else 1]
        dtype = layer.weight.dtype
        weight = layer.weight.detach().to(basis)
        layer.weight = nn.Parameter((basis.T @ weight if outputs else weight @ basis).to(dtype))
        layer.out_features, layer.in_features = layer.weight.shape
        if outputs:
            layer.bias = nn.Parameter((basis.T @ layer.bias.detach().to(basis)).to(dtype))


class BoundedMLP(nn.Module):
    """An `MLP` with the same arguments and a final logistic function, scaled to the range of its targets."""

    low: Tensor
    extent: Tensor

    def __init__(self, n_inputs: int, n_outputs: int, **layers: Any) -> None:
        super().__init__()
        unbounded = MLP(n_inputs, n_outputs, **layers)
        self.mlp = nn.Sequential(*unbounded, nn.Sigmoid())
        self.traits = Traits(normalised=unbounded.traits.normalised)
        self.register_buffer("low", torch.zeros(n_outputs))
        self.register_buffer("extent", torch.ones(()))

    def forward(self, embeddings: Tensor) -> Tensor:
        return torch.addcmul(self.low, self.mlp(embeddings), self.extent)

    @staticmethod
    def compute_bounds(rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the column minima and the largest range. Per-column ranges would inflate weak columns."""
        low, high = rows.aminmax(dim=0)
        return low, (high - low).max().clamp_min(torch.finfo(rows.dtype).eps)

    def fit_bounds(self, rows: Tensor) -> None:
        """Scale the outputs to the range of the targets `rows`."""
        for bound, value in zip((self.low, self.extent), self.compute_bounds(rows), strict=True):
            bound.copy_(value)


class ShortcutMLP(nn.Module):
    """A linear map plus an `MLP` with the same arguments, which can be initialized to a linear solution."""

    def __init__(self, n_inputs: int, n_outputs: int, **layers: Any) -> None:
        super().__init__()
        self.mlp = MLP(n_inputs, n_outputs, **layers)
        self.shortcut = MLP(n_inputs, n_outputs, hidden=())
        self.traits = replace(self.mlp.traits, output=f"mlp.{self.mlp.traits.output}", shortcut="shortcut.1")

    def forward(self, rows: Tensor) -> Tensor:
        return self.mlp(rows) + self.shortcut(rows)

    def from_sparse(self, rows: Tensor, offset: Tensor, noise: Tensor | None = None) -> Tensor:
        return self.mlp.from_sparse(rows, offset, noise) + self.shortcut.from_sparse(rows, offset)

    def rebased(self, basis: Tensor, *, outputs: bool = False) -> None:
        self.mlp.rebased(basis)
        self.shortcut.rebased(basis)

    @torch.no_grad()
    def initialize_shortcut(self, weights: Tensor) -> None:
        """Set the first outputs to `rows @ weights`. The rest stay random: at zero they get no gradient."""
        self.shortcut[-1].get_parameter("weight")[: weights.shape[1]] = weights.T
        self.mlp[-1].get_parameter("weight")[: weights.shape[1]] = 0


class ConvEncoder(nn.Sequential):
    """Strided convolutions down to a few pixels, then dense layers.

    Args:
        shape: (channels, height, width) of an image.
        n_outputs: Outputs per image.
        channels: The channels of the first stage. Each later stage doubles them, up to a factor of 4.
        depth: Convolutions per stage, after the first and before the last stage.
        hidden: The width of each dense layer.
        activation: As in `MLP`.
        batch_norm: As in `MLP`.
    """

    def __init__(
        self,
        shape: Sequence[int],
        n_outputs: int,
        channels: int = 32,
        depth: int = 2,
        hidden: Sequence[int] = (128,),
        activation: str = "relu",
        batch_norm: bool = True,
    ) -> None:
        layers: list[nn.Module] = []
        inputs = shape[0]
        sizes = _compute_stage_sizes(shape[1:])
        for stage in range(1, len(sizes)):
            outputs = channels * min(2 ** (stage - 1), 4)
            # A small image is convolved at full resolution first.
            strides = [1, 2] if stage == 1 and max(shape[1:]) < 16 else [2]
            if 1 < stage < len(sizes) - 1:
                strides += [1] * (depth - 1)
            for stride in strides:
                side = 5 if not layers and stride == 2 else 3
                layers.append(nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=not batch_norm))
                layers += _build_norm_and_activation(nn.BatchNorm2d, outputs, activation, batch_norm)
                inputs = outputs
        widths = [inputs * math.prod(sizes[-1]), *hidden]
        dense = _build_dense_layers(widths, n_outputs, activation, batch_norm)
        super().__init__(*layers, _FlattenPixels(), *dense)
        self.traits = Traits(True, batch_norm, linear=activation == "identity", output=str(len(self) - 1))


class ConvDecoder(nn.Sequential):
    """A dense layer, then transposed convolutions up to an image; arguments as in `ConvEncoder`."""

    def __init__(
        self,
        n_inputs: int,
        shape: Sequence[int],
        channels: int = 16,
        activation: str = "relu",
        batch_norm: bool = True,
    ) -> None:
        sizes = _compute_stage_sizes(shape[1:])[::-1]
        widths = [channels * min(2**stage, 4) for stage in reversed(range(len(sizes) - 1))] + [shape[0]]
        layers = [
            nn.Linear(n_inputs, widths[0] * math.prod(sizes[0])),
            nn.Unflatten(1, (widths[0], *sizes[0])),
        ]
        for (inputs, outputs), (height, width) in zip(pairwise(widths), sizes[1:], strict=True):
            layers += _build_norm_and_activation(nn.BatchNorm2d, inputs, activation, batch_norm)
            layers.append(nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, (1 - height % 2, 1 - width % 2)))
        super().__init__(*layers)
        self.traits = Traits(images=True, normalised=batch_norm)


def initialize_weights(module: nn.Module, seed: int, *, glorot: bool = False) -> nn.Module:
    """Initialize a module that is on the meta device, without using PyTorch's global generator."""
    generator = torch.Generator().manual_seed(seed)
    leaves = _get_leaf_modules(module).items()
    before_logistic = {
        f"{name}.weight"
        for (name, _), (_, following) in pairwise(leaves)
        if isinstance(following, nn.Sigmoid)
    }
    state = {}
    for name, tensor in module.state_dict().items():
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        values = state[name] = torch.zeros(tensor.shape, dtype=dtype)
        if tensor.ndim > 1 and glorot:
            # The logistic function has a quarter of the derivative that Glorot's rule assumes.
            nn.init.xavier_uniform_(values, 4 if name in before_logistic else 1, generator)
        elif tensor.ndim > 1:
            bound = math.prod(tensor.shape[1:]) ** -0.5
            values.uniform_(-bound, bound, generator=generator)
        elif name.endswith(("weight", "running_var")):
            values.fill_(1)
    module.load_state_dict(state, assign=True)
    return module


class _FlattenPixels(nn.Module):
    """Flattens in channels-last order, which avoids copying such images and their gradients."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1).flatten(1)


def _get_leaf_modules(module: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in module.named_modules() if not list(layer.children())}


def _build_norm_and_activation(norm: Any, width: int, activation: str, batch_norm: bool) -> list[nn.Module]:
    return [norm(width), ACTIVATIONS[activation]()] if batch_norm else [ACTIVATIONS[activation]()]


def _build_dense_layers(
    widths: Sequence[int], n_outputs: int, activation: str, batch_norm: bool
) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers.append(nn.Linear(inputs, outputs, bias=not batch_norm))
        layers += _build_norm_and_activation(nn.BatchNorm1d, outputs, activation, batch_norm)
    return [*layers, nn.Linear(widths[-1], n_outputs)]


def _compute_stage_sizes(size: Sequence[int]) -> list[tuple[int, int]]:
    """Return an image's size, followed by its size after each stride-2 stage."""
    sizes = [(size[0], size[1])]
    while len(sizes) == 1 or max(sizes[-1]) > _MAX_FINAL_SIDE:
        sizes.append((math.ceil(sizes[-1][0] / 2), math.ceil(sizes[-1][1] / 2)))
    return sizes
