"""A full-precision output layer and synchronized batch normalization, without modifying any module."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from coview.runtime.distributed import ProcessGroup


class LayerOverrideMode(TorchFunctionMode):
    """Exempts the linear layer with `output_weight` from autocast, and synchronizes batch normalization."""

    def __init__(self, output_weight: Any, processes: ProcessGroup) -> None:
        super().__init__()
        self._output_weight = output_weight
        self._processes = processes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and len(args) > 1 and args[1] is self._output_weight:
            with torch.autocast(args[0].device.type, enabled=False):
                return func(args[0].to(args[1].dtype), *args[1:], **kwargs)
        if func is functional.batch_norm and self._processes.world_size > 1 and kwargs["training"]:
            return _apply_sync_batch_norm(self._processes, *args, **kwargs)
        return func(*args, **kwargs)


def _apply_sync_batch_norm(
    processes: ProcessGroup, inputs: Tensor, running_mean: Any, running_var: Any, **options: Any
) -> Tensor:
    """Normalize by the statistics of all ranks' rows. `torch.nn.SyncBatchNorm` works only on GPUs."""
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    sums = torch.zeros(3, inputs.shape[1], dtype=torch.float64, device=inputs.device)
    local_count = inputs.numel() // inputs.shape[1]
    with torch.no_grad():
        if local_count:
            unused = torch.zeros_like(sums[:2], dtype=dtype)
            mean, variance = torch.stack(
                torch.batch_norm_update_stats(inputs, unused[0], unused[1], 0)
            ).double()
            sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * local_count
        processes.all_reduce_tensor(sums)
        count = sums[0]
        mean = sums[1] / count
        variance = (sums[2] / count - mean**2).clamp_min(0)
        if running_mean is not None:
            running_mean.lerp_(mean.to(running_mean), options["momentum"])
            running_var.lerp_((variance * count / (count - 1)).to(running_var), options["momentum"])
    statistics = torch.stack([mean, variance, count]).to(dtype)
    weight = torch.ones_like(statistics[0]) if options["weight"] is None else options["weight"]
    bias = torch.zeros_like(statistics[0]) if options["bias"] is None else options["bias"]
    return _SyncBatchNormFunction.apply(inputs, weight, bias, statistics, options["eps"], processes)


class _SyncBatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        inputs, weight, bias, statistics, context.eps, context.processes = arguments
        context.save_for_backward(inputs, weight, statistics)
        return functional.batch_norm(inputs, statistics[0], statistics[1], weight, bias, eps=context.eps)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, (mean, variance, count) = context.saved_tensors
        input_gradient = gradients[0]
        affine_gradients = weight.new_zeros(2, len(weight))
        inverse_std = (variance + context.eps).rsqrt()
        if len(inputs):
            # The CPU kernel reads the first two statistics, and the CUDA kernel the other two.
            input_gradient, *parts = torch.ops.aten.native_batch_norm_backward(
                gradients[0],
                inputs,
                weight,
                mean,
                variance,
                mean,
                inverse_std,
                False,
                context.eps,
                [True] * 3,
            )
            affine_gradients = torch.stack(parts)
        totals = affine_gradients.clone()
        context.processes.all_reduce_tensor(totals)
        # The gradient through the mean and the variance is an affine map of the normalized inputs.
        scale, offset = totals / count * (weight * inverse_std)
        correction = functional.batch_norm(inputs, mean, variance, scale, offset, eps=context.eps)
        return input_gradient - correction, affine_gradients[0], affine_gradients[1], None, None, None
