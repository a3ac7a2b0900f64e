"""Collective operations between the processes that fit one model; no-ops for a single process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class ProcessGroup:
    """Collective operations on the default `torch.distributed` group. Every rank must make each call."""

    def __init__(self, distributed: bool = False) -> None:
        self.rank = 0
        self.world_size = 1
        if distributed:
            import torch.distributed

            self._torch_distributed = torch.distributed
            if not self._torch_distributed.is_initialized():
                raise ValueError(
                    "distributed=True needs a process group: call torch.distributed.init_process_group first."
                )
            self.rank = self._torch_distributed.get_rank()
            self.world_size = self._torch_distributed.get_world_size()

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        self._torch_distributed.all_gather_object(values, value)
        return values

    def all_reduce_tensor(self, tensor: Any) -> None:
        """Replace a tensor by its sum over the ranks."""
        if self.world_size == 1:
            return
        # The configuration is a string such as "cpu:gloo,cuda:nccl".
        backends = self._torch_distributed.get_backend_config().split(",")
        device_types = [backend.partition(":")[0] for backend in backends]
        buffer = tensor if tensor.device.type in device_types else tensor.to(device_types[0])
        self._torch_distributed.all_reduce(buffer)
        tensor.copy_(buffer)

    def all_reduce_array(self, array: np.ndarray) -> np.ndarray:
        """Return the sum of every rank's array."""
        if self.world_size == 1:
            return array
        import torch

        tensor = torch.from_numpy(np.array(array))
        self.all_reduce_tensor(tensor)
        return tensor.numpy()

    @contextmanager
    def use_local_gpu(self) -> Iterator[None]:
        """Make "cuda" mean this rank's GPU, unless the program has chosen one."""
        if self.world_size == 1:
            yield
            return
        from torch import cuda

        # A negative index leaves the current device unchanged.
        index = -1
        if cuda.device_count() > 1 and not (cuda.is_initialized() and cuda.current_device()):
            index = int(os.environ.get("LOCAL_RANK", self.rank)) % cuda.device_count()
        with cuda.device(index):
            yield

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise on all ranks if the block fails on any. The block must contain no collective operation."""
        try:
            yield
        except Exception as error:
            self.all_gather(str(error))
            raise
        for rank, message in enumerate(self.all_gather(None)):
            if message is not None:
                raise ValueError(f"Rank {rank} failed: {message}")


SINGLE_PROCESS = ProcessGroup()
