"""Small tools for reading data and for running a user's model on it."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from gpytorch.constraints import Interval
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.models import ApproximateGP, ExactGP
from torch import Tensor, nn

from ._checks import check_columns, check_tensor, dtype_of
from ._host import VariationalStrategyBase

Inputs = Tensor | Sequence[Tensor]
HALF = (torch.float16, torch.bfloat16)

_suspended = threading.local()  # `autocast`: the device types and dtypes that `full_precision` has switched off


def as_inputs(model: nn.Module, x: Inputs, name: str) -> tuple[Tensor, ...]:
    """Check ``x``, a tensor or a tuple of them, and return the arguments of ``model``."""
    is_tuple = isinstance(x, (tuple, list)) and len(x) > 0 and all(isinstance(part, Tensor) for part in x)
    inputs = tuple(check_tensor(name, part) for part in (x if is_tuple else [x]))
    if any(part.dim() == 0 for part in inputs):
        raise ValueError(f"{name} must have a row for each point, but it is a scalar. Reshape it to 1 x 1.")
    if isinstance(model, (ExactGP, ApproximateGP, Kernel)):
        inputs = tuple(part.unsqueeze(-1) if part.dim() == 1 else part for part in inputs)
    if hasattr(type(model), "as_rows"):
        inputs = tuple(model.as_rows(part) for part in inputs)  # type: ignore[operator]
    if isinstance(model, ExactGP) and model.train_inputs is not None:
        if len(inputs) != len(model.train_inputs):
            raise ValueError(f"The model takes {len(model.train_inputs)} inputs: pass {name} as a tuple of as many.")
        for part, train in zip(inputs, model.train_inputs, strict=True):
            check_columns(part, train.size(-1), type(model).__name__)
            check_tensor(name, part, train.dtype)
    if is_stock_gp(model):
        for strategy in model.modules():
            if isinstance(strategy, VariationalStrategyBase) and len(getattr(strategy, "inducing_points", ())):
                check_columns(inputs[0], strategy.inducing_points.size(-1), type(model).__name__)
    for part in inputs:
        if part.is_floating_point():  # integers may be indices
            check_tensor(name, part, dtype_of(model))
    return inputs


def checked_input(owner: nn.Module, x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Require a finite tensor of ``dtype``. Under autocast, a mismatch with half precision on one side is converted."""
    is_float = isinstance(x, Tensor) and x.is_floating_point()
    if is_float and dtype is not None and (x.dtype in HALF or dtype in HALF) and is_autocast_on():
        x = x.to(dtype)
    return check_tensor(f"The input of {type(owner).__name__}", x, dtype)


def takes_indices(network: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding) for layer in network.modules())


def row_dim(model: nn.Module, x: Tensor) -> int:
    """The dimension of ``x`` that counts points: -2 for a stock GP, else 0, unless the model has a ``row_dim``."""
    if hasattr(type(model), "row_dim"):
        return model.row_dim(x)  # type: ignore[operator]
    return x.dim() - 2 if isinstance(model, (ExactGP, Kernel)) or is_stock_gp(model) else 0


def is_stock_gp(model: nn.Module) -> bool:
    """Whether ``model`` is a GP whose ``forward`` is its prior at the inputs that it is called with.

    So is one whose ``__call__`` only flattens them first, with a method ``as_rows``.
    """
    return type(model).__call__ in (ExactGP.__call__, ApproximateGP.__call__) or hasattr(type(model), "as_rows")


def batch_inputs(batch: Tensor | Sequence[Tensor]) -> Tensor:
    """The inputs in one batch of a ``DataLoader``, which may hold targets too."""
    return check_tensor("A DataLoader's batch", batch[0] if isinstance(batch, (tuple, list)) else batch)


def evaluate(output: object) -> None:
    """Make the kernels behind a lazy result run."""
    if isinstance(output, MultivariateNormal):
        output.lazy_covariance_matrix.diagonal(dim1=-1, dim2=-2)


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """The sum of the tensors' float32 bit patterns: exact, and the same on any device and in float64."""
    return int(sum(tensor.detach().float().view(torch.int32).sum(dtype=torch.int64) for tensor in tensors))


def location_and_spread(x: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation of each column of ``... x n x d``, as ``... x 1 x d``; a constant one gets 1."""
    spread, location = torch.std_mean(x.double(), dim=-2, correction=0, keepdim=True)
    constant = x.amax(-2, keepdim=True) == x.amin(-2, keepdim=True)
    return location.to(x), spread.masked_fill(constant, 1.0).to(x)


def fit_to(value: Tensor, like: Tensor) -> Tensor:
    """Broadcast ``value`` to the shape of ``like``, averaging over the dimensions that ``like`` does not have."""
    while value.dim() > like.dim():
        value = value.mean(0)
    for dim in range(-value.dim(), 0):
        if value.size(dim) != like.size(dim):
            value = value.mean(dim, keepdim=True)
    return value.to(like).expand_as(like)


def set_constrained(module: nn.Module, name: str, value: Tensor) -> None:
    """Set the hyperparameter ``name`` to ``value``, or as near as its constraint allows, unless it is held fixed."""
    raw = module.get_parameter(f"raw_{name}")
    if not raw.requires_grad:
        return
    value = fit_to(value, raw)
    constraint: Interval | None = getattr(module, f"raw_{name}_constraint", None)
    if constraint is not None:
        lower, upper = constraint.lower_bound, constraint.upper_bound
        low = lower + 0.05 * torch.minimum(upper - lower, lower.abs())
        high = upper - 0.05 * torch.minimum(upper - lower, upper.abs())
        value = value.clamp(low.nan_to_num(-math.inf), high.nan_to_num(math.inf))
        value = constraint.inverse_transform(value)
    raw.data.copy_(value)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run a block on a seeded global generator, and restore the generator afterwards."""
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices):
        torch.default_generator.manual_seed(seed)
        if devices:
            torch.cuda.manual_seed_all(seed)
        yield


def _autocast_dtypes() -> dict[str, torch.dtype]:
    devices = filter(torch.amp.is_autocast_available, ("cpu", "cuda", "mps", "xpu"))
    return {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}


def is_autocast_on() -> bool:
    """Whether the caller is under ``torch.autocast``, even if :func:`full_precision` has suspended it."""
    return bool(_autocast_dtypes() or getattr(_suspended, "autocast", None))


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch ``torch.autocast`` off for a block, but for the parts of it that ask for :func:`backbone_precision`."""
    outer = getattr(_suspended, "autocast", {})
    active = _autocast_dtypes()
    with ExitStack() as stack:
        for device in active:
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.callback(setattr, _suspended, "autocast", outer)
        _suspended.autocast = outer | active
        yield


@contextmanager
def backbone_precision() -> Iterator[None]:
    """Bring back the caller's ``torch.autocast`` inside :func:`full_precision`."""
    with ExitStack() as stack:
        for device, dtype in getattr(_suspended, "autocast", {}).items():
            stack.enter_context(torch.autocast(device, dtype))
        yield


@contextmanager
def restoring_modes(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
