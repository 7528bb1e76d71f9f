"""Training on several processes or machines, through :mod:`torch.distributed`."""

from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._host import VariationalStrategyBase, clear_caches, reset_variational_distribution
from .bridge import bridges


def check_process_group() -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError("There is no process group. Start with torchrun, and call dist.init_process_group() first.")


def add_across_ranks(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The sum of each tensor over all ranks, in one message."""
    flat = torch.cat([tensor.reshape(-1).double() for tensor in tensors])
    dist.all_reduce(flat)
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).to(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]


def synchronize(module: nn.Module) -> None:
    """Give every rank the state of rank 0, with its current draws and the seeds of the next."""
    check_process_group()
    for bridge in bridges(module):
        bridge.refresh()
    state = module.state_dict()
    device = next(module.parameters()).device
    for name, value in state.items():
        received = value.to(device, copy=True)
        dist.broadcast(received, 0)
        state[name] = received
    if dist.get_rank() > 0:
        module.load_state_dict(state)


class _Objective(nn.Module):
    """Owns the model and the likelihood, so that ``DistributedDataParallel`` sees every parameter."""

    def __init__(self, objective: nn.Module) -> None:
        super().__init__()
        self.objective: Any = objective

    def forward(self, x: Tensor, y: Tensor, **kwargs: Any) -> Tensor:
        return self.objective(self.objective.model(x), y, **kwargs)


def parallelize(objective: nn.Module, **options: Any) -> DistributedDataParallel:
    """Wrap a minibatch objective, such as ``VariationalELBO`` or ``NetworkELBO``, in ``DistributedDataParallel``.

    Call the result on each rank's own batch, ``loss = -wrapped(x, y)``. All ranks start from rank 0's state and share
    each draw of the frequencies, so with batches of equal size a step equals one process's step on their union. (Batch
    norm is the exception: each rank's batch has its own statistics.) ``num_data`` counts the rows of all ranks.

    :param objective: Called as ``objective(objective.model(x), y)``, or a ``MonteCarloObjective`` around such a one.
    :param options: For ``DistributedDataParallel``.
    """
    check_process_group()
    if any(isinstance(module, gpytorch.models.ExactGP) for module in objective.modules()):
        raise TypeError("An exact GP's objective is no sum over batches. Use LowRankGP(..., distributed=True).")
    with torch.no_grad():
        for strategy in objective.modules():
            # GPyTorch would do this at the first call, at random, and the ranks would differ from then on.
            flag = dict(strategy.named_buffers(recurse=False)).get("variational_params_initialized")
            if isinstance(strategy, VariationalStrategyBase) and flag is not None and not flag:
                reset_variational_distribution(strategy)
    clear_caches(objective)
    synchronize(objective)
    module = _Objective(objective) if hasattr(objective, "model") else objective
    return DistributedDataParallel(module, **{"broadcast_buffers": False, **options})
