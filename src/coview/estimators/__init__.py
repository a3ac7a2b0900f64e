"""The methods as scikit-learn estimators, and the registry of their capabilities."""

from coview.estimators.registry import METHODS, Method, get_method, make_model

__all__ = ["METHODS", "Method", "get_method", "make_model"]
