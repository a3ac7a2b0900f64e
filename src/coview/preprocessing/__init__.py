"""Preprocessing steps, which transform a view's rows before its feature map."""

from coview.preprocessing.categories import Categories
from coview.preprocessing.counts import CLR, Counts, TfIdf
from coview.preprocessing.covariates import Adjust
from coview.preprocessing.imputation import Fill
from coview.preprocessing.lags import Lags
from coview.preprocessing.log import Log
from coview.preprocessing.masking import Blank
from coview.preprocessing.reduce import Reduce
from coview.preprocessing.step import Step
from coview.preprocessing.unit_length import UnitLength

__all__ = [
    "CLR",
    "Adjust",
    "Blank",
    "Categories",
    "Counts",
    "Fill",
    "Lags",
    "Log",
    "Reduce",
    "Step",
    "TfIdf",
    "UnitLength",
]
