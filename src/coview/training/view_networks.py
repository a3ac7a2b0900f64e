"""One view's encoder, the decoders of its embedding, and their optimizer."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from coview.data.blocks import CenteredSparseMatrix, with_sparse_values
from coview.features.network import Network
from coview.nn.losses import ReconstructionLoss
from coview.runtime.distributed import ProcessGroup
from coview.training.augmentation import AugmentationConfig, Augmenter
from coview.training.batches import MicroBatch
from coview.training.layer_overrides import LayerOverrideMode
from coview.training.optimizer import Optimizer

# Above these fan-ins, the learning rate of the output and shortcut layers is reduced in proportion. Adam
# moves every weight by about the same amount and their outputs are not normalized, so they would overshoot.
_OUTPUT_BASE_FAN_IN = 128
_SHORTCUT_BASE_FAN_IN = 16
_reconstruction_loss = ReconstructionLoss()


class ViewOutput(NamedTuple):
    embedding: Tensor
    #: The squared reconstruction error, summed over rows and decoders.
    error: Tensor | None


@dataclass
class ViewNetworks:
    """The views share only the loss on their embeddings, so each can run on a separate thread or rank."""

    view_index: int
    encoder: Network
    #: By the index of the reconstructed view.
    decoders: dict[int, Network]
    #: The `InputBasis.scale_factor` of each reconstructed view.
    target_scales: dict[int, float]
    #: Whether another rank trains these networks. They then output zeros, for an all-reduce to add to.
    is_remote: bool = False

    def __post_init__(self) -> None:
        self.all_networks = [self.encoder, *self.decoders.values()]
        self.module = nn.ModuleList(network.module for network in self.all_networks)
        self.operation_count = sum(network.flops_per_row for network in self.all_networks)
        self.has_custom_module = any(network.module_config is None for network in self.all_networks)

    def prepare_training(
        self, template: Tensor, augmentation: AugmentationConfig, seed: int, processes: ProcessGroup
    ) -> None:
        """Move to the device and dtype of `template`, which has the shape of the largest micro-batch.

        `processes` are the ranks that share each batch.
        """
        self.augmentation = augmentation
        self._augmenter = Augmenter(augmentation, self.encoder.input_shape, template, seed)
        self._processes = processes
        self._use_bfloat16 = template.dtype == torch.bfloat16
        self._embedding_dtype = torch.float32 if self._use_bfloat16 else template.dtype
        self.module.to(template.device, self._embedding_dtype)
        for network in self.all_networks:
            if network.module_config is not None and network.traits.images:
                for kernel in (parameter for parameter in network.module.parameters() if parameter.ndim == 4):
                    kernel.data = kernel.data.contiguous(memory_format=torch.channels_last)
        mode = LayerOverrideMode(self._get_encoder_weight(self.encoder.traits.output), processes)
        self._layer_overrides = mode if self._use_bfloat16 or processes.world_size > 1 else nullcontext()

    def create_optimizer(self, kind: str, momentum: float) -> None:
        self.parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        rate_scales: dict[Tensor, float] = dict.fromkeys(self.parameters, 1.0)
        traits = self.encoder.traits
        for layer, fan_in in ((traits.output, _OUTPUT_BASE_FAN_IN), (traits.shortcut, _SHORTCUT_BASE_FAN_IN)):
            weight = self._get_encoder_weight(layer)
            if kind == "adamw" and weight is not None and weight in rate_scales:
                rate_scales[weight] = min(1, fan_in / weight.shape[1])
        self._optimizer = Optimizer(rate_scales, kind, momentum)

    def _get_encoder_weight(self, layer: str | None) -> Tensor | None:
        return self.encoder.module.get_submodule(layer).get_parameter("weight") if layer else None

    def forward(
        self, batch: MicroBatch, rng: np.random.Generator | None = None, *, decode: bool = True
    ) -> ViewOutput:
        """Encode and decode a micro-batch, with augmentation if `rng` is given."""
        indices = batch.row_indices
        if self.is_remote:
            zeros = indices.new_zeros((len(indices), self.encoder.output_dim), dtype=self._embedding_dtype)
            return ViewOutput(zeros, zeros.sum() if decode and self.decoders else None)
        rows = batch.get_view(self.view_index)
        autocast = torch.autocast(indices.device.type, torch.bfloat16, enabled=self._use_bfloat16)
        with autocast, self._layer_overrides:
            if isinstance(rows, CenteredSparseMatrix):
                embedding = self._encode_sparse(rows, rng)
            else:
                embedding = self.encoder.forward(rows if rng is None else self._augmenter(rows, rng))
            if self._use_bfloat16:
                embedding = embedding.float()
            error = None
            for target, decoder in self.decoders.items() if decode else ():
                reconstruction = decoder.forward(embedding)
                expected = rows if target == self.view_index else batch.get_view(target)
                if isinstance(expected, CenteredSparseMatrix):
                    expected = torch.from_numpy(expected.toarray()).to(embedding)
                if batch.presence_masks is not None:
                    is_paired = (batch.presence_masks[self.view_index] & batch.presence_masks[target])[
                        indices
                    ]
                    reconstruction = reconstruction[is_paired]
                    expected = expected[is_paired]
                scale = len(expected) / self.target_scales[target] ** 2
                target_error = _reconstruction_loss(reconstruction, expected) * scale
                error = target_error if error is None else error + target_error
        return ViewOutput(embedding, error)

    def _encode_sparse(self, rows: CenteredSparseMatrix, rng: np.random.Generator | None) -> Tensor:
        """Dropout acts on the stored values only, and noise is added after the first layer."""
        if rng is None:
            return self.encoder.forward_sparse(rows)
        rate = self.augmentation.dropout
        mask = (rng.random(rows.matrix.nnz, np.float32) >= rate) / np.float32(1 - rate)
        masked = CenteredSparseMatrix(with_sparse_values(rows.matrix, rows.matrix.data * mask), rows.offset)
        weight = next(self.encoder.module.parameters())
        noise = torch.from_numpy(rng.standard_normal((len(rows), len(weight)), np.float32)).to(weight)
        return self.encoder.forward_sparse(masked, noise * self.augmentation.noise)

    def all_reduce_gradients(self) -> None:
        """Sum the gradients over the ranks in one collective operation."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        if self._processes.world_size > 1 and gradients:
            flattened = torch.cat([gradient.reshape(-1) for gradient in gradients])
            self._processes.all_reduce_tensor(flattened)
            totals = flattened.split([gradient.numel() for gradient in gradients])
            for gradient, total in zip(gradients, totals, strict=True):
                gradient.copy_(total.view(gradient.shape))

    def update_parameters(self, learning_rate: float, weight_decay: float) -> None:
        self._optimizer.step(learning_rate, weight_decay)

    def get_weights(self) -> dict[str, Tensor]:
        """Return the state dict, uncopied, with the view index as a prefix of each name."""
        return {f"{self.view_index}.{name}": tensor for name, tensor in self.module.state_dict().items()}

    def get_optimizer_state(self) -> dict[str, Tensor]:
        return {
            f"{self.view_index}.{name}.{index}": tensor
            for name, tensors in self._optimizer.state.items()
            for index, tensor in enumerate(tensors)
        }
