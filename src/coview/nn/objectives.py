"""The training objective of a deep method, as named terms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coview.nn.dependence import IndependenceLoss, compute_group_dependence
from coview.nn.losses import PairLoss

_independence_loss = IndependenceLoss()
# An adaptive weight rises while the dependence per component is above this, and falls while it is below.
_TARGET_DEPENDENCE = 0.01
_ADAPTATION_RATE = 0.005
_ADAPTATION_RANGE = (math.log(0.1), math.log(2))


@dataclass
class Objective:
    """A weighted sum of an agreement loss, the reconstruction error and two dependence penalties.

    The last `n_private` coordinates of each embedding are private: only the decoders use them.
    """

    agreement_loss: PairLoss | None
    reconstruction_weight: float = 0.0
    independence_weight: float = 0.0
    #: Whether `independence_weight` is only an initial value, which adapts to the remaining dependence.
    adapt_independence_weight: bool = False
    n_private: int = 0
    privacy_weight: float = 0.0

    def initialize_state(self, device: torch.device) -> dict[str, Tensor]:
        """Create and return the tensors that change during training."""
        self._log_weight_scale = torch.zeros((), dtype=torch.float64, device=device)
        return {"objective.log_gain": self._log_weight_scale}

    def compute_embedding_losses(
        self, embeddings: Sequence[Tensor], present: Sequence[Tensor] | None, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Return the terms that need the whole batch's embeddings, with their weighted sum as "loss".

        A training step passes a `seed`. Without one, the random features and the weights are fixed, so that
        validation losses are comparable.
        """
        if self.agreement_loss is None:
            return {}
        n_shared = embeddings[0].shape[1] - self.n_private
        shared = [rows[:, :n_shared] for rows in embeddings] if self.n_private else embeddings
        agreement = self.agreement_loss.compute_mean_loss(shared, present)
        terms = {"loss": agreement, "agreement": agreement}
        if not (self.independence_weight or self.privacy_weight):
            return terms
        generator = torch.Generator().manual_seed(seed or 0)
        if present is not None:
            embeddings = [
                rows[mask] for rows, mask in zip(embeddings, present, strict=True) if mask.sum() > 2
            ]
        view_count = max(len(embeddings), 1)
        if self.independence_weight:
            penalties = [_independence_loss(rows[:, :n_shared], generator) for rows in embeddings]
            dependence = sum(penalties, agreement * 0) / view_count
            weight: Tensor | float = self.independence_weight
            if self.adapt_independence_weight and seed is not None:
                excess = (dependence.detach() / (n_shared * _TARGET_DEPENDENCE) - 1).clamp(-1, 1)
                self._log_weight_scale.add_(excess, alpha=_ADAPTATION_RATE).clamp_(*_ADAPTATION_RANGE)
                weight = terms["independence_weight"] = weight * self._log_weight_scale.exp().to(dependence)
            terms |= {"dependence": dependence, "loss": terms["loss"] + weight * dependence}
        if self.privacy_weight:
            # The shared coordinates are detached, so that the penalty changes only the private ones.
            penalties = [
                compute_group_dependence(rows[:, :n_shared].detach(), rows[:, n_shared:], generator)
                for rows in embeddings
            ]
            leakage = sum(penalties, agreement * 0) / view_count
            terms |= {"leakage": leakage, "loss": terms["loss"] + self.privacy_weight * leakage}
        return terms
