"""Estimator docstrings that include inherited parameters and fitted attributes."""

import inspect
import re
from textwrap import TextWrapper

_ARGS_SECTION = re.compile(r"^Args:\n((?: .*\n)+)", re.MULTILINE)


def build_docstring(cls: type) -> str:
    """Add the base classes' "Args" to the docstring, and an "Attributes" section of its properties."""
    docstrings = [
        _get_original_docstring(base) for base in reversed(cls.__mro__) if "sklearn." not in base.__module__
    ]
    arguments = "".join(section for text in docstrings for section in _ARGS_SECTION.findall(text))
    wrapper = TextWrapper(width=106, initial_indent=" " * 4, subsequent_indent=" " * 8)
    attributes = "".join(
        wrapper.fill(f"{name}: {' '.join(str(descriptor.__doc__).split())}") + "\n"
        for name, descriptor in inspect.getmembers(cls, inspect.isdatadescriptor)
        if re.fullmatch(r"[a-z].*_", name)
    )
    description, heading, examples = _ARGS_SECTION.sub("", docstrings[-1]).partition("Examples:\n")
    return f"{description.rstrip()}\n\nArgs:\n{arguments}\nAttributes:\n{attributes}\n{heading}{examples}"


def _get_original_docstring(cls: type) -> str:
    return inspect.cleandoc(vars(cls).get("_original_docstring", cls.__doc__) or "") + "\n"
