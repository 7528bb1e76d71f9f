"""Messages between the processes of :mod:`torch.distributed`."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


def check_process_group() -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("There is no process group. Start with torchrun, and call dist.init_process_group() first.")


def add_across_ranks(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The sum of each tensor over all ranks, in one message."""
    flat = torch.cat([tensor.reshape(-1).double() for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).to(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]
