"""The exact gradient of a batch that is split over ranks and micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from coview.nn.objectives import Objective
from coview.runtime.distributed import ProcessGroup
from coview.runtime.threads import ViewThreadPool
from coview.training.batches import Batch, MicroBatch
from coview.training.view_networks import ViewNetworks, ViewOutput

UpdateFunction = Callable[[ViewNetworks], None]


@dataclass
class GradientStep:
    """Encodes a batch, differentiates the loss by the embeddings, and backpropagates through each network.

    Only the embeddings are held or exchanged for the whole batch. A batch of several micro-batches is
    encoded twice with the same augmentation (gradient caching).
    """

    view_networks: Sequence[ViewNetworks]
    objective: Objective
    threads: ViewThreadPool
    processes: ProcessGroup
    seed: int
    use_decoders: bool = True

    def __call__(self, batch: Batch, step: int, update: UpdateFunction | None) -> dict[str, Tensor]:
        """Accumulate the gradients, call `update` on each view's networks, and return the loss terms."""
        loaders = batch.micro_batch_loaders
        keep_graph = len(loaders) == 1
        outputs = []
        masks = []
        for chunk, load in enumerate(loaders):
            rows = load()
            outputs.append(
                self.threads.map(partial(self._forward_view, batch, step, chunk, rows, keep_graph))
            )
            if rows.presence_masks is not None:
                masks.append(torch.stack([mask[rows.row_indices] for mask in rows.presence_masks], dim=1))
        terms, gradients = self._differentiate_embedding_loss(batch, step, outputs, masks)

        errors: list[Tensor] = []
        start = batch.row_offset
        for chunk, load in enumerate(loaders):
            stop = start + len(outputs[chunk][0].embedding)
            forward = (
                outputs[0].__getitem__
                if keep_graph
                else partial(self._forward_view, batch, step, chunk, load(), True)
            )
            chunk_gradients = [gradient[start:stop] for gradient in gradients]
            chunk_update = update if chunk == len(loaders) - 1 else None
            backward = partial(self._backward_view, forward, chunk_gradients, batch.global_size, chunk_update)
            errors += [error for error in self.threads.map(backward) if error is not None]
            start = stop
        if errors:
            error = torch.stack(errors).sum() / batch.global_size
            self.processes.all_reduce_tensor(error)
            terms["reconstruction"] = error
            terms["loss"] = terms.get("loss", 0) + self.objective.reconstruction_weight * error
        return terms

    def run_separate_batches(
        self, batch: Batch, reconstruction_batch: Batch, step: int, update: UpdateFunction
    ) -> dict[str, Tensor]:
        """Like a call, but with the reconstruction loss computed on `reconstruction_batch`."""
        terms = replace(self, use_decoders=False)(batch, step, None)
        decoding = replace(self, objective=replace(self.objective, agreement_loss=None), seed=self.seed + 1)
        errors = decoding(reconstruction_batch, step, update)
        return terms | errors | {"loss": terms["loss"] + errors["loss"]}

    def _forward_view(
        self, batch: Batch, step: int, chunk: int, rows: MicroBatch, keep_graph: bool, view: int
    ) -> ViewOutput:
        networks = self.view_networks[view]
        rng = np.random.default_rng([self.seed, step, chunk, view, batch.row_offset])
        if networks.has_custom_module:
            # The module may draw from the global generator, which the learner restores after the fit.
            seed_global_generators(int(rng.integers(2**63)), rows.row_indices.device)
        with torch.set_grad_enabled(keep_graph):
            return networks.forward(rows, rng, decode=keep_graph and self.use_decoders)

    def _differentiate_embedding_loss(
        self, batch: Batch, step: int, outputs: list[list[ViewOutput]], masks: list[Tensor]
    ) -> tuple[dict[str, Tensor], Sequence[Tensor]]:
        """Return the loss terms, and the loss's gradient by each view's embeddings of the whole batch."""
        local = [
            torch.cat([output.embedding.detach() for output in chunks])
            for chunks in zip(*outputs, strict=True)
        ]
        embeddings = [embedding.requires_grad_() for embedding in self._all_gather_rows(local, batch)]
        is_present = None
        if masks:
            is_present = list(self._all_gather_rows([torch.cat(masks).to(local[0])], batch)[0].T > 0)
        terms = self.objective.compute_embedding_losses(embeddings, is_present, self.seed + step)
        gradients = torch.autograd.grad(terms["loss"], embeddings) if terms else ()
        return {name: term.detach() for name, term in terms.items()}, gradients

    def _backward_view(
        self,
        forward: Callable[[int], ViewOutput],
        gradients: Sequence[Tensor],
        batch_size: int,
        update: UpdateFunction | None,
        view: int,
    ) -> Tensor | None:
        embedding, error = forward(view)
        losses = []
        if gradients and embedding.requires_grad:
            # A surrogate scalar, because passing `grad_tensors` to `backward` imports SymPy.
            losses.append((embedding * gradients[view]).sum())
        if error is not None and error.requires_grad:
            losses.append(error * (self.objective.reconstruction_weight / batch_size))
        if losses:
            torch.autograd.backward(losses)
        if update is not None:
            self.view_networks[view].all_reduce_gradients()
            update(self.view_networks[view])
        return None if error is None else error.detach()

    def _all_gather_rows(self, tensors: list[Tensor], batch: Batch) -> list[Tensor]:
        if self.processes.world_size == 1:
            return tensors
        widths = [tensor.shape[1] for tensor in tensors]
        gathered = tensors[0].new_zeros(batch.global_size, sum(widths))
        gathered[batch.row_offset : batch.row_offset + len(tensors[0])] = torch.cat(tensors, dim=1)
        self.processes.all_reduce_tensor(gathered)
        return [part.clone() for part in gathered.split(widths, dim=1)]


def seed_global_generators(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
