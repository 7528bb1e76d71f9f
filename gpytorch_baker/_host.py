"""What this package needs to know of the private parts of torch and GPyTorch."""

import copy
from typing import Any, TypeVar

import gpytorch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import _GaussianLikelihoodBase as GaussianLikelihoodBase
from gpytorch.likelihoods import _OneDimensionalLikelihood as OneDimensionalLikelihood
from gpytorch.settings import _feature_flag as FeatureFlag
from gpytorch.variational import _VariationalDistribution as VariationalDistribution
from gpytorch.variational import _VariationalStrategy as VariationalStrategyBase
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = [
    "BatchNorm",
    "FeatureFlag",
    "GaussianLikelihoodBase",
    "OneDimensionalLikelihood",
    "VariationalDistribution",
    "VariationalStrategyBase",
    "clear_caches",
    "has_forward_hooks",
    "is_same_view",
    "replicate",
    "reset_variational_distribution",
]

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def clear_caches(model: nn.Module) -> None:
    """Drop every prediction cache in ``model``, leaving the modes alone."""
    for module in model.modules():
        if isinstance(module, gpytorch.Module):
            module._clear_cache()


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether calling ``module`` does more than its class's ``forward``."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def reset_variational_distribution(strategy: VariationalStrategyBase, start: MultivariateNormal | None = None) -> None:
    """Set q(u) to ``start``, or to the prior, as the strategy would on its first call."""
    start = strategy.prior_distribution if start is None else start
    strategy._variational_distribution.initialize_variational_distribution(start)
    strategy.variational_params_initialized.fill_(1)


def is_same_view(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are the same slice of one tensor, so that their gradients end in the same place."""
    if a.is_leaf or b.is_leaf or a._base is None or a._base is not b._base:
        return False
    return (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())


def replicate(model: ModuleT, *, share_tensors: bool = False) -> ModuleT:
    """Copy ``model`` without its caches, at any point of a training step and without touching it.

    :func:`copy.deepcopy` fails on the graphs that GPyTorch caches, and leaves the copy of an ``InducingPointKernel``
    holding the original's likelihood.

    :param share_tensors: Let the copy use the original's parameters, buffers and training data.
    """
    memo: dict[int, Any] = {}
    hosts = [module for module in model.modules() if isinstance(module, gpytorch.Module)]
    for module in hosts:
        memo[id(module)] = object.__new__(type(module))
        if hasattr(module, "_memoize_cache"):
            memo[id(module._memoize_cache)] = {}
        for term in module._added_loss_terms.values():
            if term is not None and not getattr(term, "holds_no_graph", False):
                memo[id(term)] = None
    for module in model.modules():
        for value in (*vars(module).values(), *module._buffers.values(), *module._parameters.values()):
            for tensor in value if isinstance(value, (tuple, list)) else (value,):
                if isinstance(tensor, Tensor) and not tensor.is_leaf:
                    memo[id(tensor)] = tensor.detach().clone()
                elif isinstance(tensor, Tensor) and share_tensors:
                    memo[id(tensor)] = tensor
    for module in hosts:
        vars(memo[id(module)]).update(copy.deepcopy(vars(module), memo))
    replica = copy.deepcopy(model, memo)
    clear_caches(replica)
    return replica
