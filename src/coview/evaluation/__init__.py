"""Evaluation of models and features: probes, retrieval, selection, comparison and significance."""

from typing import TYPE_CHECKING

from coview.runtime.lazy_imports import make_lazy_getattr

if TYPE_CHECKING:
    from coview.evaluation.comparison import compare
    from coview.evaluation.heldout import held_out
    from coview.evaluation.scoring import information_scorer
    from coview.evaluation.selection import select_model

__all__ = ["compare", "held_out", "information_scorer", "select_model"]

if not TYPE_CHECKING:
    _SUBMODULES = ("clusters", "loadings", "matching", "probes", "retrieval", "stability", "textbook")
    __getattr__ = make_lazy_getattr(
        __name__,
        {
            "compare": ".comparison",
            "held_out": ".heldout",
            "information_scorer": ".scoring",
            "select_model": ".selection",
            **{name: f".{name}" for name in _SUBMODULES},
        },
    )
