"""The HTML report (`write_report`), and its `plots` and `figures` as functions on Matplotlib axes."""

from typing import TYPE_CHECKING

from coview.runtime.lazy_imports import make_lazy_getattr

if TYPE_CHECKING:
    from coview.report.page import write_report

__all__ = ["write_report"]

if not TYPE_CHECKING:
    __getattr__ = make_lazy_getattr(
        __name__, {"write_report": ".page", "plots": ".plots", "figures": ".figures"}
    )
