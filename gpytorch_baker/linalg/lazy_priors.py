"""A model's prior with its kernel matrix left lazy, so that the kernel and its points can be read from it.

GPyTorch switches lazy evaluation off for all threads while any of them evaluates a kernel.
"""

import functools
from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from torch import Tensor, nn

from .._utils.host import shallow_copy
from .kernel_matrices import active_columns


def lazy_prior(model: nn.Module, *inputs: Tensor) -> MultivariateNormal:
    """``model.forward(*inputs)`` as under ``lazily_evaluate_kernels(True)``, without changing that setting."""
    return _with_lazy_kernels(model).forward(*inputs)


class _AlwaysLazy(Kernel):
    """Takes the place of ``Kernel`` among the bases of a kernel's class."""

    original: Kernel

    def __call__(self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, **params: Any) -> Any:
        if diag or params or x1.dim() < 2 or (x2 is not None and x2.dim() < 2):
            return Kernel.__call__(self.original, x1, x2, diag, **params)
        first = active_columns(self, x1)
        return LazyEvaluatedKernelTensor(first, first if x2 is None else active_columns(self, x2), self.original)


@functools.lru_cache(maxsize=256)
def _lazy_class(kind: type) -> type:
    return type(kind.__name__, (kind, _AlwaysLazy), {})


def _with_lazy_kernels(module: nn.Module) -> Any:
    if isinstance(module, Kernel):
        twin = shallow_copy(module, _lazy_class(type(module)))  # type: ignore[arg-type]
        vars(twin)["original"] = module
        return twin
    changed = {name: new for name, old in module.named_children() if (new := _with_lazy_kernels(old)) is not old}
    twin = shallow_copy(module) if changed else module
    for name, child in changed.items():
        setattr(twin, name, child)
    return twin
