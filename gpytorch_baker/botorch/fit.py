"""Fitting a BoTorch model whose objective changes from step to step."""

import functools
from typing import Any

import torch
from botorch.optim.core import OptimizationResult
from botorch.optim.fit import fit_gpytorch_mll_torch
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor
from torch.optim import Adam
from torch.optim.lr_scheduler import LambdaLR

from .._utils.checks import check_count
from ..draws import clock, random_modules
from ..nn import BatchNormExtractor


def fit_over_draws(
    mll: MarginalLogLikelihood, *, step_limit: int = 100, lr: float = 0.1, network_lr: float = 3e-4, **options: Any
) -> OptimizationResult:
    """An ``optimizer`` for ``fit_gpytorch_mll``: Adam, with a new draw at each step and a rate that falls to zero.

    BoTorch's default, L-BFGS-B, would overfit one draw, and its stopping rule for Adam mistakes the noise of the draws
    for convergence. Its noise and lengthscales have bounds but no transform, so here they step on a log scale.

    :param step_limit: The number of steps.
    :param lr: The learning rate of the first half of them.
    :param network_lr: That of a ``BatchNormExtractor``'s weights. On few rows, a higher one soon overfits.
    :param options: For ``fit_gpytorch_mll_torch``, such as ``callback`` and ``timeout_sec``.

    >>> from botorch import fit_gpytorch_mll, models
    >>> from gpytorch.mlls import ExactMarginalLogLikelihood
    >>> from gpytorch_baker.kernels import BaKerKernel
    >>> X = torch.rand(10, 1, dtype=torch.float64)
    >>> model = models.SingleTaskGP(X, X.sin(), covar_module=BaKerKernel(1, num_pairs=8))
    >>> mll = ExactMarginalLogLikelihood(model.likelihood, model)
    >>> fit_gpytorch_mll(mll, optimizer=fit_over_draws, optimizer_kwargs={"step_limit": 10}).training
    False
    """
    check_count("step_limit", step_limit)
    defaults: dict[str, Any] = {
        "optimizer": functools.partial(_adam, mll, lr, network_lr),
        "scheduler": functools.partial(LambdaLR, lr_lambda=lambda step: min(1.0, 2 - 2 * step / step_limit)),
        "stopping_criterion": None,
    }
    return fit_gpytorch_mll_torch(mll, step_limit=step_limit, **defaults | options)


def _adam(mll: MarginalLogLikelihood, lr: float, network_lr: float, parameters: list[Tensor]) -> Adam:
    weights = {p for module in mll.modules() if isinstance(module, BatchNormExtractor) for p in module.parameters()}
    untransformed = {
        parameter
        for _, parameter, constraint in mll.named_parameters_and_constraints()
        if constraint is not None and not constraint.enforced and (constraint.lower_bound > 0).all()
    }.intersection(parameters)

    @torch.no_grad()
    def to_logarithms(*_: Any) -> None:
        for parameter in untransformed:
            if parameter.grad is not None:
                parameter.grad.mul_(parameter)
            parameter.log_()

    @torch.no_grad()
    def from_logarithms(*_: Any) -> None:
        for parameter in untransformed:
            parameter.exp_()

    def end_all_draws(*_: Any) -> None:
        for module in random_modules(mll):  # those too that do not mark their own use
            clock.watch(module, None)

    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p not in weights]},
        {"params": [p for p in parameters if p in weights], "lr": network_lr},
    ]
    optimizer = Adam(groups, lr=lr, betas=(0.9, 0.99), foreach=True)
    optimizer.register_step_pre_hook(to_logarithms)
    optimizer.register_step_pre_hook(end_all_draws)
    optimizer.register_step_post_hook(from_logarithms)
    return optimizer
