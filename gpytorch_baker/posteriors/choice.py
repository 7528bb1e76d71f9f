"""Which posterior a model gets."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.models import ExactGP, IndependentModelList
from gpytorch.models.deep_gps import DeepGP
from gpytorch.variational import VariationalStrategy
from torch import nn
from torch.overrides import TorchFunctionMode

from .._utils.host import LAZY_EVALUATION, clear_caches, reset_variational_distribution, uninitialized_strategies
from .._utils.protocols import HasPosterior, declares
from .._utils.rows import is_stock_gp
from .deep import DeepPosterior
from .exact import exact_posterior
from .lists import ListPosterior
from .model import ModelPosterior
from .posterior import Posterior
from .variational import variational_posterior


def posterior_of(model: nn.Module) -> Posterior:
    """The posterior of a private copy of a model, in eval mode, under its current draw."""
    if declares(model, HasPosterior):
        posterior = model.build_posterior()
        if not isinstance(posterior, Posterior):
            raise TypeError(f"build_posterior must return a Posterior, but returned {type(posterior).__name__}.")
        return posterior
    if isinstance(model, IndependentModelList):
        return ListPosterior(model, [posterior_of(member) for member in model.models])
    if isinstance(model, DeepGP):
        return DeepPosterior(model)
    if is_stock_gp(model):
        return exact_posterior(model) if isinstance(model, ExactGP) else variational_posterior(model)
    return ModelPosterior(model)


def complete_strategies(model: nn.Module) -> None:
    """Do what the variational strategies of a private copy would do at their first call, but with no random start."""
    with LAZY_EVALUATION, _WithoutNoise():
        for strategy in uninitialized_strategies(model):
            reset_variational_distribution(strategy)
        for strategy in model.modules():
            if isinstance(strategy, VariationalStrategy) and not strategy.updated_strategy:
                strategy(strategy.inducing_points)  # whitens a state from before GPyTorch 1.0
    clear_caches(model)


class _WithoutNoise(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (torch.zeros_like if func is torch.randn_like else func)(*args, **(kwargs or {}))
