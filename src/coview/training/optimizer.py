"""AdamW and SGD through `torch.optim`'s functions; its classes spend seconds importing the compiler."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

#: The default for SGD, in pretraining and in training.
SGD_WEIGHT_DECAY = 2e-4


class Optimizer:
    """Updates the keys of `rate_scales`, each at its multiple of the learning rate."""

    def __init__(self, rate_scales: Mapping[Tensor, float], kind: str, momentum: float) -> None:
        self._parameters = list(rate_scales)
        self._kind = kind
        self._momentum = momentum
        names = ["momentum_buffer"] if kind == "sgd" else ["exp_avg", "exp_avg_sq"]
        #: For each of PyTorch's state names, one tensor per parameter.
        self.state = {name: [torch.zeros_like(parameter) for parameter in rate_scales] for name in names}
        if kind == "adamw":
            self.state["step"] = [parameter.new_zeros((), dtype=torch.float32) for parameter in rate_scales]
        self._indices_by_rate_scale: dict[float, list[int]] = {}
        for index, scale in enumerate(rate_scales.values()):
            self._indices_by_rate_scale.setdefault(scale, []).append(index)

    @torch.no_grad()
    def step(self, learning_rate: float, weight_decay: float) -> None:
        """Update the parameters that have a gradient, and clear their gradients."""
        for scale, group in self._indices_by_rate_scale.items():
            indices = [index for index in group if self._parameters[index].grad is not None]
            parameters = [self._parameters[index] for index in indices]
            gradients: list = [parameter.grad for parameter in parameters]
            state = [[tensors[index] for index in indices] for tensors in self.state.values()]
            options: dict = {"lr": learning_rate * scale, "weight_decay": weight_decay, "maximize": False}
            if self._kind == "sgd":
                options |= {"momentum": self._momentum, "dampening": 0, "nesterov": False}
                sgd(parameters, gradients, list(state[0]), **options)
            else:
                options |= {"beta1": self._momentum, "beta2": 0.99, "eps": 1e-8, "amsgrad": False}
                adamw(parameters, gradients, state[0], state[1], [], state[2], fused=True, **options)
            for parameter in parameters:
                parameter.grad = None
