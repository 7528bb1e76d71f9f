"""GPyTorch's deep GPs, whose hidden layers are sampled."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.models.deep_gps import DeepGP
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._utils.host import LAZY_EVALUATION, clear_caches, shallow_copy
from .._utils.seeds import generator_for
from ..draws import RandomModule
from ..linalg.moments import Moments
from .posterior import Posterior


class HiddenNoise(RandomModule):
    """The seed from which the hidden layers are sampled. It makes those samples part of a draw."""

    _counters = ("seed",)
    seed = 0

    def redraw(self, seed: int, index: int | None = None) -> None:
        self.seed = seed


def with_hidden_noise(model: DeepGP) -> DeepGP:
    """A model that shares all its parts with this one, and has a ``hidden_noise`` too."""
    twin = shallow_copy(model)
    twin.hidden_noise = HiddenNoise()
    return twin


class DeepPosterior(Posterior):
    """The mean and the variance over GPyTorch's samples of the hidden layers, or over a DSPP's weighted sites.

    All rows share the noise of those samples, so that a prediction depends on its own input only.
    """

    def forward(self, *inputs: Tensor) -> Moments:
        with LAZY_EVALUATION, _SharedNoise(self.model.hidden_noise.seed):
            output = self.model(*inputs)
            mean, variance = (
                p if len(output.event_shape) > 1 else p.unsqueeze(-1) for p in (output.mean, output.variance)
            )
            if torch.is_grad_enabled():
                clear_caches(self.model)  # they hold this call's graph
        logits = getattr(self.model, "quad_weights", mean.new_zeros(len(mean)))
        weights = logits.softmax(0).view(-1, *[1] * (mean.dim() - 1))
        centre = (weights * mean).sum(0)
        return Moments(centre, (weights * (variance + (mean - centre).square())).sum(0))


class _SharedNoise(TorchFunctionMode):
    """In this thread, take standard Normal values from a private generator."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator = generator_for(seed)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.normal_:  # from a layer's Normal, ... x n x width
            shape = (*args[0].shape[:-2], 1, args[0].size(-1))
            return args[0].copy_(torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu"))
        if func is torch.randn:  # from a layer that samples its input jointly over the rows
            noise = torch.randn(*args, generator=self.generator, dtype=torch.float32, device="cpu")
            return noise.to(kwargs.get("device"), kwargs.get("dtype"))
        return func(*args, **kwargs)
