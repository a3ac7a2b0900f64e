"""Random augmentation of training rows, which keeps networks from memorizing pairs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from coview.runtime.parameters import validate_float
from coview.training.input_basis import InputBasis

_NOISE_POOL_SIZE = 2**20
# A strong association may come with weak ones, which would be memorized without any noise.
_MAX_NOISE_REDUCTION = 40


@dataclass(frozen=True)
class NoiseSensitivity:
    """Variance added by unit noise, and by a dropout rate of 0.5, as a fraction of the allowed maximum."""

    noise: float = 0.0
    dropout: float = 0.0

    def limit_augmentation(self, noise: float, dropout: float) -> tuple[float, float]:
        """Reduce `noise` and `dropout` together until the added variance is within the maximum."""
        added_variance = self.noise * noise**2 + self.dropout * dropout / (1 - dropout)
        factor = 1 / min(max(added_variance, 1), _MAX_NOISE_REDUCTION)
        return noise * factor**0.5, dropout * factor


@dataclass(frozen=True)
class AugmentationConfig:
    """The noise's standard deviation, the dropout rate, and an image's maximum shift (pixels) and zoom."""

    noise: float = 0.0
    dropout: float = 0.0
    shift: float = 0.0
    zoom: float = 0.0

    @classmethod
    def from_params(
        cls,
        params: Mapping[str, Any],
        basis: InputBasis,
        sensitivity: NoiseSensitivity,
        *,
        row_count: int,
        is_linear: bool,
        is_image: bool,
        schedule_fraction: float,
    ) -> "AugmentationConfig":
        """Resolve one view's "auto" parameters."""
        noise = dropout = shift = zoom = 0.0
        if is_image and not is_linear:
            noise = min(30 / math.sqrt(row_count), 0.5)
            side = min(basis.shape[-2:])
            # Resampling blurs a smaller image more than it varies it.
            if side >= 16:
                shift = side / 16
                zoom = 0.12
        elif not is_linear:
            # Noise acts as a ridge, so it grows with the columns per row. Few columns have no redundancy.
            ratio = basis.n_features / row_count
            noise = min(4 * math.sqrt(ratio), max(math.sqrt(basis.n_features) / 12, 5 * ratio), 1)
            if basis.n_features >= 64 and basis.basis is None:
                dropout = min(0.4 * noise, 0.2)
        scale = basis.scale_factor
        input_std = math.sqrt(basis.pipeline.scaler.variance / basis.n_features)
        noise, dropout = sensitivity.limit_augmentation(noise * input_std * scale, dropout)
        # A short run overfits less, and augmentation slows its convergence.
        strength = math.sqrt(schedule_fraction)
        noise = scale * validate_float("input_noise", params["input_noise"], auto=noise * strength / scale)
        dropout = validate_float(
            "input_dropout", params["input_dropout"], auto=dropout * strength, upper_bound=1
        )
        shift = validate_float("max_shift", params["max_shift"], auto=shift * strength)
        zoom = validate_float("max_zoom", params["max_zoom"], auto=zoom * strength, upper_bound=1)
        return cls(noise, dropout, shift, zoom) if is_image else cls(noise, dropout)


class Augmenter:
    """Augments batches of flattened rows, up to the size of `template` and with its dtype and device.

    Fresh noise would cost as much as a small forward pass, so each batch takes a random slice of a pool.
    """

    def __init__(
        self, config: AugmentationConfig, shape: tuple[int, ...], template: Tensor, seed: int
    ) -> None:
        self._config = config
        self._shape = shape
        generator = torch.Generator().manual_seed(seed)
        pool_size = template.numel() + min(_NOISE_POOL_SIZE, 64 * template.numel())
        if config.noise:
            self._noise_pool = (torch.randn(pool_size, generator=generator) * config.noise).to(template)
        if config.dropout:
            is_kept = torch.rand(pool_size, generator=generator) >= config.dropout
            self._dropout_mask_pool = (is_kept / (1 - config.dropout)).to(template)

    def __call__(self, rows: Tensor, rng: np.random.Generator) -> Tensor:
        if (self._config.shift or self._config.zoom) and len(rows):
            rows = self._apply_random_affine(rows, rng)
        if self._config.dropout:
            rows = rows * _sample_pool_slice(self._dropout_mask_pool, rows, rng)
        if self._config.noise:
            rows = rows + _sample_pool_slice(self._noise_pool, rows, rng)
        return rows

    def _apply_random_affine(self, rows: Tensor, rng: np.random.Generator) -> Tensor:
        height, width = self._shape[-2:]
        images = rows.view(len(rows), -1, height, width).to(torch.promote_types(rows.dtype, torch.float32))
        draws = torch.from_numpy(rng.uniform(-1, 1, (2, 2, len(rows), 1))).to(images, non_blocking=True)
        axes = []
        for side, (zoom, shift) in zip((width, height), draws, strict=True):
            centers = torch.linspace(1 / side - 1, 1 - 1 / side, side, dtype=draws.dtype, device=draws.device)
            axes.append(centers * (1 + self._config.zoom * zoom) + 2 * self._config.shift / side * shift)
        grid = torch.stack(torch.broadcast_tensors(axes[0][:, None, :], axes[1][:, :, None]), dim=3)
        resampled = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return resampled.flatten(1).to(rows.dtype)


def _sample_pool_slice(pool: Tensor, rows: Tensor, rng: np.random.Generator) -> Tensor:
    start = int(rng.integers(len(pool) - rows.numel() + 1))
    return pool[start : start + rows.numel()].view(rows.shape)
