"""Pretraining with stacked restricted Boltzmann machines (Hinton and Salakhutdinov, 2006)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from coview.nn.networks import BoundedMLP
from coview.runtime.progress import track_progress
from coview.training.optimizer import SGD_WEIGHT_DECAY
from coview.training.view_networks import ViewNetworks

#: The limit on the values of one view in the pretraining sample.
MAX_PRETRAINING_ELEMENTS = 2**26
# The first gradients are large, and full momentum would saturate the hidden units.
_WARMUP_MOMENTUM = 0.5
_WARMUP_STEPS = 500
# Whitening a component of lower variance would take weights that make training unstable.
_MIN_VARIANCE = 0.05


@dataclass
class RestrictedBoltzmannMachine:
    """A Bernoulli RBM, with `weights` shaped (hidden, visible)."""

    weights: Tensor
    hidden_bias: Tensor
    visible_bias: Tensor

    @classmethod
    def fit(
        cls,
        rows: Tensor,
        n_hidden: int,
        epochs: int,
        generator: torch.Generator,
        batch_size: int = 100,
        learning_rate: float = 0.1,
        momentum: float = 0.9,
    ) -> Self:
        """Train on values in [0, 1] by one-step contrastive divergence.

        The gradients are centered (Montavon and Müller, 2012). Otherwise inputs with a high mean, such as
        noisy images, drive every hidden activation to zero.
        """
        weights = rows.new_empty(n_hidden, rows.shape[1]).normal_(std=0.01, generator=generator)
        visible_mean = rows.mean(dim=0)
        machine = cls(weights, -weights @ visible_mean, visible_mean.logit(eps=1e-3) - weights.sum(dim=0) / 2)
        parameters = [weights, machine.hidden_bias, machine.visible_bias]
        velocities = [torch.zeros_like(parameter) for parameter in parameters]
        rate = learning_rate / batch_size
        orders = (torch.randperm(len(rows), generator=generator, device=rows.device) for _ in range(epochs))
        for step, indices in enumerate(batch for order in orders for batch in order.split(batch_size)):
            visible = rows[indices]
            hidden = machine.compute_hidden_logits(visible).sigmoid_()
            hidden_sample = torch.bernoulli(hidden, generator=generator)
            reconstruction = torch.addmm(machine.visible_bias, hidden_sample, weights).sigmoid_()
            hidden_mean = hidden.mean(dim=0)
            negative_hidden = machine.compute_hidden_logits(reconstruction).sigmoid_()
            hidden_terms = torch.cat([hidden - hidden_mean, hidden_mean - negative_hidden])
            visible_terms = torch.cat([visible, reconstruction]) - visible_mean
            step_momentum = _WARMUP_MOMENTUM if step < _WARMUP_STEPS else momentum
            velocities[0].addmm_(hidden_terms.T, visible_terms, beta=step_momentum, alpha=rate)
            velocities[0].sub_(weights, alpha=learning_rate * SGD_WEIGHT_DECAY)
            velocities[1].mul_(step_momentum).add_(hidden_terms.sum(dim=0), alpha=rate)
            velocities[2].mul_(step_momentum).add_((visible - reconstruction).sum(dim=0), alpha=rate)
            for parameter, velocity in zip(parameters, velocities, strict=True):
                parameter += velocity
            machine.hidden_bias -= velocities[0] @ visible_mean
            machine.visible_bias -= hidden_mean @ velocities[0]
        return machine

    def compute_hidden_logits(self, visible: Tensor) -> Tensor:
        return torch.addmm(self.hidden_bias, visible, self.weights.T)


@torch.no_grad()
def pretrain_networks(
    view_networks: Sequence[ViewNetworks], views: Sequence[Tensor], epochs: int, seed: int
) -> None:
    """Initialize each encoder from its view's RBM stack, and each decoder from its target's in reverse.

    The embedding starts as the principal components of the top RBM, which a linear autoencoder would learn.
    """
    generator = torch.Generator(views[0].device).manual_seed(seed)
    hidden_layers = {}
    for networks in view_networks:
        hidden_layers[networks.view_index] = _get_linear_layers(networks.encoder.module)[:-1]
        for target, decoder in networks.decoders.items():
            hidden_layers.setdefault(target, _get_linear_layers(decoder.module)[-2::-1])
    bounds = [BoundedMLP.compute_bounds(rows) for rows in views]
    stacks: list[list[RestrictedBoltzmannMachine]] = [[] for _ in views]
    top_logits = []
    with track_progress("Pretraining", sum(map(len, hidden_layers.values()))) as advance_progress:
        for view, (low, extent) in enumerate(bounds):
            visible = (views[view] - low) / extent
            for layer in hidden_layers[view]:
                machine = RestrictedBoltzmannMachine.fit(visible, layer.out_features, epochs, generator)
                stacks[view].append(machine)
                logits = machine.compute_hidden_logits(visible)
                visible = logits.sigmoid()
                advance_progress(1, "")
            top_logits.append(logits)
    for networks in view_networks:
        first, *middle, last = _get_linear_layers(networks.encoder.module)
        bottom, *upper = stacks[networks.view_index]
        low, extent = bounds[networks.view_index]
        _set_parameters(first, bottom.weights / extent, bottom.hidden_bias - bottom.weights @ low / extent)
        for layer, machine in zip(middle, upper, strict=True):
            _set_parameters(layer, machine.weights, machine.hidden_bias)
        embeddings = _initialize_from_pca(last, top_logits[networks.view_index].sigmoid())
        for target, decoder in networks.decoders.items():
            first, *later = _get_linear_layers(decoder.module)
            # The embeddings are whitened, so the least-squares weights are covariances.
            logits = top_logits[target]
            _set_parameters(first, logits.T @ embeddings / len(embeddings), logits.mean(dim=0))
            for layer, machine in zip(later, reversed(stacks[target]), strict=True):
                _set_parameters(layer, machine.weights.T, machine.visible_bias)


def _initialize_from_pca(layer: nn.Linear, rows: Tensor) -> Tensor:
    """Make `layer` compute the whitened principal components of `rows`, and return them."""
    mean = rows.mean(dim=0)
    centered = rows - mean
    variances, axes = torch.linalg.eigh((centered.T @ centered).double() / len(rows))
    weights = (axes / variances.clamp_min(_MIN_VARIANCE).sqrt()).T.flip(0)[: layer.out_features].to(rows)
    _set_parameters(layer, weights, -weights @ mean)
    return centered @ weights.T


def _get_linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]


def _set_parameters(layer: nn.Linear, weights: Tensor, bias: Tensor) -> None:
    layer.weight.copy_(weights)
    layer.bias.copy_(bias)
