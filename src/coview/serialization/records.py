"""Encoding objects as the JSON tree and named arrays of a model file, and decoding them."""

from importlib import import_module
from typing import Any, ClassVar, Self

import numpy as np

from coview.runtime.lazy_value import resolve_lazy_value

# These are imported only when a file contains their record.
_RECORD_MODULES = {
    "network": "coview.features.network",
    "fourier": "coview.features.fourier",
    "kernel": "coview.features.kernels",
    "committee": "coview.fitting.ensemble_features",
}


class Serializable:
    """A class that a model file can hold: `class Log(Serializable, record="log", fields="base offset")`.

    These names define the file format. An entry "attribute:key" stores an attribute under another key.
    """

    #: The only classes that a file can name.
    record_registry: ClassVar[dict[str, type["Serializable"]]] = {}
    #: Each stored attribute, and its key in the file.
    _record_keys: ClassVar[dict[str, str]]

    def __init_subclass__(cls, record: str | None = None, fields: str = "") -> None:
        if record is None:
            return
        # Re-running a notebook cell redefines a class under the same qualified name, which is allowed.
        registered = Serializable.record_registry.get(record, cls)
        if record in ("array", "tuple", "dict") or repr(registered) != repr(cls):
            raise ValueError(f"The record name {record!r} is taken.")
        Serializable.record_registry[record] = cls
        cls._record_keys = {entry.partition(":")[0]: entry.rpartition(":")[2] for entry in fields.split()}

    def to_record(self) -> dict[str, Any]:
        """Return the fields to store: arrays, JSON values, records, and lists, tuples and dicts of those."""
        return {key: getattr(self, name) for name, key in self._record_keys.items()}

    @classmethod
    def from_record(cls, fields: dict[str, Any]) -> Self:
        """Rebuild the object from the output of `to_record`."""
        names = {key: name for name, key in cls._record_keys.items()}
        return cls(**{names[key]: value for key, value in fields.items()})


def encode_value(value: Any, key_path: str, arrays: dict[str, np.ndarray]) -> Any:
    """Encode lists and scalars as themselves, and other values as `{tag: content}`. Arrays go to `arrays`."""
    value = resolve_lazy_value(value)
    if isinstance(value, np.ndarray):
        arrays[key_path] = value
        return {"array": key_path}
    if isinstance(value, list | tuple):
        items = [encode_value(item, f"{key_path}.{index}", arrays) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    tag = "dict"
    if isinstance(value, Serializable):
        tag = next((name for name, cls in value.record_registry.items() if cls is type(value)), "")
        if not tag:
            raise ValueError(f'{type(value).__name__} cannot be saved: give its class a record="name".')
        value = value.to_record()
    if isinstance(value, dict):
        return {tag: {name: encode_value(item, f"{key_path}.{name}", arrays) for name, item in value.items()}}
    return value.item() if isinstance(value, np.generic) else value


def decode_value(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(node, list):
        return [decode_value(item, arrays) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag == "array":
        return arrays[content]
    if tag == "tuple":
        return tuple(decode_value(content, arrays))
    if tag in _RECORD_MODULES:
        import_module(_RECORD_MODULES[tag])
    if tag != "dict" and tag not in Serializable.record_registry:
        raise ValueError(f"unknown record {tag!r}; if it is a custom class, import it first")
    fields = {name: decode_value(item, arrays) for name, item in content.items()}
    return fields if tag == "dict" else Serializable.record_registry[tag].from_record(fields)
