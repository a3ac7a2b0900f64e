"""Validation scores, for early stopping and for comparing networks with their linear initialization."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from coview.fitting.selection_rule import is_significant_gain
from coview.heads.pair_scorer import compute_held_out_bits
from coview.linalg.moments import Moments
from coview.linalg.solve import compute_embedding_ridges, solve_cca
from coview.nn.objectives import Objective
from coview.runtime.parameters import UpperBound
from coview.runtime.threads import ViewThreadPool
from coview.training.batches import MicroBatch
from coview.training.view_networks import ViewNetworks
from coview.training.view_sharding import ViewSharding

# Few negatives keep the frequent evaluations cheap.
_NEGATIVE_COUNT = 250
# The threshold is high because the best of many epochs is tested on the rows that selected it.
_MIN_GAIN_Z_SCORE = 3.5
# Few rows rarely reach that threshold, so this multiple of the baseline's bits needs a z-score of only 1.
_LARGE_GAIN_RATIO = 4
# With this many validation rows and as many columns as rows, the threshold doubles: the initialization is
# then well below linear CCA of all rows, and the best epoch's score has a large selection bias.
_SMALL_VALIDATION_SIZE = 50
# The relative gain in bits that passes the early-abort check.
_MIN_EARLY_GAIN = 0.02
# Below this, linear CCA is no useful fallback, and networks may need many steps to find an association.
_MIN_BASELINE_BITS = 0.1


@dataclass
class Validator:
    """Scores the networks on validation rows. Every rank holds the same rows."""

    view_networks: Sequence[ViewNetworks]
    threads: ViewThreadPool
    sharding: ViewSharding
    validation_rows: MicroBatch
    n_components: int

    def compute_loss_score(self, objective: Objective) -> float:
        """Return the negative validation loss."""
        embeddings, error = self._encode_views(self.validation_rows, decode=True)
        terms = objective.compute_embedding_losses(embeddings, self.validation_rows.presence_masks)
        return -float(terms.get("loss", 0)) - objective.reconstruction_weight * error / len(embeddings[0])

    def compute_information_score(self, training_rows: MicroBatch, total_variance: float) -> float:
        """Return the mean bits, discounted: a reconstruction error equal to `total_variance` halves them."""
        embeddings, error = self._encode_views(self.validation_rows, decode=True)
        bits = self.compute_row_information(training_rows, embeddings)
        return float(bits.mean()) / (1 + error / len(embeddings[0]) / total_variance)

    def compute_row_information(
        self, training_rows: MicroBatch, embeddings: list[Tensor] | None = None
    ) -> np.ndarray:
        """Return each validation row's InfoNCE bits, under a CCA of the embeddings of `training_rows`.

        A CCA of the validation embeddings themselves would find correlation in any small sample.
        """
        validation = self._to_shared_arrays(embeddings or self._encode_views(self.validation_rows)[0])
        training = self._to_shared_arrays(self._encode_views(training_rows)[0])
        if not all(np.isfinite(array).all() for array in training + validation):
            return np.array([-np.inf])
        bits = []
        for i, j in combinations(range(len(training)), 2):
            training_mask = _get_paired_mask(training_rows, i, j)
            validation_mask = _get_paired_mask(self.validation_rows, i, j)
            if min(training_mask.sum(), validation_mask.sum()) <= 2:
                continue
            moments = Moments.from_views([training[i][training_mask], training[j][training_mask]])
            if not all(moments.scatter[columns, columns].any() for columns in moments.view_slices):
                return np.zeros(1)
            left, right = solve_cca(moments, compute_embedding_ridges(moments), UpperBound(self.n_components))
            variates = [left(validation[i][validation_mask]), right(validation[j][validation_mask])]
            row_count = len(variates[0])
            blocks = np.array_split(np.arange(row_count), math.ceil(row_count / _NEGATIVE_COUNT))
            bits.append(compute_held_out_bits([[view[rows] for view in variates] for rows in blocks]))
        return np.concatenate(bits or [np.zeros(1)])

    def _to_shared_arrays(self, embeddings: list[Tensor]) -> list[np.ndarray]:
        return [embedding[:, : self.n_components].double().cpu().numpy() for embedding in embeddings]

    def _encode_views(self, rows: MicroBatch, *, decode: bool = False) -> tuple[list[Tensor], float]:
        """Return each view's embeddings, and the sum of the squared reconstruction errors."""

        @torch.no_grad()
        def encode_view(view: int) -> tuple[Tensor, float]:
            networks = self.view_networks[view]
            blocks = rows.row_indices.split(networks.encoder.inference_batch_size)
            outputs = [networks.forward(rows.with_rows(indices), decode=decode) for indices in blocks]
            errors = [float(error) for _, error in outputs if error is not None]
            return torch.cat([output.embedding for output in outputs]), sum(errors)

        embeddings, errors = zip(*self.threads.map(encode_view), strict=True)
        error = self.sharding.all_reduce_output(torch.tensor(sum(errors), dtype=torch.float64))
        return list(map(self.sharding.all_reduce_output, embeddings)), float(error)


class LinearBaseline:
    """Records the validation bits of linearly initialized networks, to compare later weights with."""

    def __init__(self, validator: Validator, training_rows: MicroBatch) -> None:
        self._validator = validator
        self._training_rows = training_rows
        self._initial_bits = self._compute_bits_outside_loop()

    @property
    def is_informative(self) -> bool:
        return bool(self._initial_bits.mean() > _MIN_BASELINE_BITS)

    def has_improved(self) -> bool:
        """The early-abort criterion, which the training loop calls in evaluation mode."""
        initial = float(self._initial_bits.mean())
        current = self._validator.compute_row_information(self._training_rows).mean()
        return bool(current > initial + _MIN_EARLY_GAIN * abs(initial))

    def is_beaten(self, columns_per_row: float) -> bool:
        """Whether the current weights are significantly better than the initial ones."""
        bits = self._compute_bits_outside_loop()
        if bits.shape != self._initial_bits.shape:
            return False
        min_z_score = 1 + min(columns_per_row, 1) * _SMALL_VALIDATION_SIZE / len(bits)
        if bits.mean() <= _LARGE_GAIN_RATIO * max(self._initial_bits.mean(), 0):
            min_z_score *= _MIN_GAIN_Z_SCORE
        return is_significant_gain(bits - self._initial_bits, None, min_z_score)

    def _compute_bits_outside_loop(self) -> np.ndarray:
        for networks in self._validator.view_networks:
            networks.module.eval()
        with self._validator.threads:
            return self._validator.compute_row_information(self._training_rows)


def _get_paired_mask(rows: MicroBatch, i: int, j: int) -> np.ndarray:
    if rows.presence_masks is None:
        return np.ones(len(rows.row_indices), bool)
    return (rows.presence_masks[i] & rows.presence_masks[j]).cpu().numpy()
