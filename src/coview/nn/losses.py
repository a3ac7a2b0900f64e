"""The losses of the deep methods, on batches of embeddings shaped (rows, components)."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor, nn

_EPSILON = 1e-12
_CONTRASTIVE_BLOCK_SIZE = 256
_FULL_BLEND_COMPONENTS = 10


class PairLoss(nn.Module):
    """A loss between two views' centered embeddings, averaged over all pairs of views."""

    def forward(self, *embeddings: Tensor) -> Tensor:
        if len(embeddings) < 2 or any(
            embedding.ndim != 2 or len(embedding) != len(embeddings[0]) for embedding in embeddings
        ):
            shapes = ", ".join(str(tuple(embedding.shape)) for embedding in embeddings)
            raise ValueError(f"Expected two or more 2-D embeddings with equal row counts; got {shapes}.")
        return self.compute_mean_loss(embeddings)

    def compute_mean_loss(
        self, embeddings: Sequence[Tensor], present: Sequence[Tensor] | None = None
    ) -> Tensor:
        """Return the loss. With a row mask per view in `present`, each pair uses its common rows."""
        losses = []
        # Deep CCA collapses if its statistics are computed in half precision.
        with torch.autocast(embeddings[0].device.type, enabled=False):
            for i, j in combinations(range(len(embeddings)), 2):
                pair = [_promote_to_float32(embeddings[view]) for view in (i, j)]
                if present is not None:
                    pair = [rows[present[i] & present[j]] for rows in pair]
                    if len(pair[0]) <= pair[0].shape[1]:
                        continue
                first, second = (embedding - embedding.mean(dim=0) for embedding in pair)
                losses.append(self.compute_pair_loss(first, second, i, j))
        if not losses:
            return torch.stack([embedding.sum() for embedding in embeddings]).sum() * 0
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean()

    def compute_pair_loss(self, first: Tensor, second: Tensor, i: int, j: int) -> Tensor:
        """Return the loss of the centered embeddings of views `i` and `j`."""
        raise NotImplementedError


class _RegularizedLoss(PairLoss):
    def __init__(self, reg: float | Sequence[float]) -> None:
        super().__init__()
        self.reg = reg
        if not min(reg if isinstance(reg, Sequence) else [reg]) >= 0:
            raise ValueError(f"reg must not be negative; got {reg!r}.")

    def compute_covariance(self, embedding: Tensor, view: int) -> Tensor:
        covariance = embedding.T @ embedding / (len(embedding) - 1)
        if ridge := self.reg[view] if isinstance(self.reg, Sequence) else self.reg:
            covariance.diagonal().add_(ridge)
        return covariance


class CCALoss(_RegularizedLoss):
    """Minus the sum of the canonical correlations: the objective of deep CCA (Andrew et al., 2013).

    The gradient is finite also where correlations are equal or columns are constant.

    Args:
        reg: The ridge on each embedding's covariance: a number, or one per view.
    """

    def __init__(self, reg: float | Sequence[float] = 1e-4) -> None:
        super().__init__(reg)

    def compute_pair_loss(self, first: Tensor, second: Tensor, i: int, j: int) -> Tensor:
        if len(first) <= (width := max(first.shape[1], second.shape[1])):
            raise ValueError(f"CCALoss needs more rows than components; got {len(first)} rows of {width}.")
        dtype = first.dtype
        first, second = first.double(), second.double()
        cross_covariance = first.T @ second / (len(first) - 1)
        for embedding, view in ((first, i), (second, j)):
            covariance = self.compute_covariance(embedding, view)
            # The gradients of Cholesky factors and singular values never divide by an eigenvalue
            # difference. The jitter, far below float32 rounding, makes a singular covariance factorizable.
            jitter = torch.diag(covariance.detach().diagonal() * _EPSILON + _EPSILON**3)
            lower = torch.linalg.cholesky_ex(covariance + jitter).L
            cross_covariance = torch.linalg.solve_triangular(lower, cross_covariance, upper=False).T
        # The SVD would raise on NaN; the first term propagates it, as other losses do.
        return (
            cross_covariance.sum() * 0 - torch.linalg.svdvals(cross_covariance.nan_to_num(0, 0, 0)).sum()
        ).to(dtype)


class EYLoss(_RegularizedLoss):
    """The Eckart-Young loss -2 tr(C_fg) + |V|^2, with V the mean of the two embeddings' covariances.

    Its minimum spans the canonical subspace (Chapman, Wells and Lawry Aguila, 2024). It inverts nothing, so
    it is stable on small batches. A CCA of the outputs then gives canonical variates.

    Args:
        reg: The ridge on each embedding's covariance: a number, or one per view.
    """

    def __init__(self, reg: float | Sequence[float] = 0.0) -> None:
        super().__init__(reg)

    def compute_pair_loss(self, first: Tensor, second: Tensor, i: int, j: int) -> Tensor:
        within = self.compute_covariance(first, i) + self.compute_covariance(second, j)
        return within.square().sum() / 4 - (first * second).sum() * (2 / (len(first) - 1))


class ContrastiveLoss(PairLoss):
    """The InfoNCE loss with the similarity -|f - g|^2 / 2 and in-batch negatives.

    It bounds the mutual information, so unlike a sum of correlations it does not reward a component that is
    a function of the others. Negatives come from blocks of at most 256 rows, which keeps the cost linear.
    """

    def compute_pair_loss(self, first: Tensor, second: Tensor, i: int, j: int) -> Tensor:
        block_count = math.ceil(len(first) / _CONTRASTIVE_BLOCK_SIZE)
        row_count = len(first) // block_count * block_count
        first = first[:row_count].unflatten(0, (block_count, -1))
        second = second[:row_count].unflatten(0, (block_count, -1))
        norms = first.square().sum(dim=2)[:, :, None] + second.square().sum(dim=2)[:, None, :]
        logits = torch.baddbmm(norms, first, second.mT, beta=-0.5)
        return -(logits.log_softmax(1) + logits.log_softmax(2)).diagonal(dim1=1, dim2=2).mean() / 2


class BlendedLoss(EYLoss):
    """The contrastive loss, which finds weak factors, plus the Eckart-Young loss, for compact classes.

    Above 10 components, the weight of the Eckart-Young loss decays: it would fill the later components
    with outliers and powers of the first ones.

    Args:
        reg: As in `EYLoss`.
    """

    _contrastive_loss = ContrastiveLoss()

    def compute_pair_loss(self, first: Tensor, second: Tensor, i: int, j: int) -> Tensor:
        contrastive = self._contrastive_loss.compute_pair_loss(first, second, i, j)
        eckart_young = super().compute_pair_loss(first, second, i, j)
        return contrastive + _compute_blend_weight(first.shape[1]) * eckart_young


def compute_optimal_variances(loss: PairLoss | None, correlations: Tensor) -> Tensor:
    """Return the variances of Gaussian embeddings that minimize a contrastive or blended loss."""
    variances = torch.logspace(-2, 2, 400, dtype=correlations.dtype)[:, None]
    losses = variances * (1 - correlations) - (variances.log1p() + variances / (1 + variances)) / 2
    if isinstance(loss, BlendedLoss):
        losses += _compute_blend_weight(len(correlations)) * variances * (variances - 2 * correlations)
    return variances[losses.argmin(dim=0), 0]


def _promote_to_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _compute_blend_weight(n_components: int) -> float:
    return min(1, _FULL_BLEND_COMPONENTS / n_components) ** 2


class CorrelationLoss(PairLoss):
    """Minus the sum of each coordinate's Pearson correlation; coordinates may repeat each other."""

    def compute_pair_loss(self, first: Tensor, second: Tensor, i: int, j: int) -> Tensor:
        norms = (first.square().sum(dim=0) * second.square().sum(dim=0)).clamp_min(_EPSILON**2).sqrt()
        return -((first * second).sum(dim=0) / norms).sum()


class DistanceLoss(PairLoss):
    """The mean of |f - g|^2 / (|f|^2 + |g|^2) over the rows of two centered embeddings.

    Args:
        normalized: `False` gives the plain |f - g|^2, which networks can lower by shrinking the outputs.
    """

    def __init__(self, normalized: bool = True) -> None:
        super().__init__()
        self.normalized = normalized

    def compute_pair_loss(self, first: Tensor, second: Tensor, i: int, j: int) -> Tensor:
        distances = (first - second).square().sum(dim=1)
        if self.normalized:
            distances = distances / (first.square() + second.square()).sum(dim=1).clamp_min(_EPSILON)
        return distances.mean()


class ReconstructionLoss(nn.Module):
    """The squared error, summed over each row's values and averaged over the rows."""

    def forward(self, reconstruction: Tensor, target: Tensor) -> Tensor:
        reconstruction = _promote_to_float32(reconstruction.flatten(1))
        target = target.flatten(1).to(reconstruction.dtype)
        return nn.functional.mse_loss(reconstruction, target, reduction="sum") / max(len(target), 1)
