"""`--preprocess`: preprocessing steps in Python syntax, parsed without `eval`."""

import ast
from typing import Any

from coview import preprocessing

_STEP_CLASSES = {
    name.lower(): getattr(preprocessing, name)
    for name in preprocessing.__all__
    if name not in ("Adjust", "Step")
}
_KEYWORD_VALUES = {"auto": "auto", "none": None}


def parse_steps(text: str) -> Any:
    """An estimator's `preprocess`, from text such as "[[Counts(), Reduce(100)], CLR]"."""
    try:
        return _parse_node(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, KeyError) as error:
        names = ", ".join(step.__name__ for step in _STEP_CLASSES.values())
        raise ValueError(
            f"--preprocess takes auto, none, a step, or one of those or a list of steps per view, as in "
            f'"[[Counts(), Reduce(100)], CLR()]". The steps are {names}; got {text!r}.'
        ) from error


def _parse_node(node: ast.expr) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return [_parse_node(item) for item in node.elts]
    if isinstance(node, ast.Name):
        name = node.id.lower()
        return _KEYWORD_VALUES[name] if name in _KEYWORD_VALUES else _STEP_CLASSES[name]()
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
        return _STEP_CLASSES[node.func.id.lower()](*map(ast.literal_eval, node.args), **keywords)
    return ast.literal_eval(node)
