"""Where ``torch.autocast`` applies: in a network, and never in the algebra of a GP."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from .checks import check_tensor

HALF = (torch.float16, torch.bfloat16)
_suspended = threading.local()  # `autocast`: the device types and dtypes that `full_precision` has switched off


def checked_input(owner: nn.Module, x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Require a finite tensor of ``dtype``. Under autocast, a mismatch with half precision on one side is converted."""
    is_float = isinstance(x, Tensor) and x.is_floating_point()
    if is_float and dtype is not None and (x.dtype in HALF or dtype in HALF) and is_autocast_on():
        x = x.to(dtype)
    return check_tensor(f"The input of {type(owner).__name__}", x, dtype, in_step=owner.training)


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
