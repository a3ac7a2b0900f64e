"""Losses and networks, for the deep estimators and for custom training loops."""

from coview.nn.dependence import IndependenceLoss
from coview.nn.losses import (
    BlendedLoss,
    CCALoss,
    ContrastiveLoss,
    CorrelationLoss,
    DistanceLoss,
    EYLoss,
    ReconstructionLoss,
)
from coview.nn.networks import MLP, ConvDecoder, ConvEncoder, Traits

__all__ = [
    "MLP",
    "BlendedLoss",
    "CCALoss",
    "ContrastiveLoss",
    "ConvDecoder",
    "ConvEncoder",
    "CorrelationLoss",
    "DistanceLoss",
    "EYLoss",
    "IndependenceLoss",
    "ReconstructionLoss",
    "Traits",
]
