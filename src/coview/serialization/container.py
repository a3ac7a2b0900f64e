"""The model file: safetensors whose metadata holds versioned JSON and a checksum. Reading it runs no code."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from coview import __version__
from coview.runtime.atomic import register_input, write_atomically
from coview.serialization import format1, format4

FORMAT_VERSION = 5
# The checksum is computed over the whole file, with this placeholder as its value.
_CHECKSUM_PLACEHOLDER = "sha256:" + "0" * 64
_SUMMARY_KEYS = ("method", "params", "n_samples", "n_components", "correlations", "views", "notes")


class ModelFileError(ValueError):
    """A file cannot be opened as a model."""


def write_model_file(
    path: str | Path, summary: dict[str, Any], state: Any, arrays: dict[str, np.ndarray]
) -> None:
    metadata = {
        "format": "coview",
        "format_version": str(FORMAT_VERSION),
        "coview_version": __version__,
        "checksum": _CHECKSUM_PLACEHOLDER,
        "summary": json.dumps(summary),
        "state": json.dumps(state),
    }
    content = save({name: np.require(array, requirements="C") for name, array in arrays.items()}, metadata)
    content = _replace_checksum(content, _CHECKSUM_PLACEHOLDER, _compute_checksum(content))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def describe(path: str | Path) -> dict[str, Any]:
    """Return a model file's summary, without building the model."""
    metadata, _ = _read_verified_file(path)
    with wrap_model_file_errors(path):
        summary = json.loads(metadata["summary"])
        versions = {
            "format_version": int(metadata["format_version"]),
            "coview_version": metadata["coview_version"],
        }
        return versions | {key: summary[key] for key in _SUMMARY_KEYS}


def read_model_file(path: str | Path) -> tuple[dict[str, Any], Any, dict[str, np.ndarray]]:
    """Return a model file's summary, state and arrays, upgraded to the current format."""
    metadata, content = _read_verified_file(path)
    with wrap_model_file_errors(path):
        summary, state = json.loads(metadata["summary"]), json.loads(metadata["state"])
        if metadata["format_version"] == "1":
            state = format1.upgrade_state(summary, state)
        if int(metadata["format_version"]) <= 4:
            state = format4.upgrade_state(state)
        return summary, state, load(content)


@contextmanager
def wrap_model_file_errors(path: str | Path) -> Iterator[None]:
    """Convert any exception from decoding a file into a one-line `ModelFileError` that names the file."""
    try:
        yield
    except ModelFileError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise ModelFileError(f"{path} does not describe a valid coview model ({cause}).") from error


def _read_verified_file(path: str | Path) -> tuple[dict[str, str], bytes]:
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    register_input(path)
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise ModelFileError(f"{path} is not a coview model, or is truncated or damaged.") from error
    version = metadata.get("format_version", "")
    if metadata.get("format") != "coview" or not re.fullmatch("[0-9]{1,8}", version):
        raise ModelFileError(f"{path} is not a coview model, or is damaged.")
    if int(version) > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} is in model format {version}; this coview reads up to {FORMAT_VERSION}. Upgrade it."
        )
    content = Path(path).read_bytes()
    checksum = metadata.get("checksum", "")
    if _compute_checksum(_replace_checksum(content, checksum, _CHECKSUM_PLACEHOLDER)) != checksum:
        raise ModelFileError(f"{path} is damaged: its checksum does not match its contents.")
    return metadata, content


def _compute_checksum(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _replace_checksum(content: bytes, old: str, new: str) -> bytes:
    return content.replace(f'"checksum":"{old}"'.encode(), f'"checksum":"{new}"'.encode(), 1)
