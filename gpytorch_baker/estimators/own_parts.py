"""Copies to train of the modules that a user passes to an estimator."""

from typing import Any

import torch
from gpytorch.kernels import Kernel, ScaleKernel
from torch import nn

from .._utils.host import replicate
from ..kernels.priors import scaled


def own_copy(name: str, module: Any, kind: type[nn.Module]) -> Any:
    """A copy to train of what the user passed as ``name``, or None."""
    if module is not None and not isinstance(module, kind):
        raise TypeError(f"{name} must be None or a {kind.__name__}, but got {type(module).__name__}.")
    return None if module is None else replicate(module).cpu().train()


def own_kernel(kernel: Any, batch_shape: torch.Size, is_shared: bool = False) -> Kernel:
    """A copy of the user's kernel, with a variance to learn if it has none."""
    kernel = own_copy("kernel", kernel, Kernel)
    if kernel.batch_shape not in ((), batch_shape):
        raise ValueError(f"kernel must be unbatched, or have a member for each output, {list(batch_shape)}.")
    if any(isinstance(part, ScaleKernel) for part in kernel.modules()):
        return kernel
    return scaled(kernel, kernel.batch_shape if is_shared else batch_shape)
