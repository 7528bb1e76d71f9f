"""Each part of a model, set from the inputs that reach it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import gpytorch
import torch
from gpytorch import kernels
from gpytorch.models import ExactGP
from gpytorch.variational import NNVariationalStrategy, UnwhitenedVariationalStrategy, VariationalStrategy
from sklearn.cluster import kmeans_plusplus
from torch import Tensor, nn

from .._utils.checks import check_columns
from .._utils.host import VariationalStrategyBase
from .._utils.parameters import location_and_spread, set_constrained
from .._utils.protocols import HasStart, StartsFromInputs, declares
from .._utils.rounding import is_constant, precision_of
from .._utils.rows import run_kernels
from .._utils.seeds import new_seed
from ..linalg.lines import starting_lengthscale
from ..nn import BatchNormExtractor
from ..nn.statistics import warn_of_inducing_points

DISTANCE_KERNELS = (
    kernels.RBFKernel,
    kernels.MaternKernel,
    kernels.RQKernel,
    kernels.RFFKernel,
    kernels.PiecewisePolynomialKernel,
)


def inducing_strategies(model: nn.Module) -> list[VariationalStrategyBase]:
    """Those whose inducing points are free. An ``NNVariationalStrategy`` has one at each row, and starts itself."""
    free = (VariationalStrategy, UnwhitenedVariationalStrategy)
    return [each for each in model.modules() if isinstance(each, free) and not isinstance(each, NNVariationalStrategy)]


def initialize_parts(model: nn.Module, inputs: tuple[Tensor, ...], y: Tensor | None) -> Any:
    """Run the model once, setting each part from its inputs just before it first uses them. Return its output."""
    targets = [y]  # emptied once a network has run: how y varies along untrained features says nothing
    actions: dict[nn.Module, Callable[[Tensor], None]] = {}
    for module in model.modules():
        if declares(module, StartsFromInputs):
            actions[module] = functools.partial(_initialize_own, module, targets)  # type: ignore[index]
        elif isinstance(module, DISTANCE_KERNELS):
            actions[module] = functools.partial(_initialize_lengthscale, module, targets)
        elif isinstance(module, kernels.InducingPointKernel):
            actions[module] = functools.partial(_initialize_sparse_kernel, module)
        elif isinstance(module, BatchNormExtractor):
            actions[module] = lambda _: warn_of_inducing_points(model)
    for strategy in inducing_strategies(model):
        strategy.variational_params_initialized.fill_(1)  # or it would run the prior on the old points first
        actions[strategy] = functools.partial(_initialize_strategy, strategy)
    for module in model.modules():
        actions |= module.start_actions() if declares(module, HasStart) else {}

    with ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, gpytorch.Module) and list(module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_hook(lambda *_: targets.clear()))
        for module, action in actions.items():
            stack.enter_context(_before_forward(module, action))
        if isinstance(model, kernels.Kernel):
            return model(*inputs).diagonal(dim1=-1, dim2=-2)
        has_own_rows = isinstance(getattr(model, "variational_strategy", None), NNVariationalStrategy)
        run_kernels(output := model.forward(*inputs) if isinstance(model, ExactGP) or has_own_rows else model(*inputs))
        return output


def _before_forward(module: nn.Module, action: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
    """Call ``action`` on the first input of ``module``. Hooks would not do: GPyTorch's modules skip them."""
    forward, pending = module.forward, [action]

    def intercept(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if pending:
            pending.pop()(x)
        return forward(x, *args, **kwargs)

    return patch.object(module, "forward", intercept)


def _initialize_own(module: Any, targets: list[Tensor | None], x: Tensor) -> None:
    module.initialize_from_inputs(x, targets[0] if targets else None)


def _initialize_lengthscale(kernel: kernels.Kernel, targets: list[Tensor | None], x: Tensor) -> None:
    spread = location_and_spread(x)[1]
    if kernel.ard_num_dims is None:
        variance = spread.double().square().masked_fill(is_constant(x, precision_of(x)), 0).mean(-1, keepdim=True)
        spread = torch.where(variance > 0, variance.sqrt(), spread.amax(-1, keepdim=True))
    # A network's features move as it trains. Twice the lengthscale keeps them correlated with the inducing points.
    lengthscale = starting_lengthscale(x, targets[0], spread) if targets else starting_lengthscale(x, None, 2 * spread)
    set_constrained(kernel, "lengthscale", lengthscale)


def _initialize_strategy(strategy: VariationalStrategyBase, x: Tensor) -> None:
    spread_points(strategy.inducing_points, x)
    run_kernels(strategy.model.forward(x))  # so that the kernel meets the data before it meets the inducing points


def _initialize_sparse_kernel(kernel: kernels.InducingPointKernel, x: Tensor) -> None:
    spread_points(kernel.inducing_points, x)
    kernel.base_kernel(x, diag=True)


def spread_points(points: Tensor, x: Tensor) -> None:
    """Move ``points`` (``... x m x d``) onto rows of ``x`` that lie far apart, or near them if there are too few."""
    check_columns(x, points.size(-1), "With these inducing points, the model")
    if not points.requires_grad:
        return
    members = x.reshape(-1, *x.shape[-2:])
    is_batched = x.shape[:-2] == points.shape[:-2] and not (members == members[0]).all()
    chosen = [_spread_rows(rows, points.size(-2)) for rows in (members if is_batched else [members.flatten(0, 1)])]
    points.data = torch.stack(chosen).view(points.shape) if is_batched else chosen[0].expand_as(points).clone()


def _spread_rows(x: Tensor, count: int) -> Tensor:
    rows = x.unique(dim=0)
    location, spread = location_and_spread(rows)
    if len(rows) < count:
        copies = rows[torch.randint(len(rows), (count - len(rows),), device="cpu")]
        return torch.cat([rows, copies + 0.1 * spread * torch.randn(copies.shape, dtype=x.dtype, device="cpu").to(x)])
    standardized = ((rows - location) / spread).double().cpu().numpy()
    return rows[kmeans_plusplus(standardized, count, random_state=new_seed() % 2**32)[1]]


@contextmanager
def restoring_modes(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
