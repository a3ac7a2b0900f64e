"""Periodic checkpoints, from which a killed fit resumes exactly."""

import json
import time
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from coview import __version__
from coview.runtime.atomic import remove_stale_temp_files, write_atomically
from coview.runtime.distributed import ProcessGroup

FILE_NAME = "checkpoint.safetensors"
MIN_INTERVAL_SECONDS = 5.0

#: A run's JSON-serializable fields and its tensors.
SavedState = tuple[dict[str, Any], dict[str, Tensor]]


class Checkpoint:
    """The checkpoint file of a directory. Only rank 0 reads and writes it, so ranks need no shared disk.

    An existing file is refused unless this version of coview wrote it with the same `fingerprint`, which
    describes the data and each parameter.
    """

    def __init__(self, directory: str | Path, fingerprint: dict[str, str], processes: ProcessGroup) -> None:
        self.path = Path(directory) / FILE_NAME
        self._fingerprint = fingerprint
        self._is_writer = processes.rank == 0
        self._next_write_time = 0.0
        state = None
        with processes.propagate_errors():
            if self._is_writer:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                remove_stale_temp_files(self.path)
                state = self._read_state() if self.path.exists() else None
        self.saved_state: SavedState | None = processes.all_gather(state)[0]

    @property
    def is_due(self) -> bool:
        return self._is_writer and time.monotonic() >= self._next_write_time

    def write_state(self, fields: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        if not self._is_writer:
            return
        start_time = time.monotonic()
        cpu_tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        metadata = {
            "coview_version": __version__,
            "fingerprint": json.dumps(self._fingerprint),
            "state": json.dumps(fields),
        }
        with write_atomically(self.path) as temp_path:
            temp_path.write_bytes(safetensors.torch.save(cpu_tensors, metadata))
        # A slow write lengthens the interval, so that writing takes at most about 5% of the time.
        write_seconds = time.monotonic() - start_time
        self._next_write_time = time.monotonic() + MIN_INTERVAL_SECONDS * max(1, 4 * write_seconds)

    def _read_state(self) -> SavedState:
        remedy = "Delete it, or choose another checkpoint_dir."
        damage_message = f"{self.path} is damaged or is not a coview checkpoint. {remedy}"
        try:
            metadata, tensors = _read_safetensors(self.path)
        except (SafetensorError, KeyError) as error:
            raise ValueError(damage_message) from error
        version = metadata.get("coview_version", "unknown")
        if version != __version__:
            raise ValueError(
                f"{self.path} is from another version of coview ({version}; this is {__version__}), and only "
                f"the version that wrote a checkpoint can resume it. {remedy}"
            )
        try:
            fingerprint = json.loads(metadata["fingerprint"])
            fields = json.loads(metadata["state"])
        except (KeyError, ValueError) as error:
            raise ValueError(damage_message) from error
        changed = [name for name, value in self._fingerprint.items() if fingerprint.get(name) != value]
        if changed:
            raise ValueError(f"{self.path} is from a run that differs in: {', '.join(changed)}. {remedy}")
        return fields, tensors


def _read_safetensors(path: Path) -> tuple[dict[str, str], dict[str, Tensor]]:
    # Tensors from `safe_open` keep the file memory-mapped, and Windows refuses to replace a mapped file.
    content = path.read_bytes()
    tensors = safetensors.torch.load(content)
    header_size = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + header_size])["__metadata__"], tensors
