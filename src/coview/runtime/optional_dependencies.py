"""Imports of the optional libraries that some file formats need."""

from importlib import import_module
from types import ModuleType

_EXTRA_BY_MODULE = {
    "fastexcel": "excel",
    "xlsxwriter": "excel",
    "h5py": "hdf5",
    "anndata": "hdf5",
    "anndata.io": "hdf5",
    "onnxscript": "onnx",
}


def import_optional_dependency(module: str, file: object) -> ModuleType:
    """Import the `module` that `file` needs, or raise an error that names the extra to install."""
    try:
        return import_module(module)
    except ImportError as error:
        extra = _EXTRA_BY_MODULE[module]
        raise ImportError(
            f'{file} needs the {extra} extra: run pip install ".[{extra}]" in coview\'s source directory.'
        ) from error
