"""Multi-view representation learning: train on paired views, and compute features from a single view."""

from typing import TYPE_CHECKING

from coview.runtime.lazy_imports import make_lazy_getattr

if TYPE_CHECKING:
    from coview.data.dataset import Views
    from coview.estimators.auto import AutoCCA
    from coview.estimators.autoencoders import CorrAE, DistAE, SplitAE
    from coview.estimators.dcca import DCCA, DCCAE
    from coview.estimators.kernel import KernelCCA
    from coview.estimators.linear import LinearCCA
    from coview.estimators.storage import load
    from coview.io.pairing.paired_tables import align

__version__ = "0.2.0"
__all__ = [
    "DCCA",
    "DCCAE",
    "AutoCCA",
    "CorrAE",
    "DistAE",
    "KernelCCA",
    "LinearCCA",
    "SplitAE",
    "Views",
    "align",
    "load",
]

if not TYPE_CHECKING:
    __getattr__ = make_lazy_getattr(
        __name__,
        {
            "AutoCCA": ".estimators.auto",
            "LinearCCA": ".estimators.linear",
            "KernelCCA": ".estimators.kernel",
            **dict.fromkeys(["DCCA", "DCCAE"], ".estimators.dcca"),
            **dict.fromkeys(["SplitAE", "CorrAE", "DistAE"], ".estimators.autoencoders"),
            "Views": ".data.dataset",
            "align": ".io.pairing.paired_tables",
            "load": ".estimators.storage",
            **{
                name: f".{name}" for name in ("nn", "io", "evaluation", "datasets", "preprocessing", "report")
            },
        },
    )
