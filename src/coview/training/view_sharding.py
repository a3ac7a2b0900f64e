"""Model parallelism with one rank per view, where that is faster than data parallelism."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from coview.data.dataset import MultiViewDataset
from coview.runtime.distributed import ProcessGroup
from coview.training.view_networks import ViewNetworks

#: Data parallelism all-reduces gradients and batch statistics, which takes as long as this many operations.
COMMUNICATION_OPERATIONS = 1e9
# The limit on the replicated data, summed over all ranks.
_MAX_REPLICATED_ELEMENTS = 2**29


@dataclass(frozen=True)
class ViewSharding:
    """With `by_view`, rank v holds all rows and trains only view v, so a step exchanges only embeddings."""

    processes: ProcessGroup
    by_view: bool

    @classmethod
    def assign_views(
        cls, training: MultiViewDataset, view_networks: Sequence[ViewNetworks], batch_size: int
    ) -> "ViewSharding":
        """Choose how the ranks divide the work, and mark the networks that other ranks train."""
        processes = training.processes
        costs = [batch_size * networks.operation_count for networks in view_networks]
        row_size = sum(source.stored_values_per_row for source in training.sources)
        element_count = sum(processes.all_gather(len(training) * row_size))
        by_view = (
            processes.world_size >= len(view_networks) > 1
            and max(costs) - sum(costs) / processes.world_size < COMMUNICATION_OPERATIONS
            and element_count * processes.world_size <= _MAX_REPLICATED_ELEMENTS
        )
        for networks in view_networks:
            networks.is_remote = by_view and networks.view_index != processes.rank
        return cls(processes, by_view)

    def all_reduce_output(self, output: Tensor) -> Tensor:
        """Replace the zeros from remote networks by their actual output."""
        if self.by_view:
            self.processes.all_reduce_tensor(output)
        return output

    def gather_state(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Take each tensor from the rank that trains the view whose index is the prefix of its name."""
        if not self.by_view:
            return tensors
        prefix = f"{self.processes.rank}."
        local = {name: tensor.cpu() for name, tensor in tensors.items() if name.startswith(prefix)}
        gathered = dict(tensors)
        for rank_tensors in self.processes.all_gather(local):
            gathered |= rank_tensors
        return gathered
