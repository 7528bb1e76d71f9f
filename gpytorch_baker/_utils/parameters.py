"""Reading and setting a module's parameters."""

import math
import zlib
from collections.abc import Iterable

import torch
from gpytorch.constraints import Interval
from torch import Tensor, nn

from .host import tables_of, version_of
from .rounding import is_constant, precision_of

FINGERPRINT_CHUNK = 2**20


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """A checksum of the tensors' float32 values and their order: exact, and the same on any device and in float64."""
    flat = [_entries(tensor.detach()).flatten().float() for tensor in tensors if not tensor.is_meta] or [torch.zeros(1)]
    bits = torch.cat([part.to(flat[0].device) for part in flat]).view(torch.int32)
    sums = torch.stack([chunk.cumsum(0, dtype=torch.int64).sum() for chunk in bits.split(FINGERPRINT_CHUNK)])
    return zlib.crc32(str(sums.tolist()).encode())


def _entries(tensor: Tensor) -> Tensor:
    values = tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()
    return torch.view_as_real(values) if values.is_complex() else values


def bit_sum(tensors: Iterable[Tensor]) -> int:
    """A checksum that ignores the order, which is enough to detect an optimizer step. Stored states hold it."""
    return int(sum(tensor.detach().float().view(torch.int32).sum(dtype=torch.int64) for tensor in tensors))


def state_fingerprint(model: nn.Module) -> int:
    """A checksum of all that a GP's prediction depends on. A cache keeps it, and is rebuilt when it differs.

    Training rows and their known noise may be many, so their identities and version counters replace their values.
    """
    data = [*(getattr(model, "train_inputs", None) or ()), getattr(model, "train_targets", None)]
    tables = [tables_of(part) for part in model.modules()]
    data += [attributes.get("noise") for attributes, *_ in tables]
    versions = [(id(tensor), version_of(tensor)) for tensor in data if isinstance(tensor, Tensor)]
    state = (tensor for _, *stored in tables for table in stored for tensor in table.values() if tensor is not None)
    return hash((fingerprint(state), *versions))


def location_and_spread(x: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation of each column of ``... x n x d``, as ``... x 1 x d``.

    One that is constant but for rounding gets 1, or more if it is so large that its rounding would show.
    """
    spread, location = torch.std_mean(x.double(), dim=-2, correction=0, keepdim=True)
    neutral = (location.abs() * precision_of(x) ** 0.5).clamp_min(1)
    return location.to(x), torch.where(is_constant(x, precision_of(x)), neutral, spread).to(x)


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
