"""Reading and setting a module's parameters."""

import math
from collections.abc import Iterable

import torch
from gpytorch.constraints import Interval
from torch import Tensor, nn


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
