"""Training on several processes or machines, through :mod:`torch.distributed`."""

from typing import Any

import gpytorch
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._utils.host import clear_caches, reset_variational_distribution, uninitialized_strategies
from ._utils.ranks import check_process_group
from .draws.sets import synchronize
from .mlls import BlockMarginalLogLikelihood, VecchiaMarginalLogLikelihood
from .mlls.monte_carlo import call_objective


class _Objective(nn.Module):
    """Owns the model and the likelihood, so that ``DistributedDataParallel`` sees every parameter."""

    def __init__(self, objective: nn.Module) -> None:
        super().__init__()
        self.objective: Any = objective

    def forward(self, x: Tensor, y: Tensor, **kwargs: Any) -> Tensor:
        return call_objective(self.objective, self.objective.model(x), x, y, kwargs)


def parallelize(objective: nn.Module, **options: Any) -> DistributedDataParallel:
    """Wrap a minibatch objective, such as ``VariationalELBO`` or ``NetworkELBO``, in ``DistributedDataParallel``.

    Call the result on each rank's own batch, ``loss = -wrapped(x, y)``. All ranks start from rank 0's state and share
    each draw of the frequencies, so with batches of equal size a step equals one process's step on their union. (Batch
    norm is the exception: each rank's batch has its own statistics.) ``num_data`` counts the rows of all ranks.

    :param objective: Called as ``objective(objective.model(x), y)``, or a ``MonteCarloObjective`` around such a one.
        Or a ``BlockMarginalLogLikelihood``: each rank holds all rows, and ``wrapped()`` gives it blocks of its own.
        A ``VecchiaMarginalLogLikelihood`` is called as ``wrapped(index)``.
    :param options: For ``DistributedDataParallel``.
    """
    check_process_group()
    takes_index = isinstance(objective, (BlockMarginalLogLikelihood, VecchiaMarginalLogLikelihood))
    if not takes_index and any(isinstance(module, gpytorch.models.ExactGP) for module in objective.modules()):
        raise TypeError(
            "An exact GP's objective is no sum over batches. Use BlockMarginalLogLikelihood, or "
            "LowRankGP(..., distributed=True)."
        )
    with torch.no_grad():
        for strategy in uninitialized_strategies(objective):  # or the ranks would differ from the first call on
            reset_variational_distribution(strategy)
    clear_caches(objective)
    synchronize(objective)
    module = _Objective(objective) if hasattr(objective, "model") and not takes_index else objective
    return DistributedDataParallel(module, **{"broadcast_buffers": False, **options})
